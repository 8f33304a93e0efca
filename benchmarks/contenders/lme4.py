"""R runs in a process of its own, which ends with its input. It has loaded lme4 and the data before any step."""

import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.problems import regressions


def why_missing():
    if shutil.which("Rscript") is None:
        return "Rscript is not on the PATH"
    if subprocess.run(["Rscript", "-e", "library(lme4)"], capture_output=True, check=False).returncode:
        return "R cannot load the package lme4"
    return None


def mixed_model(_, size):
    data = regressions.grouped_outcomes(size)
    with tempfile.NamedTemporaryFile(suffix=".csv") as file:
        np.savetxt(file.name, np.column_stack(list(data.values())), "%.17g", ",", header=",".join(data), comments="")
        command = ["Rscript", Path(__file__).with_suffix(".R"), file.name]
        process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        process.stdout.readline()

    def step():
        print(file=process.stdin, flush=True)
        return np.split(np.array(process.stdout.readline().split(), float), [4, 7])

    return step
