"""Indexing, `@` and Einsum against NumPy, on seeded random cases."""

import numpy as np
import pytest

from tapewire.executor.ops.assignment import assigned, incremented
from tapewire.executor.ops.binding import bind
from tapewire.executor.ops.notation import Operand, op
from tapewire.executor.ops.spec import spec_of
from tapewire.executor.runtime.kernels import run_kernel
from tapewire.library.functions import FUNCTIONS
from tapewire.wire.errors import InvalidArgumentError


class Immediate(Operand):
    """An operand that runs each op's kernel on the spot."""

    def __init__(self, array):
        self.array = np.asarray(array)
        self._spec = spec_of(self.array)

    def _op(self, name, operands, attrs):
        operands = [Immediate(x) if isinstance(x, np.ndarray) else x for x in operands]
        binding = bind(name, [x._spec if isinstance(x, Operand) else x for x in operands], attrs)
        literals = (array for *_, array in binding.constants)
        arrays = [x.array if isinstance(x, Operand) else next(literals) for x in operands]
        inputs = [x.astype(spec.dtype) for x, spec in zip(arrays, binding.bound.inputs, strict=True)]
        result = Immediate(run_kernel(binding.bound, inputs, [None])[0])
        assert result._spec is binding.bound.outputs[0]
        return result


def assert_like_numpy(function, given, arrays, context):
    """Returns whether NumPy accepted the case."""
    try:
        expected = np.asarray(function(*arrays))
    except (IndexError, ValueError):
        with pytest.raises(InvalidArgumentError):
            given()
        return False
    found = given().array
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype), context
    np.testing.assert_allclose(found, expected, 1e-12, err_msg=repr(context))
    return True


def numbered(rng, shape):
    return rng.permutation(int(np.prod(shape))).reshape(shape).astype(float)


def random_item(rng):
    def limit():
        return None if rng.random() < 0.4 else int(rng.integers(-5, 6))

    kind = rng.choice(["integer", "slice", "new", "rest", "lookup"], p=[0.22, 0.3, 0.1, 0.1, 0.28])
    if kind == "slice":
        return slice(limit(), limit(), [None, 1, 2, -1, -2][rng.integers(5)])
    if kind == "lookup":
        return rng.integers(-2, 3, [(), (1,), (2,), (2,), (2, 1), (1, 2), (3,)][rng.integers(7)])
    return {"integer": int(rng.integers(-3, 4)), "new": None, "rest": ...}[kind]


@pytest.mark.parametrize("wrap", [Immediate, np.array])
def test_reading_and_writing_a_small_part(wrap):
    rng, accepted = np.random.default_rng(5), 0
    for _ in range(300):
        x = numbered(rng, rng.choice([1, 3, 17], rng.integers(0, 4)))
        index = tuple(random_item(rng) for _ in range(rng.integers(0, x.ndim + 2)))
        ours = tuple(wrap(item) if isinstance(item, np.ndarray) else item for item in index)
        if assert_like_numpy(lambda a, i=index: a[i], lambda x=x, i=ours: Immediate(x)[i], [x], (x.shape, index)):
            accepted += 1
            shape = x[index].shape
            value, written, added = numbered(rng, shape[rng.integers(len(shape) + 1) :]), x.copy(), x.copy()
            places = np.arange(x.size).reshape(x.shape)[index]
            for place, number in zip(places.flat, np.broadcast_to(value, shape).flat, strict=True):
                written.flat[place] = number
                added.flat[place] += number
            np.testing.assert_array_equal(assigned(Immediate(x), ours, Immediate(value)).array, written, strict=True)
            np.testing.assert_array_equal(incremented(Immediate(x), ours, Immediate(value)).array, added, strict=True)
    assert accepted > 150


def test_a_write_keeps_the_dtype_and_refuses_what_does_not_fit():
    assert assigned(Immediate(np.ones(2, np.float32)), 0, 0.5).dtype == np.float32
    with pytest.raises(InvalidArgumentError, match=r"shape \[3\] does not fit .* shape \[2\]"):
        assigned(Immediate(np.ones((2, 2))), 0, [1, 2, 3])
    with pytest.raises(InvalidArgumentError, match=r"is 2, which is out of range \[0, 2\)"):
        incremented(Immediate(np.ones((2, 2))), (0, Immediate(2)), 1)


@pytest.mark.parametrize("wrap", [Immediate, np.array, np.ndarray.tolist])
def test_indexing(wrap):
    rng, accepted = np.random.default_rng(len(wrap.__name__)), 0
    for _ in range(750):
        x = numbered(rng, rng.integers(1, 5, rng.integers(0, 5)))
        index = tuple(random_item(rng) for _ in range(rng.integers(0, x.ndim + 2)))
        ours = tuple(wrap(item) if isinstance(item, np.ndarray) else item for item in index)
        accepted += assert_like_numpy(
            lambda a, i=index: a[i], lambda x=x, i=ours: Immediate(x)[i], [x], (x.shape, index)
        )
    assert 400 < accepted < 700


@pytest.mark.parametrize("index", [[], ([], []), (slice(None), []), (1, []), np.zeros((0, 2), int), (..., None, [1])])
def test_empty_lookups(index):
    x = np.arange(6.0).reshape(2, 3)
    assert assert_like_numpy(lambda a: a[index], lambda: Immediate(x)[index], [x], index)


def test_matmul():
    rng, accepted = np.random.default_rng(1), 0
    for _ in range(800):
        a, b = (numbered(rng, rng.choice([0, 1, 2, 2, 2, 2, 3], rng.integers(0, 5))) for _ in range(2))
        left, right = [(Immediate(a), Immediate(b)), (a, Immediate(b)), (Immediate(a), b)][rng.integers(3)]
        accepted += assert_like_numpy(np.matmul, lambda a=left, b=right: a @ b, [a, b], (a.shape, b.shape))
    assert 100 < accepted < 700


def test_einsum():
    rng, accepted = np.random.default_rng(2), 0
    for _ in range(1200):
        sizes = dict(zip("abcD", rng.choice([0, 1, 2, 3], 4, p=[0.05, 0.15, 0.4, 0.4]), strict=True))
        terms, arrays = [], []
        for _ in range(rng.integers(1, 5)):
            term = list(rng.choice(list(sizes), rng.integers(0, 4)))
            shape = [sizes[label] if rng.random() < 0.93 or not sizes[label] else 1 for label in term]
            if rng.random() < 0.25:
                place = rng.integers(len(term) + 1)
                term.insert(place, "...")
                shape[place:place] = [[], [2], [1], [3, 2], [3, 1]][rng.integers(5)]
            terms.append("".join(term))
            arrays.append(numbered(rng, shape))
        result = rng.permutation([*rng.choice(list(sizes), rng.integers(3), replace=False), "..."])
        equation = ",".join(terms) + ("->" + "".join(result) if rng.random() < 0.6 else "")
        accepted += assert_like_numpy(
            lambda *xs, e=equation: np.einsum(e, *xs),
            lambda xs=arrays, e=equation: op("Einsum", *map(Immediate, xs), equation=e),
            arrays,
            (equation, [x.shape for x in arrays]),
        )
    assert 600 < accepted < 1150


@pytest.mark.parametrize("name", ["sum", "mean", "prod", "max", "min", "cumsum", "argmax", "argmin"])
@pytest.mark.parametrize("axis", [None, 0, -1, 3])
def test_functions_take_numpy_axes(name, axis):
    x = numbered(np.random.default_rng(3), (2, 3, 2))
    accepted = assert_like_numpy(
        lambda a: getattr(np, name)(a, axis), lambda: FUNCTIONS[name](Immediate(x), axis), [x], name
    )
    assert accepted == (axis != 3)
