"""Every row of the op table, through every way there is to run and differentiate an op."""

import itertools

import numpy as np
import pytest
from op_driver import Driver, applied, literal, named, stored
from op_table import COMPLEX_ONLY, DTYPES, TABLE
from support import do, op, problem

from tapewire.executor.ops.binding import bind
from tapewire.executor.ops.control import CONTROL_OPS
from tapewire.executor.ops.parallel import COLLECTIVES
from tapewire.executor.ops.record import OPS, Role
from tapewire.executor.ops.spec import spec_of
from tapewire.executor.runtime.kernels import run_kernel
from tapewire.wire.errors import InvalidArgumentError

# No function of the inputs gives these ops' values, or they are about complex numbers. They have tests of their own.
TESTED_APART = {*CONTROL_OPS, *COLLECTIVES, "RandomUniform", "RandomNormal", *COMPLEX_ONLY}
TOLERANCES = {"float16": 4e-3, "float32": 2e-5, "float64": 1e-11}

every_op = pytest.mark.parametrize("name", TABLE)
differentiable_ops = pytest.mark.parametrize(
    "name", [name for name in TABLE if OPS[name].differentiable and not OPS[name].updates]
)
_fresh = itertools.count()


@pytest.fixture(scope="module")
def driver(strict_http):
    """One context for the whole table, which saves two requests a test."""
    context = Driver(strict_http)
    yield context
    strict_http.delete(context.path)


def assert_close(found, expected, context=None):
    assert len(found) == len(expected), context
    for a, b in zip(found, expected, strict=True):
        assert (a.dtype, a.shape) == (b.dtype, b.shape), context
        if np.array_equal(a, b):
            continue
        assert a.dtype.kind == "f", (context, a, b)
        rtol = TOLERANCES[a.dtype.name]
        atol = rtol * float(np.abs(b).max(initial=1.0, where=np.isfinite(b))) / 4
        with np.errstate(invalid="ignore"):
            if not np.abs(a - b).max() <= atol:  # several times quicker on large arrays
                np.testing.assert_allclose(a, b, rtol, atol, err_msg=repr(context))


def expected_of(name, sample, arrays, dtype):
    row = TABLE[name]
    result = np.dtype(sample.attrs.get("dtype", row.gives(np.dtype(dtype))))
    wide = [x.astype(float) if x.dtype == dtype and "f" in (x.dtype.kind, result.kind) else x for x in arrays]
    with np.errstate(all="ignore"):
        values = row.reference(*wide, **sample.attrs)
        values = [np.asarray(value) for value in (values if isinstance(values, list) else [values])]
        return [(value.astype(int) if result.kind in "iu" else value).astype(result) for value in values]


def bound_op_of(name, sample, arrays):
    return bind(name, [spec_of(x) for x in arrays], sample.attrs).bound


def sources_of(name, sample, arrays):
    flows = bound_op_of(name, sample, arrays).differentiable_inputs
    return [f"x{i}" for i in range(len(arrays)) if flows >> i & 1]


def run_eagerly(driver, name, sample, arrays):
    """With its inputs released, so that it may write over them."""
    updates = OPS[name].updates
    xs = named(f"run{next(_fresh)}_", len(arrays))
    ys = xs[:updates] or named("y", len(bound_op_of(name, sample, arrays).outputs))
    command = applied(name, xs, None if updates else ys, sample.attrs, release=xs[updates:])
    return driver.results([*stored(xs, arrays, updates), command], ys)


def run_kernel_of(bound, inputs, outs=None):
    with np.errstate(all="ignore"):
        return [np.asarray(x) for x in run_kernel(bound, inputs, outs or [None] * len(bound.outputs))]


def test_table_and_registry_agree():
    public = {record.name for record in OPS.values() if not record.name.startswith("_")}
    assert public == set(TABLE) | TESTED_APART


@every_op
def test_kernels_in_every_dtype(name):
    row = TABLE[name]
    for dtype, sample in itertools.product(DTYPES, row.samples):
        arrays = sample.arrays(row, dtype)
        if row.gives(dtype) is None:
            with pytest.raises(InvalidArgumentError, match=name):
                bound_op_of(name, sample, arrays)
            continue
        bound = bound_op_of(name, sample, arrays)
        inputs = [x.astype(spec.dtype) for x, spec in zip(arrays, bound.inputs, strict=True)]
        for x in inputs:
            x.flags.writeable = False
        expected = expected_of(name, sample, arrays, dtype)
        assert [spec_of(x) for x in expected] == list(bound.outputs), (dtype, sample.attrs)
        assert_close(run_kernel_of(bound, inputs), expected, (dtype, sample.attrs))
        # What an op of rank 0 returns, and so what the next one is given, is a NumPy scalar.
        assert_close(run_kernel_of(bound, [x[()] for x in inputs]), expected, (dtype, sample.attrs))


@every_op
def test_values_over_the_wire(driver, name):
    row = TABLE[name]
    accepted = [dtype for dtype in DTYPES if row.gives(dtype) is not None]
    for sample, dtype in [*((s, accepted[-1]) for s in row.samples), *((row.samples[0], d) for d in accepted[:2])]:
        arrays = sample.arrays(row, dtype)
        assert_close(run_eagerly(driver, name, sample, arrays), expected_of(name, sample, arrays, dtype), sample.attrs)


@every_op
def test_invalid_inputs(driver, name):
    row = TABLE[name]
    for sample, words in row.invalid:
        arrays = sample.arrays(row, bool if row.gives(np.dtype(float)) is None else float)
        xs = named(f"run{next(_fresh)}_", len(arrays))
        commands = [*stored(xs, arrays, OPS[name].updates), applied(name, xs, None, sample.attrs), do("sync")]
        problem(driver.post("/batch", commands=commands), "INVALID_ARGUMENT", name, *words.split())


def large_cases(name):
    row = TABLE[name]
    # An op that casts integers to floats runs the same kernel for both.
    kept = [dtype for dtype in map(np.dtype, ("float32", "int32")) if row.gives(dtype) is not None]
    for dtype in [d for d in kept if d.kind == "f" or row.gives(d).kind != "f"] or [np.dtype(bool)]:
        for sample in row.large if dtype.kind != "i" else row.large[:1]:
            yield sample, dtype, sample.arrays(row, dtype)


@every_op
def test_large_tensors(driver, name):
    for sample, dtype, arrays in large_cases(name):
        expected, bound = expected_of(name, sample, arrays, dtype), bound_op_of(name, sample, arrays)
        assert any(spec.large for spec in bound.inputs + bound.outputs)
        if dtype.kind != "i":
            assert_close(run_eagerly(driver, name, sample, arrays), expected, sample.attrs)
        inputs = [x.astype(spec.dtype) for x, spec in zip(arrays, bound.inputs, strict=True)]
        for way, found in ways_to_run(bound, inputs):
            assert_close(found, expected, (way, dtype, sample.attrs))
        # Each input's first row, repeated by a stride of 0.
        if "Matrix" not in name and name != "Cholesky":
            repeated = [np.broadcast_to(x[:1], x.shape) if x.ndim else x for x in inputs]
            dense = run_kernel_of(bound, [x.copy() for x in repeated])
            assert_close(run_kernel_of(bound, repeated, dirty_outs(bound)), dense, ("broadcast", dtype, sample.attrs))


def dirty_outs(bound):
    return None if bound.op.view else [np.full(spec.shape, 77, spec.dtype) for spec in bound.outputs]


def ways_to_run(bound, inputs):
    yield "new outputs", run_kernel_of(bound, inputs)
    yield "transposed views", run_kernel_of(bound, [x.T.copy().T for x in inputs], dirty_outs(bound))
    yield "reversed views", run_kernel_of(bound, [np.flip(np.flip(x).copy()) for x in inputs], dirty_outs(bound))
    for i, k in bound.overwrites:
        outs = dirty_outs(bound)
        outs[k] = inputs[i].copy()
        yield f"over input {i}", run_kernel_of(bound, [*inputs[:i], outs[k], *inputs[i + 1 :]], outs)
    if bound.op.split:
        outs = dirty_outs(bound)
        with np.errstate(all="ignore"):
            for part in reversed(bound.op.split(bound, inputs, outs[0], 3)):
                part()
        yield "in parts", outs


def forward_body(name, sample, arrays):
    xs, ys = named("x", len(arrays)), named("y", len(bound_op_of(name, sample, arrays).outputs))
    return xs, ys, [applied(name, xs, ys, sample.attrs)]


def with_gradients(body, targets, sources, seeds, prefix):
    """Commands that run `body` under a tape, and the gradients' ids."""
    found = named(prefix, len(sources))
    fields = {"targets": targets, "sources": sources, "output_gradients": seeds, "unconnected": "zero"}
    return [do("tape", id=prefix, watch=sources), *body, do("gradient", tape=prefix, outputs=found, **fields)], found


def draws(specs, seed=0):
    rng = np.random.default_rng(seed)
    return [rng.uniform(0.5, 1.5, spec.shape).astype(spec.dtype) * rng.choice([-1, 1]).item() for spec in specs]


@pytest.mark.slow
@differentiable_ops
def test_checker_passes_to_third_order(driver, name):
    """Each order's seeds are parameters of the next, so the rules are checked in their gradients too."""
    row = TABLE[name]
    for sample in row.samples:
        arrays = sample.arrays(row, float)
        sources, bound = sources_of(name, sample, arrays), bound_op_of(name, sample, arrays)
        xs, targets, body = forward_body(name, sample, arrays)
        if not sources or bound.outputs[0].size == 0:  # empty results have no derivatives to compare
            continue
        if row.symmetric:
            perm = [*range(arrays[0].ndim - 2), -1, -2]
            body = [op("Transpose", xs, "t", perm=perm), op("AddV2", [*xs, "t"], "s"), body[0] | {"inputs": ["s"]}]
        point, specs, wrt = dict(zip(xs, arrays, strict=True)), bound.outputs, list(sources)
        for order in range(1, 4 if sample is row.samples[0] else 3):
            flat = [op("Reshape", [target], f"flat_{target}", shape=[-1]) for target in targets]
            joined = op("ConcatV2", [f"flat_{target}" for target in targets], "joined")
            inputs = {key: literal(value) for key, value in point.items()}
            function = do("function", name="f", params=list(point), body=[*body, *flat, joined], returns=["joined"])
            checked = driver.run(function, do("check", name="f", inputs=inputs, wrt=wrt))[1]
            assert checked["ok"], (order, sample.attrs, checked)
            seeds = named(f"seed{order}_", len(targets))
            point |= dict(zip(seeds, draws(specs, order), strict=True))
            body, targets = with_gradients(body, targets, sources, seeds, f"order{order}_")
            specs, wrt = [spec_of(point[source]) for source in sources], sources + seeds


def differentiated(driver, name, sample, arrays, traced):
    """The outputs and, where there are any, first and second gradients."""
    sources, bound = sources_of(name, sample, arrays), bound_op_of(name, sample, arrays)
    xs, ys, body = forward_body(name, sample, arrays)
    setup = stored(xs, arrays)
    if traced:
        setup.append(do("function", name="f", params=xs, body=body, returns=ys))
        body = [applied("Call", xs, ys, {"function": "f"})]
    if not sources:
        return driver.results(setup + body, ys)
    body, first = with_gradients(body, ys, sources, list(map(literal, draws(bound.outputs))), "first")
    seeds = [literal(x) for x in draws([spec_of(arrays[xs.index(source)]) for source in sources], 1)]
    body, second = with_gradients(body, first, sources, seeds, "second")
    return driver.results(setup + body, ys + first + second)


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in TABLE if not OPS[name].updates])
def test_traced_functions_agree_with_eager_ops(driver, name):
    row = TABLE[name]
    dtype = bool if row.gives(np.dtype(float)) is None else float
    for sample in row.samples + row.large[:1]:
        arrays = sample.arrays(row, "float32" if sample in row.large and dtype is float else dtype)
        eager, traced = (differentiated(driver, name, sample, arrays, traced) for traced in (False, True))
        assert_close(traced, eager, sample.attrs)


@pytest.mark.parametrize("name", [name for name in TABLE if OPS[name].updates])
def test_traced_updates(driver, name):
    row, updates = TABLE[name], OPS[name].updates
    for sample in row.samples + row.large:
        arrays = sample.arrays(row, "float32")
        xs = named(f"run{next(_fresh)}_", len(arrays))
        function = do("function", name="f", params=xs[updates:], body=[applied(name, xs, None, sample.attrs)])
        commands = [*stored(xs, arrays, updates), function | {"returns": []}, op("Call", xs[updates:], function="f")]
        assert_close(driver.results(commands, xs[:updates]), expected_of(name, sample, arrays, "float32"))


@differentiable_ops
def test_narrow_gradients_agree_with_float64(driver, name):
    row = TABLE[name]
    sample = row.samples[0]
    for dtype, tolerance in (("float32", 1e-4), ("float16", 3e-2)):
        arrays = sample.arrays(row, dtype)
        wide = [x.astype(float) if x.dtype == dtype else x for x in arrays]
        found, expected = (differentiated(driver, name, sample, given, False) for given in (arrays, wide))
        for a, b in zip(found, expected, strict=True):
            assert a.dtype == dtype or name == "Cast"
            np.testing.assert_allclose(a, b, tolerance, tolerance * np.abs(b).max(initial=0.1))


@differentiable_ops
def test_forward_mode_agrees_with_reverse(driver, name):
    """w . (J v) = (w J) . v, which on the large samples also tests each adjoint's blocks and parts."""
    row = TABLE[name]
    for sample in row.samples + row.large[: 1 if OPS[name].elementwise else None]:
        arrays = sample.arrays(row, float)
        sources, bound = sources_of(name, sample, arrays), bound_op_of(name, sample, arrays)
        if not sources or bound.outputs[0].dtype != float:
            continue
        xs, ys, body = forward_body(name, sample, arrays)
        weights, tangents = draws(bound.outputs), draws([spec_of(arrays[xs.index(x)]) for x in sources], 1)
        moved = named("moved", len(ys))
        jvp = do("jvp", tape="t", targets=ys, sources=sources, tangents=list(map(literal, tangents)), outputs=moved)
        body, gradients = with_gradients(body, ys, sources, list(map(literal, weights)), "g")
        commands = [*stored(xs, arrays), do("tape", id="t", watch=sources), *body[:-1], jvp | {"unconnected": "zero"}]
        found = driver.results([*commands, body[-1]], moved + gradients)
        terms = [a * b for a, b in zip(found, weights + tangents, strict=True)]
        forward, reverse = (sum(term.sum() for term in side) for side in (terms[: len(ys)], terms[len(ys) :]))
        assert abs(forward - reverse) <= 1e-12 * sum(np.abs(term).sum() for term in terms), sample.attrs


@pytest.mark.parametrize("name", [name for name in TABLE if list(OPS[name].inputs.values()) == [Role.OPERAND] * 2])
def test_mixed_dtypes_promote_as_in_numpy(driver, name):
    row = TABLE[name]
    sample = row.samples[0]
    for left, right in [("int8", "uint8"), ("float32", "int32"), ("float16", "float32"), ("bool", "int16")]:
        arrays, common = [sample.arrays(row, left)[0], sample.arrays(row, right)[1]], np.promote_types(left, right)
        if row.gives(common) is not None:
            expected = expected_of(name, sample, [x.astype(common) for x in arrays], common)
            assert_close(run_eagerly(driver, name, sample, arrays), expected, (left, right))
