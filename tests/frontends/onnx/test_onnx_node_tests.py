"""ONNX's own tests of its operators, and of their defining functions written out."""

import warnings

import numpy as np
import pytest
from onnx.backend.test.loader import load_model_tests

import tapewire.client as tw
from tapewire.wire.dtypes import DTYPES


def agrees(found, expected, case):
    rtol = max(case.rtol, 1e-2 * (expected.dtype == np.float16))
    is_alike = (found.shape, found.dtype) == (expected.shape, expected.dtype)
    return is_alike and np.allclose(found, expected, rtol, max(case.atol, 1e-6), equal_nan=True)


@pytest.mark.slow
async def test_none_is_wrong_and_nearly_all_are_supported():
    with warnings.catch_warnings(action="ignore"):
        cases = load_model_tests(kind="node")
    right, wrong, refused = [], [], []
    async with tw.connect() as context:
        for case in cases:
            inputs, expected = case.data_sets[0]
            if not all(isinstance(x, np.ndarray | np.generic) and x.dtype.name in DTYPES for x in [*inputs, *expected]):
                continue
            if "bernoulli" in case.name:  # it expects NumPy's own draws
                continue
            try:
                function = await context.load_onnx(case.model.SerializeToString())
                results = function(*map(np.asarray, inputs))
            except tw.UnimplementedError:
                refused.append(case.name)
                continue
            results = results if isinstance(results, tuple) else (results,)
            pairs = list(zip(results, await context.read(results), expected, strict=True))
            is_right = all(x.shape == found.shape and agrees(found, wanted, case) for x, found, wanted in pairs)
            (right if is_right else wrong).append(case.name)
    assert wrong == []
    assert len(right) > 15 * len(refused), refused
