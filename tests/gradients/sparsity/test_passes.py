"""The three stages on their own, as a solver uses them: one graph with a fixed pattern, differentiated once more."""

import numpy as np
import pytest

import tapewire.gradients.rules  # noqa: F401
from tapewire.executor.compiler.routines import plan_for
from tapewire.executor.ir.graph import Tracer
from tapewire.executor.ops.notation import op
from tapewire.executor.ops.spec import spec_of
from tapewire.executor.runtime.dispatcher import Dispatcher, Term
from tapewire.gradients.masks.step import Mode
from tapewire.gradients.sparsity.colouring import coloured
from tapewire.gradients.sparsity.elements import Budget
from tapewire.gradients.sparsity.passes import Seeding, hessian_entries
from tapewire.gradients.sparsity.patterns import Dependencies
from tapewire.gradients.tape import GradientTape
from tapewire.gradients.transforms.jacobians import Differentiator


@pytest.mark.parametrize("chunk_bytes", [1, 1 << 20])
def test_a_sparse_hessians_entries_have_gradients(chunk_bytes):
    rng, g, h = np.random.default_rng(0), np.array([0, 0, 1, 2]), np.array([3, 4, 4, 5])
    point = [rng.normal(size=30), np.array(0.7)]
    tracer, inner, outer = Tracer(), GradientTape(), GradientTape()
    u, a = (tracer.placeholder(spec_of(x)) for x in point)
    inner.watch(u)
    outer.watch(a)
    effects, scale = (Term(Dispatcher(tracer, [inner, outer]), x) for x in (u, a))
    value = op("Sum", op("Exp", scale * (effects[g.tolist()] + effects[h.tolist()]))).handle

    pattern = Dependencies(tracer.graph([value]), [0], {}, Budget(1 << 30), second_order=True).hessian()
    counts, *arrays = coloured(pattern)
    recording = Dispatcher(tracer, [outer])
    seeding = Seeding(counts, *map(recording.constant, arrays))
    entries = hessian_entries(Differentiator(recording, inner, Mode.MASKED, chunk_bytes), value, [u], seeding)
    total = recording.op("Sum", entries)
    (slope,) = Differentiator(Dispatcher(tracer), outer, Mode.MASKED, chunk_bytes).gradient([total], [a])

    found, found_slope = plan_for(tracer.graph([entries, slope])).call(point)
    design = np.eye(30)[g] + np.eye(30)[h]
    z = design @ point[0]
    expected = 0.7**2 * design.T * np.exp(0.7 * z) @ design
    assert (pattern.matrix.toarray() == (expected != 0)).all()
    np.testing.assert_allclose(found, expected[expected != 0])
    np.testing.assert_allclose(found_slope, 4 * np.sum((2 * 0.7 + 0.7**2 * z) * np.exp(0.7 * z)))
