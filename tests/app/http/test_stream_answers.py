"""What a stream keeps for a sender that may ask again, and what it tells of work under way."""

import httpx
import msgspec
import pytest
from service_support import eventually, frame, socket_url
from support import Caller, do, op, serving
from websockets.sync.client import connect

from tapewire.wire import frames


def test_unacknowledged_answers_are_bounded_and_their_frames_never_run_twice():
    with serving("--max-idempotency-bytes", 20_000) as (url, _), httpx.Client(base_url=url, trust_env=False) as http:
        caller = Caller(http)
        caller.run(do("tensor", id="v", value=[0] * 1000, variable=True))

        def step(seq):
            sent = frame(seq, op("AssignAdd", ["v", 1]), do("read", id="v"))
            return frames.unpack_answer(http.post(caller.path + "/stream", content=sent).content)

        assert [step(seq).results[0][0] for seq in range(5)] == [1, 2, 3, 4, 5]
        assert [step(seq).results[0][0] for seq in (3, 4)] == [4, 5]
        assert step(0).problem["code"] == "FAILED_PRECONDITION"
        assert step(5).results[0][0] == 6


def test_progress_is_sent_only_when_asked_for_and_stop_ends_the_work(url, caller):
    def about(seq, *more, **question):
        socket.send(frames.pack([msgspec.json.encode({"stream": "s", "seq": seq, **question}), *more]))
        return frames.unpack_answer(socket.recv(30))

    valley = do("function", name="f", params=["x"], expr="sum(100 * (x[1:] - x[:-1]^2)^2 + (1 - x[:-1])^2)")
    search = do("minimize", name="f", inputs={"x": [-1] * 20_000}, wrt=["x"], max_iterations=10**9)
    with connect(socket_url(url, caller.path.rpartition("/")[2]), proxy=None) as socket:
        assert about(0, progress=True) == frames.Answer(0, progress={})
        assert about(0, b"{}", progress=True).problem["code"] == "INVALID_ARGUMENT"
        socket.send(frame(0, valley, search))
        eventually(lambda: about(0, progress=True).progress)
        with pytest.raises(TimeoutError):
            socket.recv(0.25)
        assert about(0, progress=True).progress[1].stage == "searching"
        assert about(0, stop=True).progress is not None
        assert frames.unpack_answer(socket.recv(30)).problem["code"] == "DEADLINE_EXCEEDED"
        assert about(0, progress=True).progress == {}


def test_a_cancel_right_behind_a_search_ends_it(http, caller):
    batch = [do("function", name="f", params=["x"], expr="x^2"), do("minimize", name="f", inputs={"x": 1}, wrt=["x"])]
    answer = http.post(caller.path + "/stream", content=frame(0, *batch, do("cancel")))
    assert frames.unpack_answer(answer.content).problem["code"] == "CANCELLED"
