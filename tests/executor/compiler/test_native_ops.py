"""Single ops and known kinds of plan: what native code computes, and how it is laid out."""

import itertools
import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from plans import native, run, started, traced, with_gradients

from tapewire.executor.compiler.native.host import TargetCpu
from tapewire.executor.compiler.native.llvm import jit
from tapewire.executor.compiler.native.llvm.elementwise import FORMULAS
from tapewire.executor.compiler.native.nests.instructions import Launch
from tapewire.executor.compiler.routines import plan_for
from tapewire.executor.ops.notation import op
from tapewire.executor.ops.record import INLINE_COST, OPS
from tapewire.wire.errors import InternalError, InvalidArgumentError

rng = np.random.default_rng(0)
EDGES = [0.0, -0.0, 0.5, -1, 2.5, -7, 1e-42, 3e38, math.inf, -math.inf, math.nan]


def normal(*shape, dtype=np.float32):
    return rng.standard_normal(shape).astype(dtype)


def agreed(function, *inputs, tolerance=1e-5):
    """The native plan, once it has given what the plain one gives."""
    graph = traced(function, *inputs)
    plan = native(graph)
    for found, wanted in zip(run(plan, inputs), run(plan_for(graph), inputs), strict=True):
        np.testing.assert_allclose(found, wanted, tolerance, tolerance * np.abs(wanted).max(), strict=True)
    return plan


def passes(plan, size):
    """How many loops run over this many elements or more."""
    kernels = (step.kernel for step in plan.program.instructions if isinstance(step, Launch))
    return sum(math.prod(kernel.shape) >= size for kernel in kernels)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("arity", [1, 2])
def test_every_formula_treats_zeros_infinities_and_nan_as_its_kernel_does(arity, dtype):
    names = [
        name
        for name in FORMULAS
        if name in OPS and len(OPS[name].inputs) == arity and not name.startswith(("Logical", "_Masked"))
    ]
    inputs = list(np.array(list(itertools.product(EDGES, repeat=arity)), dtype).T)
    graph = traced(lambda *terms: [op(name, *terms) for name in names], *inputs)
    plan = native(graph)
    assert plan.program.wholly_native
    for name, found, wanted in zip(names, run(plan, inputs), run(plan_for(graph), inputs), strict=True):
        info = np.finfo(dtype)
        np.testing.assert_allclose(found, wanted, 8 * info.eps, info.smallest_subnormal, err_msg=name)
        # NumPy's own choice between 0 and -0 depends on the CPU or on the other elements in these.
        if name not in ("Maximum", "Minimum", "Relu", "Relu6", "_Weighted"):
            known = ~np.isnan(wanted)
            np.testing.assert_array_equal(np.signbit(found[known]), np.signbit(wanted[known]), name)


@pytest.mark.parametrize("name", ["Softmax", "LogSoftmax", "LogSumExp", "Sum", "Prod", "Max", "ArgMax", "ArgMin"])
def test_rows_with_special_values_come_out_as_in_the_kernel(name):
    x = np.array(list(itertools.product([0.0, -0.0, 1, 900, math.inf, -math.inf, math.nan], repeat=3)))
    graph = traced(lambda x: op(name, x) if "Softmax" in name else op(name, x, axis=1), x)
    (found,), (wanted,) = run(native(graph), [x]), run(plan_for(graph), [x])
    np.testing.assert_allclose(found, wanted, 1e-14)


def test_cross_entropies_keep_their_accuracy_when_sure_or_masked():
    logits = np.array(list(itertools.product([0, 40, -700, -math.inf, math.nan], repeat=3)))
    labels = np.arange(len(logits)) % 3

    def losses(x, sparse, dense):
        return [*op("SparseSoftmaxCrossEntropyWithLogits", x, sparse), *op("SoftmaxCrossEntropyWithLogits", x, dense)]

    inputs = [logits, labels, np.eye(3)[labels]]
    graph = traced(losses, *inputs)
    for found, wanted in zip(run(native(graph), inputs), run(plan_for(graph), inputs), strict=True):
        np.testing.assert_allclose(found, wanted, 1e-12)


def test_integer_division_has_no_trap():
    x, y = np.array([-(2**63), -(2**63), 7, -7]), np.array([-1, 1, -2, 2])
    plan = native(traced(lambda x, y: [op("FloorDiv", x, y), op("FloorMod", x, y)], x, y))
    np.testing.assert_array_equal(run(plan, [x, y]), [[-(2**63), -(2**63), -4, -4], [0, 0, -1, 1]])
    with pytest.raises(InvalidArgumentError, match="FloorDiv: an integer is divided by zero"):
        plan.call([x, y * 0])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("rows, depth, columns", [(32, 64, 10), (13, 300, 70), (400, 9, 3), (1, 50, 40), (90, 7, 1)])
def test_products_of_every_orientation(rows, depth, columns, dtype):
    def products(a, b, a_flipped, b_flipped):
        pairs = itertools.product(enumerate([a, a_flipped]), enumerate([b, b_flipped]))
        return [op("BatchMatMulV2", x, y, adj_x=bool(i), adj_y=bool(j)) for (i, x), (j, y) in pairs]

    shapes = [(2, 1, rows, depth), (3, depth, columns), (depth, rows), (columns, depth)]
    plan = agreed(products, *(normal(*shape, dtype=dtype) for shape in shapes), tolerance=50 * np.finfo(dtype).eps)
    assert plan.fused_ops()


@pytest.mark.parametrize("equation", ["ij,jk->ik", "ii,ij->j", "ij,ij", "...j,kj->k...", "ij,kl->likj"])
def test_small_einsums(equation):
    assert agreed(lambda a, b: op("Einsum", a, b, equation=equation), normal(5, 5), normal(5, 5)).program.wholly_native


@pytest.mark.parametrize(
    "equation, shapes",
    [
        ("kij,nkj->nki", [(3, 9, 11), (200, 3, 11)]),
        ("abc,cbd->da", [(40, 5, 6), (6, 5, 50)]),
        ("ij,jk,...kl->...li", [(30, 20), (20, 25), (1, 4, 25, 17)]),
    ],
)
def test_large_einsums_are_products(equation, shapes):
    inputs = [normal(*shape, dtype=np.float64) for shape in shapes]
    plan = native(traced(lambda *terms: op("Einsum", *terms, equation=equation), *inputs))
    assert plan.program.wholly_native
    np.testing.assert_allclose(run(plan, inputs)[0], np.einsum(equation, *inputs), 1e-12, 1e-12, strict=True)


@pytest.mark.parametrize("flip", [False, True])
def test_vectors_that_share_matrices(flip):
    a, b, g = (normal(*shape, dtype=np.float64) for shape in [(5, 1, 12, 12), (300, 5, 2, 12, 1), (300, 5, 2, 12, 1)])
    both = with_gradients(lambda a, b, g: op("Sum", op("BatchMatMulV2", a, b, adj_x=flip) * g), 2)
    plan = agreed(both, a, b, g, tolerance=1e-12)
    assert plan.program.wholly_native and max(x.size for x in plan.graph.specs) == b.size
    wanted = (g @ b.mT).sum((0, 2))[:, None]
    np.testing.assert_allclose(run(plan, [a, b, g])[1], wanted.mT if flip else wanted, 1e-12, 1e-12)


def test_long_ranges():
    def ranges(x):
        attrs = {"start": 7, "limit": -90_000, "delta": -3}
        return [x._op("Range", (), attrs | more) for more in ({"dtype": "int32"}, {"delta": -1.1, "dtype": "float32"})]

    assert agreed(ranges, normal(), tolerance=0).program.wholly_native


def test_real_threads_share_a_run_of_loops_and_notice_a_failed_check():
    def function(x, ids):
        weights = op("Softmax", x)
        return op("UnsortedSegmentSum", op("Tanh", weights * 1e4), ids, num_segments=7)

    inputs = [normal(200_000, dtype=np.float64), rng.integers(0, 7, 200_000)]
    plan = agreed(function, *inputs, tolerance=1e-12)

    def on_threads(inputs):
        work = started(plan, inputs, threads=4)
        try:
            while True:
                list(pool.map(lambda part: part(), next(work) or ()))
        except StopIteration as end:
            return end.value

    with ThreadPoolExecutor(4) as pool:
        for _ in range(20):
            np.testing.assert_array_equal(on_threads(inputs), run(plan, inputs, threads=1))
        with pytest.raises(InvalidArgumentError, match="segment_ids"):
            on_threads([inputs[0], inputs[1] + 1])


def test_other_ops_run_through_their_kernels_between_native_loops():
    def function(x):
        return op("Sum", op("_Polygamma", op("Transpose", op("Exp", x / 9))[::-1], order=9) * x[:, :1])

    plan = agreed(with_gradients(function), normal(150, 150))
    assert not plan.program.wholly_native
    assert "Exp" in plan.fused_ops()[0]


def test_a_formula_and_its_gradient_are_one_pass_with_no_scratch():
    formula = with_gradients(lambda x: op("Sum", op("Tanh", 1.5 * x + 0.5) * op("Exp", -x * x) + 0.1 * x))
    plan = agreed(formula, normal(500_000))
    assert (passes(plan, 500_000), plan.scratch) == (1, 0)
    assert {"Tanh", "_TanhSlope", "Exp", "Sum"} <= set(plan.fused_ops()[0])


@pytest.mark.parametrize(
    "ahead, behind", [(slice(1, None), slice(None, -1)), (slice(1, None, 2), slice(None, None, 2))]
)
def test_a_stencil_and_its_gradient_store_nothing_between(ahead, behind):
    rosenbrock = with_gradients(lambda x: op("Sum", 100 * (x[ahead] - x[behind] ** 2) ** 2 + (1 - x[behind]) ** 2))
    plan = agreed(rosenbrock, normal(200_000, dtype=np.float64), tolerance=1e-13)
    assert passes(plan, 90_000) <= 2
    assert plan.scratch == 0


def training_step(*terms):
    def loss(w1, b1, w2, b2, x, labels):
        return op("Mean", op("SparseSoftmaxCrossEntropyWithLogits", op("Relu", x @ w1 + b1) @ w2 + b2, labels)[0])

    value, *gradients = with_gradients(loss, 4)(*terms)
    return [*(op("AssignSub", w, 0.1 * g) for w, g in zip(terms, gradients, strict=False)), value]


def network(inputs, hidden, batch):
    weights = [normal(inputs, hidden) / 8, normal(hidden), normal(hidden, 10) / 8, normal(10)]
    return [*weights, normal(batch, inputs), rng.integers(0, 10, batch)]


def test_a_small_training_step_is_one_call():
    plan = agreed(training_step, *network(64, 64, 32))
    assert plan.simple and plan.program.wholly_native and plan.cost < INLINE_COST


def test_a_large_step_updates_in_place_and_a_bad_label_changes_nothing():
    inputs = network(200, 128, 64)
    plan = agreed(training_step, *inputs)
    assert (0, 0) in plan.overwrites
    wanted, before = run(plan, inputs)[0], inputs[0].copy()
    with pytest.raises(InvalidArgumentError, match=r"labels\[0\] is 10"):
        run(plan, [*inputs[:5], np.full(64, 10)], outs={0: inputs[0]})
    np.testing.assert_array_equal(inputs[0], before)
    run(plan, inputs, outs={0: inputs[0]})
    np.testing.assert_array_equal(inputs[0], wanted)


def test_optimisers_update_all_their_slots_in_place_in_one_pass():
    def step(w, m, v, u, velocity, g):
        adam = op("ApplyAdam", w, m, v, 0.5, 0.9, 0.01, 0.9, 0.999, 1e-8, g)
        return [*adam, *op("ApplyMomentum", u, velocity, 0.1, g, 0.9, use_nesterov=True)]

    plan = agreed(step, *(np.abs(normal(40_000)) for _ in range(6)), tolerance=0)
    assert {(k, k) for k in range(5)} <= set(plan.overwrites)
    assert passes(plan, 40_000) == 1


@pytest.mark.parametrize("gradient", [False, True])
def test_a_long_chain_is_cut_into_short_loops(gradient):
    def chain(x):
        for i in range(400):
            x = op("Sin", x) * 1e-3 + x * (1 + i * 1e-6)
        return op("Sum", x)

    plan = agreed(with_gradients(chain) if gradient else chain, normal(16, dtype=np.float64), tolerance=1e-12)
    assert plan.simple
    assert max(len(step.kernel.terms) for step in plan.program.instructions) < 700


def test_arrays_of_the_wrong_size_are_refused_unread():
    plan = native(traced(lambda x: x * 2, normal(8)))
    with pytest.raises(InternalError, match="other sizes"):
        plan.call([normal(4)])


def test_code_for_arm64_assembles(monkeypatch):
    import llvmlite.binding as llvm

    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    arm, listings, load = TargetCpu("aarch64-unknown-linux-gnu", "generic", "+neon", 16, 32), [], jit.load

    def assemble(text, names, host, draft=False):
        if host is not arm:
            return load(text, names, host)
        with jit.optimised(text, host) as module:
            listings.append(jit.machine_for(host).emit_assembly(module))
        return jit.Code(dict.fromkeys(names, 0), 0, False)

    monkeypatch.setattr(jit, "load", assemble)
    native(traced(training_step, *network(20, 12, 5)), arm)
    assert "fmla" in listings[0]


@pytest.mark.parametrize("rows", [20, 3000, 30_000])
def test_a_few_rows_of_a_table_are_updated_in_place(rows):
    def step(table, ids):
        found = op("GatherV2", table, ids)
        return [op("_AssignAddRows", table, ids, found * -0.1), op("Sum", found * found)]

    inputs = [normal(rows, 16), rng.integers(0, rows, 500)]
    plan = agreed(step, *inputs)
    assert plan.overwrites == ((0, 0),) * (inputs[0].nbytes > 65_536)
    wanted = run(plan, inputs)
    for found, expected in zip(run(plan, inputs, outs={k: inputs[i] for i, k in plan.overwrites}), wanted, strict=True):
        np.testing.assert_array_equal(found, expected)
