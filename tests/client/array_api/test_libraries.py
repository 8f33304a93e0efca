"""Code that others wrote for the standard gives NumPy's answers on our tensors, and a tape differentiates it."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from library_calls import EXTRA, check

import tapewire.client as tw


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_array_api_extra(blocking):
    for call in EXTRA:
        check(blocking, call)


@pytest.mark.slow
def test_scipy_and_scikit_learn(url):
    """In a process of its own, since SciPy reads the variable when it is imported."""
    script, environment = Path(__file__).with_name("library_calls.py"), os.environ | {"SCIPY_ARRAY_API": "1"}
    result = subprocess.run([sys.executable, script, url], capture_output=True, text=True, env=environment, timeout=120)
    assert result.returncode == 0, result.stderr[-3000:]


@pytest.mark.filterwarnings("ignore:a tensor that a tape")
@pytest.mark.parametrize("way", ["asarray", "from_dlpack"])
def test_a_derivative_that_passes_through_numpy_is_refused(blocking, way):
    x, other = blocking.tensor([1.0, 2.0]), blocking.tensor(3.0)
    xp = x.__array_namespace__()
    with blocking.tape(x, other, persistent=True) as tape:
        returned = getattr(xp, way)(np.exp(getattr(np, way)(x * 2)))
        wrong, meant, apart = (tw.sum(x * other * y) for y in (returned, tw.stop_gradient(returned), 1))
    with pytest.raises(tw.FailedPreconditionError, match="NumPy"):
        tape.gradient(wrong, x)
    np.testing.assert_allclose(tape.gradient(meant, x), 3 * np.exp([2, 4]))
    np.testing.assert_allclose(tape.gradient(wrong, other), np.exp([2, 4]) @ [1, 2])
    assert tape.gradient(apart, x).tolist() == [3, 3]
