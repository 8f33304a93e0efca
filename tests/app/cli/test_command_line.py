"""`tapewire grad` and `--version`."""

import io
import json
import signal
import socket
import subprocess
import sys
from importlib.metadata import version

import numpy as np
import pytest
from support import serving

from tapewire.app.cli import main

LOSS = ["sum((a*x + b - y)^2)", "--at", "a=1", "--at", "b=0"]
X, Y = np.array([0.5, 1, 1200]), np.array([1, 3.25, 5])
WANTED = {"value": np.sum((X - Y) ** 2), "gradients": {"a": 2 * (X - Y) @ X, "b": 2 * np.sum(X - Y)}}
PLAIN = "x,y\n0.5,1\n1,3.25\n1200,5\n"


@pytest.fixture
def grad(capsys, monkeypatch, tmp_path):
    """Runs the command in this process, and gives its exit code, its answer and its messages."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    for name in ("TAPEWIRE_URL", "TAPEWIRE_API_KEY"):
        monkeypatch.delenv(name, raising=False)

    def run(*words, data=None):
        if data is not None:
            (tmp_path / "d.csv").write_bytes(data if isinstance(data, bytes) else data.encode())
        code = 0
        try:
            main(["grad", *words, *(["--data", "d.csv"] if data is not None else [])])
        except SystemExit as ended:
            code = ended.code
        out, err = capsys.readouterr()
        return code, out and json.loads(out), err

    return run


def test_the_version():
    ended = subprocess.run([sys.executable, "-m", "tapewire.app", "--version"], capture_output=True, text=True)
    assert (ended.returncode, ended.stdout) == (0, f"tapewire {version('tapewire')}\n")


@pytest.mark.parametrize(
    ("data", "flags"),
    [
        (PLAIN, []),
        ("x;y\r\n0,5;1\r\n1;3,25\r\n1.200,0;5\r\n".encode("utf-16"), []),
        ('"","y","who","x"\n"1",1,"A",0.5\n"2",3.25,"B",1\n"3",5,"C",1200\n', []),
        ("%,y,z,z,x\n1,1,,7,0.5\n2,3.25,NA,8,1\n3,5,2,9,1200\n", []),
        ("0.5 1\n1 3.25\n1200 5\n", ["--names", "x,y"]),
        ("2,1,t\n0.5,1,\n1,3.25,4\n1200,5,4\n", ["--names", "x,y,t", "--header-line", "1"]),
        (PLAIN + "Total,9.25\n", ["--last-line", "4"]),
    ],
)
def test_a_fit_to_a_file(grad, data, flags):
    assert grad(*LOSS, *flags, data=data) == (0, WANTED, "")


def test_an_unused_column_bears_on_the_decimal_mark(grad):
    assert grad("sum(x)", data="x\tz\n1.200\t1.000,5\n")[1]["value"] == 1200
    assert "Give --decimal point or" in grad("sum(x)", data="x\tz\n1.200\t0,5\n")[2]


def test_headings_notes_and_standard_input(grad, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO("Run 7\n\nmass (kg),温度,k\n2,3,4\n".encode())))
    code, found, notes = grad("sum(k * mass_kg * 温度)", "--data", "-", "--at", "k=.5", "--wrt", "k, mass_kg")
    assert (code, found) == (0, {"value": 3, "gradients": {"k": 6, "mass_kg": [1.5]}})
    assert "skipped line 1, 'Run 7'" in notes and "'k' is taken from --at" in notes


def test_holes_matter_only_in_the_columns_in_use(grad):
    data = "x,y,z\n1,2,\n3,NA,1\n5,6,1\n"
    assert "Give --missing nan to" in grad("sum(x*y)", data=data)[2]
    assert grad("sum(x*y)", "--missing", "nan", data=data)[1]["value"] == "NaN"
    _, found, notes = grad("sum(x*y)", "--missing", "drop", data=data)
    assert found["value"] == 32 and "dropped 1 row(s) with holes, on line(s) 3." in notes


def test_a_sparse_jacobian(grad):
    block = grad("--sparse", "-v[1:]", "--at", "v=[3,2]")[1]["gradients"]["v"]
    assert block == {"shape": [1, 2], "rows": [0], "cols": [1], "values": [-1]}


def test_groups_as_codes(grad):
    words, data = ["sum(m[site] * y)", "--at", "m=[1,10]"], "site,y\nnorth,1\nsouth,2\nnorth,4\n"
    assert "--text codes" in grad(*words, data=data)[2]
    _, found, notes = grad(*words, "--text", "codes", data=data)
    assert found == {"value": 25, "gradients": {"m": [5, 2]}} and "0 for 'north', 1 for 'south'" in notes


def test_headings_in_any_alphabet_and_repeated_ones(grad):
    data = "Größe,t,Δt,λ (nm),x,x\n1,2,3,4,5,6\n"
    assert grad("Größe*Grosse + t*Δt + λ_nm*nm + x_1/x_2*6", data=data)[1]["value"] == [28]


def test_a_leading_minus_lists_and_infinities(grad):
    assert grad("--hessian", "-h[0]^3", "--at=h=[2]")[1]["hessian"] == {"h": {"h": [[-12]]}}
    assert grad("-x", "--at", "x=-inf")[1] == {
        "value": "Infinity",
        "gradients": {"x": -1},
        "warnings": ["The input `x` holds an infinity."],
    }


def test_masks_and_indices_are_not_differentiated_for_unless_asked(grad):
    words = ["sum(where(m, x, 0)) * x[k]", "--at=x=[2,3]", "--at=m=[true,false]", '--at=k={"value":1,"dtype":"int32"}']
    assert grad(*words) == (0, {"value": 6, "gradients": {"x": [3, 2]}}, "")
    assert "only floats" in grad(*words, "--wrt", "k")[2]


@pytest.mark.parametrize(
    ("words", "data", "said"),
    [
        (["x +"], None, "column 4"),
        (["sine(1)"], None, "did you mean 'sin'"),
        (["x"], None, "--at x=VALUE"),
        (["sum(X)"], PLAIN, "did you mean 'x'"),
        (["x", "--at", "x"], None, "NAME=VALUE"),
        (["x", "--at", "x=1,5"], None, "'1,5'"),
        (["x", "--at", "x=1,y=2"], None, "an --at of its own"),
        (["x", "--at", "x=[1e999]"], None, "float64"),
        (["x", "--at", "x=9007199254740993"], None, "2^53"),
        (["x", "--at", "x=1", "--at", "x=2"], None, "twice"),
        (["x", "--at", "x=1", "--wrt", "z"], None, "'z'"),
        (["1 #\udcff"], None, "not text"),
        (["x", "--data", "none.csv"], None, "none.csv: No such file"),
        (["x", "--data", "other.csv"], PLAIN, "one file"),
        (["x"], "1 2\n", "--names x,y"),
        (["y"], "2020,2021\n1,2\n", "--header-line"),
        (["x", "--names", "x"], PLAIN, "--names has 1"),
        (["x"], "x,x\n1,2\n", "2 columns are called 'x'"),
        (["y"], "x,y\n1,2\n3,\n", "d.csv: line 3, column 2"),
        (["y"], "x,y\nA,2\nTotal,2\n", "Give --last-line 2 to"),
        (["1", "--url", "localhost:8000"], None, "--url must be like"),
    ],
)
def test_bad_input_is_one_line_and_exits_with_2(grad, words, data, said):
    code, found, error = grad(*words, data=data)
    assert (code, found, error.count("\n")) == (2, "", 1)
    assert said in error


def test_a_service_with_a_key(grad, monkeypatch):
    with serving("--api-key", "right") as (url, _):
        assert grad(*LOSS, "--url", url + "/", "--api-key", "right", data=PLAIN) == (0, WANTED, "")
        monkeypatch.setenv("TAPEWIRE_URL", url)
        for flags, said in (([], "needs a key"), (["--api-key", "wrong"], "does not know that key")):
            code, _, error = grad("1", *flags)
            assert code == 1 and said in error
        monkeypatch.setenv("TAPEWIRE_API_KEY", "right,other")
        assert grad(*LOSS, data=PLAIN) == (0, WANTED, "")
        assert grad("x + [1, 2]", data=PLAIN)[0] == 2


def test_no_service(grad):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        code, _, error = grad("1", "--url", f"http://me:secret@127.0.0.1:{closed.getsockname()[1]}")
    assert code == 1 and "no answer" in error and "secret" not in error


def test_loopback_is_not_asked_through_a_proxy(grad, url, monkeypatch):
    monkeypatch.setenv("no_proxy", "")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{closed.getsockname()[1]}")
        assert grad(*LOSS, "--url", url, data=PLAIN) == (0, WANTED, "")
