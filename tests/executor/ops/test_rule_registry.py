"""Every op has a gradient rule or says that it has none, and mistakes in either are loud."""

import dataclasses

import numpy as np
import pytest

import tapewire.gradients.rules  # noqa: F401
from tapewire.executor.ir.graph import Tracer
from tapewire.executor.ops import record
from tapewire.executor.ops.control import CONTROL_OPS
from tapewire.executor.ops.record import OPS, BoundOp
from tapewire.executor.ops.spec import spec_of
from tapewire.executor.runtime.dispatcher import Dispatcher
from tapewire.gradients import registry
from tapewire.gradients.backward import backward, ones
from tapewire.gradients.masks.table import PATTERNS
from tapewire.gradients.sparsity.nested import NESTED
from tapewire.gradients.sparsity.table import rule_of
from tapewire.gradients.tape import GradientTape
from tapewire.wire.errors import InvalidArgumentError


def test_every_op_has_a_rule_or_is_declared_not_differentiable():
    # Tracing replaces the control ops, so no tape ever records one.
    ops = [op for op in OPS.values() if op.name not in CONTROL_OPS]
    assert [op.name for op in ops if op.differentiable != (op in registry.RULES)] == []


def test_every_op_with_a_rule_says_how_masks_pass_through_it():
    # The other ops have a pattern by default.
    ops = [op for op in OPS.values() if op in registry.RULES and not op.elementwise and not op.runs_graphs]
    assert [op.name for op in ops if op.name not in PATTERNS] == []


def test_every_op_with_a_rule_says_what_its_elements_depend_on():
    assert [op.name for op in registry.RULES if rule_of(op) is None and op not in NESTED] == []


@pytest.mark.parametrize(
    ("op", "partial", "words"),
    [
        (OPS["Exp"], lambda g: g, "Exp is defined twice"),
        (OPS["Floor"], lambda g: g, "Floor is declared not differentiable"),
        (dataclasses.replace(OPS["Exp"], name="Mystery"), lambda grad: grad, "Mystery has the unknown parameter grad"),
    ],
)
def test_a_mistaken_rule_is_refused(op, partial, words):
    with pytest.raises(ValueError, match=words):
        registry.define(op, partial)


def test_an_op_cannot_be_defined_twice():
    with pytest.raises(ValueError, match="Exp is defined twice"):
        record.define("Exp", "", "x", lambda x: x, lambda bound: np.exp)


def test_a_missing_rule_fails_by_name_but_only_on_the_way_to_a_source():
    tracer, tape = Tracer(), GradientTape()
    x = tracer.placeholder(spec_of(np.zeros(2)))
    tape.watch(x)
    recording = Dispatcher(tracer, [tape])
    (y,) = recording.apply(BoundOp(dataclasses.replace(OPS["Exp"], name="Mystery"), {}, [x.spec]), [x])
    z = recording.op("Sin", y)
    seeds = [(z.key, ones(recording, z))]
    with pytest.raises(InvalidArgumentError, match="Mystery, which has no gradient rule"):
        backward(Dispatcher(tracer), tape.entries, seeds, [x.key])
    assert backward(Dispatcher(tracer), tape.entries, seeds, [y.key])[0].spec is y.spec
