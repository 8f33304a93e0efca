"""Each op's sparsity patterns, against the entries of its dense Jacobian and Hessian that are not 0."""

import numpy as np
import pytest
from op_table import TABLE

import tapewire.gradients.rules  # noqa: F401
from tapewire.executor.compiler.routines import plan_for
from tapewire.executor.ir.graph import Tracer
from tapewire.executor.ir.graph_ops import graph_of
from tapewire.executor.ops.binding import bind
from tapewire.executor.ops.notation import op
from tapewire.executor.ops.record import OPS
from tapewire.executor.ops.spec import spec_of
from tapewire.executor.runtime import kernels
from tapewire.executor.runtime.buffers import aligned_bytes
from tapewire.executor.runtime.dispatcher import Dispatcher, Term
from tapewire.gradients.masks.step import GradientRequest, Mode
from tapewire.gradients.sparsity import families
from tapewire.gradients.sparsity.elements import Budget
from tapewire.gradients.sparsity.patterns import Dependencies, index_inputs
from tapewire.gradients.sparsity.table import rule_of
from tapewire.gradients.tape import GradientTape
from tapewire.gradients.transforms.graphs import gradient_graph
from tapewire.gradients.transforms.jacobians import Differentiator

# At one point these use only some of what they may depend on, or they have a triangle or a border of zeros.
LOOSE = {
    *("Relu", "Relu6", "ReluGrad", "Maximum", "Minimum", "ClipByValue", "SelectV2", "Max", "Min", "MaxPool"),
    *("FloorMod", "DivNoNan", "Xlogy", "Cholesky", "MatrixTriangularSolve", "LogMatrixDeterminant", "Conv2D"),
    *("SoftmaxCrossEntropyWithLogits", "NextAfter", "Qr", "Conv2DTranspose"),
}
EXACT_HESSIAN = {"Mul", "RealDiv", "MatMul", "BatchMatMulV2", "Einsum", "Exp", "Atan2", "Softmax", "LogSumExp"}
WITHOUT_HESSIAN = {families.moves, families.piecewise_linear, families.sums, families.gathers, families.accumulates}
NAMES = [name for name in TABLE if OPS[name].differentiable and not OPS[name].updates]


def samples(name):
    for sample in TABLE[name].samples:
        arrays = sample.arrays(TABLE[name], "float64")
        binding = bind(name, [spec_of(x) for x in arrays], sample.attrs)
        sources = [i for i in range(len(arrays)) if binding.bound.differentiable_inputs >> i & 1]
        if sources and not binding.casts and sum(x.size for x in arrays) < 400:
            yield graph_of(binding.bound), arrays, sources


def flattened(graph, dispatcher, inputs):
    outputs = [Term(dispatcher, y) for y in graph.replay(dispatcher, inputs) if y.spec.is_float]
    return op("ConcatV2", *(y.astype("float64").reshape(y.size) for y in outputs))


def patterns(graph, arrays, sources):
    tracer = Tracer()
    whole = tracer.graph(
        [flattened(graph, Dispatcher(tracer), list(map(tracer.placeholder, graph.input_specs))).handle]
    )
    data = {i: arrays[i] for i in index_inputs(whole, sources)}
    found = Dependencies(whole, sources, data, Budget(1 << 30), second_order=True)
    return found.jacobian().matrix.toarray(), found.hessian().matrix.toarray()


def non_zeros(graph, arrays, sources, with_hessian):
    tracer, tape = Tracer(), GradientTape()
    inputs = list(map(tracer.placeholder, graph.input_specs))
    for x in (xs := [inputs[i] for i in sources]):
        tape.watch(x)
    y = flattened(graph, recording := Dispatcher(tracer, [tape]), inputs)
    total = op("Sum", y * Term(recording, recording.constant(np.random.default_rng(0).uniform(1, 2, y.size))))
    of_tape = Differentiator(Dispatcher(tracer), tape, Mode.UNMASKED, 1 << 24)
    blocks = of_tape.jacobian(y.handle, xs, "reverse") + (of_tape.hessian(total.handle, xs) if with_hessian else [])
    plan = plan_for(tracer.graph([block for block in blocks if block]))
    outs = [np.empty(x.shape, x.dtype) if x.large else None for x in plan.graph.output_specs]
    with np.errstate(all="ignore"):
        found = iter(kernels.finish(plan.run(arrays, outs, aligned_bytes(plan.scratch), kernels.Budget(1, 1 << 30))))
    given, widths = iter(blocks), [x.spec.size for x in xs]
    rows = [
        np.hstack([np.reshape(next(found), (m, n)) if next(given) else np.zeros((m, n)) for n in widths])
        for m in [y.size, *widths * with_hessian]
    ]
    return [abs(x) > 1e-13 for x in [rows[0], *[np.vstack(rows[1:] or rows)] * with_hessian]]


def is_constant(name, arrays):
    return name.endswith("Softmax") and arrays[0].shape[-1] == 1


@pytest.mark.parametrize("name", NAMES)
def test_patterns_hold_every_entry_and_few_others(name):
    cases = list(samples(name))
    assert cases
    for graph, arrays, sources in cases[:1] if OPS[name].elementwise else cases:
        jacobian, hessian = patterns(graph, arrays, sources)
        first, second = non_zeros(graph, arrays, sources, True)
        assert (jacobian >= first).all() and (hessian >= second).all(), graph.steps
        assert name in LOOSE or is_constant(name, arrays) or (jacobian == first).all(), graph.steps
        if rule_of(OPS[name]) in WITHOUT_HESSIAN:
            assert not hessian.any(), graph.steps
        elif name in EXACT_HESSIAN and graph is cases[0][0]:
            assert (hessian == second).all(), graph.steps


@pytest.mark.parametrize("name", [name for name in NAMES if not OPS[name].elementwise])
def test_so_do_those_of_the_internal_ops_in_a_gradient(name):
    graph, arrays, sources = next(samples(name))
    present, needs = [y.is_float for y in graph.output_specs], [i in sources for i in range(len(arrays))]
    gradient = gradient_graph(graph, GradientRequest.plain(present, needs)).graph
    rng = np.random.default_rng(1)
    sources += range(len(arrays), len(gradient.inputs))
    arrays += [rng.uniform(1, 2, x.shape).astype(x.dtype) for x in gradient.input_specs[len(arrays) :]]
    found = patterns(gradient, arrays, sources)
    assert all((a >= b).all() for a, b in zip(found, non_zeros(gradient, arrays, sources, True), strict=True))


@pytest.mark.parametrize("name", ["ScatterAdd", "ScatterUpdate"])
def test_an_indexed_write_is_exact_for_known_indices_and_safe_for_others(name):
    arrays = [np.ones((2, 4)), np.array([3, 1, 3]), np.ones((2, 3))]
    attrs = {"axis": 1} | ({"distinct": False} if name == "ScatterUpdate" else {})
    graph = graph_of(bind(name, list(map(spec_of, arrays)), attrs).bound)
    (expected,) = non_zeros(graph, arrays, [0, 2], False)
    assert (patterns(graph, arrays, [0, 2])[0] == expected).all()
    for_any = Dependencies(graph, [0, 2], {}, Budget(1 << 30), second_order=False).jacobian().matrix.toarray()
    assert (for_any == np.hstack([np.eye(8), np.kron(np.eye(2), np.ones((4, 3)))])).all()
