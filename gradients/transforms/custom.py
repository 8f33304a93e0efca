"""What a Call holds in place of derived rules, and how a rule for one mode is had from that for the other."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

from tapewire.executor.ir.graph import Graph, Tracer
from tapewire.executor.ops.record import BoundOp
from tapewire.executor.ops.spec import Spec
from tapewire.executor.runtime.dispatcher import Dispatcher, Term
from tapewire.executor.runtime.handles import Handle
from tapewire.gradients.masks.algebra import Cotangent
from tapewire.gradients.masks.step import GradientRequest, Mode
from tapewire.gradients.transforms.graphs import PartialGraph, pull_back
from tapewire.gradients.transforms.linearity import is_linear
from tapewire.wire.errors import UnimplementedError

Flags: TypeAlias = tuple[bool, ...]
# Takes the called graph, which seeds are present and which results are needed. Its graph takes the called graph's
# inputs and then those seeds, without masks.
CustomRule: TypeAlias = Callable[[Graph, Flags, Flags], PartialGraph]


class NotLinearError(UnimplementedError):
    """A custom rule cannot serve the other mode."""


class CustomRules(NamedTuple):
    """The attribute `custom` of a Call. With neither rule, both are derived."""

    gradient: CustomRule | None = None
    tangent: CustomRule | None = None
    # Whether a backward pass computes the call's intermediates again, so that a plan need not keep them.
    checkpoint: bool = False

    def changed(self, change: Callable[[CustomRule, bool], CustomRule]) -> "CustomRules":
        """For a Call of a changed graph. `change` gets each rule, and whether that is the gradient."""
        gradient, tangent = self.gradient and change(self.gradient, True), self.tangent and change(self.tangent, False)
        return CustomRules(gradient, tangent, self.checkpoint)


def custom_rules(call: BoundOp) -> CustomRules:
    return call.attrs["custom"] or CustomRules()


def custom_gradient_graph(call: BoundOp, present: Sequence[bool], needs: Sequence[bool]) -> PartialGraph | None:
    rules, graph = custom_rules(call), call.attrs["graph"]
    if rules.gradient is not None or rules.tangent is None:
        return rules.gradient and rules.gradient(graph, tuple(present), tuple(needs))
    refusal = "reverse mode needs a custom tangent to be linear in the tangents, and this one is not."
    rule = rules.tangent(graph, tuple(needs), tuple(present))
    return _transposed(rule, graph, needs, _where(call.outputs, present), refusal)


def custom_tangent_graph(call: BoundOp, present: Sequence[bool]) -> PartialGraph | None:
    rules, graph = custom_rules(call), call.attrs["graph"]
    floats = tuple(spec.is_float for spec in call.outputs)
    if rules.tangent is not None or rules.gradient is None:
        return rules.tangent and rules.tangent(graph, tuple(present), floats)
    refusal = (
        "forward mode cannot pass through a custom gradient that is not linear in its output gradients, such as "
        "one that clips them or iterates until it converges; ask for a gradient, or a Jacobian in reverse mode. "
        "Nor can a pullback that is called in a later trace; call vjp inside that trace."
    )
    rule = rules.gradient(graph, floats, tuple(present))
    return _transposed(rule, graph, floats, _where(call.inputs, present), refusal)


def _where(specs: Sequence[Spec], present: Sequence[bool]) -> list[Spec | None]:
    return [spec if here else None for spec, here in zip(specs, present, strict=True)]


def _transposed(
    rule: PartialGraph, called: Graph, seeded: Sequence[bool], present: Sequence[Spec | None], refusal: str
) -> PartialGraph:
    """A rule that is linear in its seeds has the rule of the other mode as its gradient for them."""
    graph, count = rule.graph, len(called.inputs)
    is_seed = [i >= count for i in range(len(graph.inputs))]
    if not is_linear(graph, is_seed):
        raise NotLinearError(refusal)
    tracer = Tracer()
    plain = Dispatcher(tracer)
    inputs: list[Handle] = [tracer.placeholder(spec) for spec in called.input_specs]
    given = [Cotangent(Term(plain, tracer.placeholder(spec))) if spec else None for spec in present]
    seeds = [g for g, here in zip(given, rule.present, strict=True) if here]
    inputs += [plain.full(spec, 1) for spec in graph.input_specs[count:]]  # any would do
    request = GradientRequest.plain([g is not None for g in seeds], is_seed, Mode.UNMASKED)
    found = iter(pull_back(tracer, graph, inputs, seeds, request)[count:])
    results = [next(found) if here else None for here in seeded]
    return PartialGraph.of(tracer, [g and g.value.handle for g in results])
