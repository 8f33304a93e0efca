"""`tapewire fit` and `tapewire sample`."""

import json
import os
import pty
import signal
import subprocess
import sys
import termios

import numpy as np
import pytest
from scipy import stats

from tapewire.app.cli import main

LINE = ["a*x + b - y", "--start", "a=1", "--start", "b=0"]
POINTS = "x,y,note\n0,1.1,\n1,2.9,a\n2,5.2,\n3,6.8,\n"
MIXED = ["-sum(normal_lpdf(y, m + u[site], s)) - sum(normal_lpdf(u, 0, tau))", "--random", "u[site]"]
MIXED += ["--start", "m=0", "--start", "s=1", "--start", "tau=1", "--lower", "s=0", "--lower", "tau=0"]


@pytest.fixture
def command(capsys, monkeypatch, tmp_path, url):
    """Runs in this process, and gives the exit code, the output and the messages."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    monkeypatch.setenv("TAPEWIRE_URL", url)
    monkeypatch.delenv("TAPEWIRE_API_KEY", raising=False)

    def run(*words, data=POINTS):
        (tmp_path / "d.csv").write_text(data)
        code = 0
        try:
            main([*words, "--data", "d.csv"])
        except SystemExit as ended:
            code = ended.code
        out, err = capsys.readouterr()
        return code, json.loads(out) if out and "--json" in words else out, err

    return run


def test_a_line_with_no_service(command):
    wanted = stats.linregress([0, 1, 2, 3], [1.1, 2.9, 5.2, 6.8])
    code, found, err = command("fit", *LINE, "--json", "--url", "")
    assert (code, err, found["dof"]) == (0, "", 2)
    assert found["solution"] == pytest.approx({"a": wanted.slope, "b": wanted.intercept})
    assert found["intervals"]["a"] == pytest.approx(stats.t.interval(0.95, 2, wanted.slope, wanted.stderr))


@pytest.mark.parametrize("labels", [["north", "south", "east", "west"], ["308", "7", "1.5", "42"]])
def test_random_effects_by_text_or_by_number(command, labels):
    """A balanced design has its maximum likelihood in closed form."""
    y = np.array([[5, 6, 4], [9, 8, 11], [2, 3, 2], [7, 5, 6]])
    rows = "".join(f"{label},{value}\n" for column in y.T for label, value in zip(labels, column, strict=True))
    data = f"site,y\ngone,NA\n{rows}" if labels[0] == "north" else f"site,y\n9,NaN\n{rows}"
    code, found, _ = command("fit", *MIXED, "--json", "--missing", "drop", data=data)
    within, between = y.var(1, ddof=1).mean(), y.mean(1).var()
    modes = dict(zip(found["labels"]["u"], found["solution"].pop("u"), strict=True))
    assert code == 0
    assert found["solution"] == pytest.approx(
        {"m": y.mean(), "s": within**0.5, "tau": (between - within / 3) ** 0.5}, 1e-5
    )
    shrunk = (y.mean(1) - y.mean()) * (1 - within / 3 / between)
    assert modes == pytest.approx(dict(zip(labels, shrunk, strict=True)), 1e-4)


def test_a_table_labels_groups(command):
    code, out, _ = command("fit", "m[site] - y", "--start", "m[site]=0", data="site,y\nb,1\na,5\nb,2\na,7\n")
    assert code == 0
    assert [line.split()[:3] for line in out.splitlines()[1:3]] == [["m[0]", "b", "1.5"], ["m[1]", "a", "6"]]


def test_labels_that_look_alike_are_noted(command):
    code, out, err = command("fit", "m[site] - y", "--start", "m[site]=0", data="site,y\nab,1\nAB.,5\nab,2\n")
    assert code == 0 and "m[1] AB." in out and "'ab' and 'AB.' in 'site' look alike" in err


def test_not_converging_has_its_own_exit_code(command):
    code, out, _ = command("fit", "a*exp(b*x) - y", *LINE[1:], "--max-iterations", "1")
    assert code == 3 and "Warning: It has not converged" in out and "raise --max-iterations" in out


@pytest.mark.parametrize(
    ("words", "data", "said"),
    [
        (LINE, "x,y\n0,1\n1,\n2,5\n", ["line 3, column 2", "'y'", "--missing"]),
        (LINE, "x,y\n0,1\n1,NaN\n2,5\n", ["row 2", "NaN", "'y'"]),
        (LINE, "x,y\n0,1\n1,2\n2,Inf\n", ["row 3", "infinity", "'y'"]),
        (MIXED, "site,y\na,1\n,2\nb,5\n", ["line 3, column 1", "'site'"]),
        ([*MIXED, "--missing", "nan"], "site,y\na,1\n,2\nb,5\n", ["row 2", "'site'"]),
        (["y ~ a*x + b", *LINE[1:]], POINTS, ["residuals", "'a*x + b - y'"]),
        (LINE[:3], POINTS, ["--start b=VALUE"]),
        ([LINE[0], "--at", "a=1"], POINTS, ["each unknown"]),
        ([*LINE, "--at", "a=1"], POINTS, ["'a' is an unknown"]),
        ([*LINE, "--lower", "c=1"], POINTS, ["--lower names 'c'"]),
        ([*LINE, "--lower", "a=2"], POINTS, ["outside its bounds", "--start"]),
        ([*LINE, "--random", "u"], POINTS, ["'u[site]'"]),
        ([*LINE, "--random", "u[notes]"], POINTS, ["'notes'", "'note'"]),
        ([*LINE, "--max-iterations", "0"], POINTS, ["--max-iterations cannot be 0"]),
        (["sum((a*x + b - y)^2)", *LINE[1:]], POINTS, ["--minimize"]),
        (["m[x] * x - y", "--start", "m[x]=0"], "x,y\n1,1\n2,3\n2,5\n", ["'x' labels groups", "computes"]),
        (["m[g] * x - y", "--start", "m[g]=0"], "g,x,y\na,p,1\nb,q,3\n", ["'p' is not a number"]),
    ],
)
def test_a_mistake_is_named(command, words, data, said):
    code, out, err = command("fit", *words, data=data)
    assert (code, out) == (2, "") and all(part in err for part in said), err


def test_sample_repeats_by_its_seed(command):
    words = ["sample", "sum(normal_lpdf(y, m, 1))", "--start", "m=0", "--chains", "2", "--warmup", "150", "--seed", "5"]
    code, found, _ = command(*words, "--json")
    assert code == (3 if found["warnings"] else 0) and np.shape(found["draws"]["m"]) == (2, 1000)
    assert [found["summary"]["m"][x] for x in ("mean", "sd")] == pytest.approx([4, 0.5], abs=0.08)
    assert f"{found['summary']['m']['q95']:.5g}" in command(*words)[1]
    assert command(*words, "--draws", "4")[0] == 3


def test_a_terminal_gets_a_bar_and_ctrl_c_ends_it_quietly():
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 100))
    words = ["sum(100 * (x[1:] - x[:-1]^2)^2 + (1 - x[:-1])^2)", "--start", f"x={[-1] * 1500}", "--url", ""]
    command = [sys.executable, "-m", "tapewire.app", "fit", *words, "--minimize", "--max-iterations", "1000000000"]
    # A test run in the background ignores SIGINT, and so would its children.
    options = {"stdout": subprocess.PIPE, "preexec_fn": lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)}
    with subprocess.Popen(command, stderr=theirs, **options) as process, open(ours, "rb", 0) as terminal:
        os.close(theirs)
        seen = b""
        try:
            while b"value" not in seen:
                seen += terminal.read(4096)
            process.send_signal(signal.SIGINT)
            assert (process.wait(30), process.stdout.read()) == (130, b"")
        finally:
            process.kill()
        assert b"Traceback" not in seen + terminal.read(1 << 16)
