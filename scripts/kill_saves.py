"""Kills a loopback service during saves and durable syncs, and checks that nothing acknowledged is lost."""

import argparse
import contextlib
import io
import random
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support import answer, do, op, serving

ELEMENTS = 500_000
# One batch moves both variables, so a state in which they differ is not at a batch boundary.
STEP = [op("AssignAdd", ["large", 1]), op("AssignAdd", ["small", 1])]
VARIABLES = [
    op("Fill", [0], "zeros", shape=[ELEMENTS]),
    do("tensor", id="large", variable=True, **{"from": "zeros"}),
    do("tensor", id="small", value=0, variable=True),
    do("release", id="zeros"),
]


class Writer:
    """Steps one context and stores it, over and over, until the service dies."""

    def __init__(self, name: str, store: str, body: dict[str, str], **reopen: object) -> None:
        self.name, self.path = name, f"/v1/contexts/{name}"
        self.sent = self.acknowledged = self.writes = 0
        self.under_way = threading.Event()
        self._store, self._body, self._reopen = store, body, reopen

    def begin(self, http: httpx.Client) -> None:
        answer(http.post("/v1/contexts", json={"id": self.name, "durable": not self._reopen}))
        answer(http.post(f"{self.path}/batch", json={"commands": VARIABLES}))
        answer(http.post(self.path + self._store, json=self._body))

    def write(self, url: str) -> None:
        with httpx.Client(base_url=url, timeout=60, trust_env=False) as http, contextlib.suppress(httpx.TransportError):
            while True:
                self.sent += 1
                answer(http.post(f"{self.path}/batch", json={"commands": STEP}))
                answer(http.post(self.path + self._store, json=self._body))
                self.acknowledged = self.sent
                self.writes += 1
                self.under_way.set()

    def check(self, http: httpx.Client) -> None:
        if self._reopen:
            answer(http.post("/v1/contexts", json={"id": self.name, **self._reopen}))
        steps = answer(http.get(f"{self.path}/tensors/small"))["value"]
        large = np.load(
            io.BytesIO(http.get(f"{self.path}/tensors/large", headers={"accept": "application/x-npy"}).content)
        )
        if not self.acknowledged <= steps <= self.sent:
            sys.exit(f"{self.name} is at step {steps}, but {self.acknowledged} were acknowledged and {self.sent} sent")
        if not np.array_equal(large, np.full(ELEMENTS, steps)):
            sys.exit(f"{self.name} came back with half a batch")
        self.sent = self.acknowledged = steps
        self.under_way.clear()


def main(kills: int, seed: int) -> None:
    rng = random.Random(seed)
    writers = [Writer("synced", "/sync", {}), Writer("saved", "/save", {"name": "last"}, restore="last")]
    interrupted = 0
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(len(writers)) as threads:
        for life in range(kills + 1):
            with serving("--data-dir", folder) as served:
                with httpx.Client(base_url=served.url, timeout=60, trust_env=False) as http:
                    for writer in writers:
                        (writer.check if life else writer.begin)(http)
                    if (epoch := answer(http.get(writers[0].path))["epoch"]) != life:
                        sys.exit(f"after {life} kills the epoch is {epoch}")
                if life == kills:
                    break
                running = [threads.submit(writer.write, served.url) for writer in writers]
                for writer in writers:
                    writer.under_way.wait(30)
                time.sleep(rng.uniform(0, 0.1))
                served.process.kill()
                for future in running:
                    future.result()
            interrupted += any(Path(folder).rglob("*.partial"))
    writes = sum(writer.writes for writer in writers)
    print(f"{kills} kills, {interrupted} with a file half written; {writes} acknowledged writes, none lost")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kills", type=int, nargs="?", default=100)
    parser.add_argument("--seed", type=int, default=0)
    main(**vars(parser.parse_args()))
