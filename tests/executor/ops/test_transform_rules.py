"""The tangent and batching rules of every row of the op table, and of the internal ops that its gradient is made of."""

import itertools

import numpy as np
import pytest
from op_table import TABLE

import tapewire.gradients.rules  # noqa: F401
from tapewire.executor.compiler.routines import plan_for
from tapewire.executor.ir.graph import Tracer
from tapewire.executor.ir.graph_ops import SCAN, graph_of
from tapewire.executor.ops.binding import bind
from tapewire.executor.ops.control import CONTROL_OPS
from tapewire.executor.ops.record import OPS
from tapewire.executor.ops.spec import spec_of
from tapewire.gradients.masks.step import GradientRequest, Mode, TangentRequest
from tapewire.gradients.registry import flags
from tapewire.gradients.transforms.batching.batcher import batched_graph, rule_for
from tapewire.gradients.transforms.graphs import gradient_graph
from tapewire.gradients.transforms.tangents import tangent_graph
from tapewire.wire.errors import InvalidArgumentError

PURE = [name for name in TABLE if not OPS[name].updates]
SLICES = 3


def run(graph, arrays):
    with np.errstate(all="ignore"):
        return [np.asarray(x) for x in plan_for(graph).call(arrays)]


def cases(name):
    """Each sample's graph and inputs; then its gradient's, which hold the internal ops."""
    row, rng = TABLE[name], np.random.default_rng(0)
    for sample in row.samples:
        arrays = sample.arrays(row, bool if row.gives(np.dtype(float)) is None else float)
        bound = bind(name, [spec_of(x) for x in arrays], sample.attrs).bound
        if not arrays or any(x.large for x in bound.inputs + bound.outputs):
            continue
        needs = flags(bound.differentiable_inputs, len(arrays))
        yield graph_of(bound), arrays, needs
        if any(needs):
            floats = [x.is_float for x in bound.outputs]
            gradient = gradient_graph(graph_of(bound), GradientRequest.plain(floats, needs)).graph
            seeds = [rng.uniform(0.5, 1.5, x.shape).astype(x.dtype) for x in bound.outputs if x.is_float]
            yield gradient, arrays + seeds, needs + [True] * len(seeds)


def choices(marks):
    """Each marked input alone, and all of them."""
    alone = [tuple(i == j for j in range(len(marks))) for i, here in enumerate(marks) if here]
    return dict.fromkeys([*alone[:4], tuple(marks)] if alone else [])


@pytest.mark.parametrize("name", [name for name in PURE if OPS[name].differentiable])
def test_tangents_agree_with_differences_and_with_gradients(name):
    rng = np.random.default_rng(1)
    for graph, arrays, needs in cases(name):
        # Differences need float64, and the extreme or the mean of nothing has none.
        if any(x.dtype.kind == "f" and (x.dtype != float or not np.isfinite(x).all()) for x in run(graph, arrays)):
            continue
        weights = [rng.normal(size=x.shape) for x in graph.output_specs if x.is_float]
        floats = [x.is_float for x in graph.output_specs]
        reverse = gradient_graph(graph, GradientRequest.plain(floats, needs))
        gradients = dict(zip(np.flatnonzero(reverse.present), run(reverse.graph, arrays + weights), strict=True))
        for present, mode in itertools.product(choices(needs), Mode):
            ts = {i: rng.normal(size=arrays[i].shape) for i in np.flatnonzero(present)}
            if TABLE[name].symmetric and 0 in ts:
                ts[0] = ts[0] + ts[0].mT
            with_mask = present if mode is Mode.MASKED else (False,) * len(present)
            forward = tangent_graph(graph, TangentRequest(present, with_mask, tuple(needs), mode))
            masks = [np.ones(t.shape, bool) for t in ts.values() if mode is Mode.MASKED]
            results = run(forward.graph, [*arrays, *ts.values(), *masks])
            found = dict(zip(np.flatnonzero(forward.present), results, strict=True))
            above, below = (
                run(graph, [x + step * ts[i] if i in ts else x for i, x in enumerate(arrays)]) for step in (1e-6, -1e-6)
            )
            total = 0
            for k, weight in zip(np.flatnonzero(floats), weights, strict=True):
                tangent, difference = found.get(k, 0 * weight), (above[k] - below[k]) / 2e-6
                np.testing.assert_allclose(tangent, difference, 1e-5, 1e-6 * np.abs(difference).max(initial=1))
                assert not np.any(tangent * ~found.get(len(floats) + k, np.True_)), "a mask hides a tangent"
                total += np.sum(weight * tangent)
            expected = sum(np.sum(t * gradients.get(i, 0)) for i, t in ts.items())
            assert total == pytest.approx(expected, rel=1e-10, abs=1e-10)


def slices_of(x, rng):
    """Floats are scaled, which keeps them in an op's domain, and indices are shuffled."""
    if x.dtype.kind == "f" and (x != np.round(x)).any():
        return np.stack([x * (1 - k / 50) for k in range(SLICES)])
    return np.stack([x, *(rng.permutation(x.ravel()).reshape(x.shape) for _ in range(SLICES - 1))])


@pytest.mark.parametrize("name", PURE)
def test_a_batch_agrees_with_its_slices_in_turn(name):
    rng = np.random.default_rng(2)
    for graph, arrays, _ in cases(name):
        for batched in choices([True] * len(arrays)):
            given = [slices_of(x, rng) if here else x for x, here in zip(arrays, batched, strict=True)]
            each = [
                run(graph, [x[k] if here else x for x, here in zip(given, batched, strict=True)]) for k in range(SLICES)
            ]
            batch = batched_graph(graph, batched, SLICES, (True,) * len(graph.outputs)).graph
            for found, expected in zip(run(batch, given), map(np.stack, zip(*each, strict=True)), strict=True):
                assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
                np.testing.assert_allclose(found, expected, 1e-11, 1e-13)
            if all(x.size for x in graph.specs):
                assert not any(step.bound.op is SCAN for step in batch.steps), "it went one by one"


def test_every_op_has_a_batching_rule():
    ops = [op for op in OPS.values() if op.inputs and op.name not in CONTROL_OPS and not op.runs_graphs]
    # A graph of replicas goes one slice at a time.
    assert [op.name for op in ops if rule_for(op) is None] == ["_Replicas", "_OnReplica"]


@pytest.mark.parametrize("name", ["GatherV2", "UnsortedSegmentSum"])
def test_an_index_out_of_range_does_not_reach_into_the_next_slice(name):
    tracer = Tracer()
    data, indices = np.ones((2, 2)), np.array([[0, 2], [0, 1]])
    attrs = {"num_segments": 2} if name == "UnsortedSegmentSum" else {}
    inputs = [tracer.placeholder(spec_of(x[0])) for x in (data, indices)]
    graph = tracer.graph(tracer.apply(bind(name, [x.spec for x in inputs], attrs).bound, inputs))
    with pytest.raises(InvalidArgumentError, match=r"is 2, which is out of range \[0, 2\)"):
        run(batched_graph(graph, (True, True), 2).graph, [data, indices])
