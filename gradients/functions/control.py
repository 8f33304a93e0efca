"""If, While and Scan over functions. A variable that a branch or a body writes is threaded through it."""

from collections.abc import Sequence
from typing import Any

from tapewire.executor.ir.graph import Graph
from tapewire.executor.ir.graph_ops import CONDITION, bind_if, bind_while
from tapewire.executor.ops.notation import op
from tapewire.executor.ops.spec import Spec
from tapewire.executor.runtime.dispatcher import Term
from tapewire.executor.runtime.handles import Handle, ResourceVariable
from tapewire.gradients.functions.replicas import each_on_its_own, replicated
from tapewire.gradients.functions.tracing import STREAM, Trace, Traceable
from tapewire.gradients.transforms.graphs import scan
from tapewire.wire.errors import InvalidArgumentError


def _specs(handles: Sequence[Handle]) -> list[Spec]:
    return [handle.spec for handle in handles]


def _scalar_condition(trace: Trace, what: str, values: Sequence[Handle]) -> Handle:
    if len(values) != 1 or values[0].spec.size != 1 or values[0].spec.uneven or values[0].spec.dtype != CONDITION.dtype:
        raise InvalidArgumentError(f"{what} must be one bool scalar, but it is {_specs(values)}.")
    return trace.dispatcher.op("Reshape", values[0], shape=())


def _following(trace: Trace, condition: Handle, results: list[Handle]) -> list[Handle]:
    """What comes of a parallel condition is parallel."""
    replicas = len(condition.spec.shards)
    return [replicated(trace.dispatcher, x, replicas) for x in results] if replicas else results


def _require_same_carries(name: str, body: Traceable, given: Sequence[Handle], returned: Sequence[Handle]) -> None:
    if _specs(given) != _specs(returned):
        raise InvalidArgumentError(
            f"{name}: the carries are {_specs(given)}, but {body.name!r} returns {_specs(returned)} for them; "
            "they must stay the same in number, dtype and shape."
        )


class _ControlFunction(Traceable):
    """A branch or a loop over some functions, as one function that has all their captures."""

    def __init__(self, name: str, *parts: Traceable) -> None:
        super().__init__(name, [capture for part in parts for capture in part.captures])
        self.collective = any(part.collective for part in parts)

    def _writes_ordinary(self, written: Sequence[int]) -> bool:
        return any(self.captures[i] is not STREAM and not self.captures[i].spec.shards for i in written)

    def _agreed(self, trace: Trace, condition: Handle) -> Handle:
        what = f"the condition of {self.name}, whose functions combine replicas or write ordinary variables,"
        return trace.dispatcher.op("_Agreed", condition, what=what) if condition.spec.shards else condition

    def _store(self, trace: Trace, written: Sequence[int], values: Sequence[Handle]) -> None:
        for i, value in zip(written, values, strict=True):
            variable = trace.local(self.captures[i])
            assert isinstance(variable, ResourceVariable)
            if value.spec.shards and not variable.spec.shards:  # the random stream goes on past every replica's draws
                value = op("Max", op("Pack", *op("ParallelUnpack", Term(trace.dispatcher, value))), axis=0).handle
            variable.advance(value)

    def _loop_body(
        self, outer: Trace, inner: Trace, given: Sequence[Handle], carries: int, results: Sequence[Handle]
    ) -> tuple[Graph, list[Handle]]:
        """The graph of one turn with the written captures as further carries, and the loop's inputs."""
        written, values, count = inner.written(), inner.values(), len(given)
        graph = inner.tracer.graph([*results[:carries], *(values[i] for i in written), *results[carries:]])
        moving = [*range(carries), *(count + i for i in written)]
        order = moving + [i for i in range(len(graph.inputs)) if i not in moving]
        inputs = [*given, *outer.values()]
        return graph.with_ends([graph.inputs[i] for i in order], graph.outputs), [inputs[i] for i in order]


class IfFunction(_ControlFunction):
    """Takes the condition, then the arguments of both branches."""

    def __init__(self, then: Traceable, otherwise: Traceable) -> None:
        super().__init__("If", then, otherwise)
        self._branches = (then, otherwise)

    def dtype_of(self, position: int) -> str | None:
        return (
            (self._branches[0].dtype_of(position - 1) or self._branches[1].dtype_of(position - 1)) if position else None
        )

    def emit(self, trace: Trace) -> tuple[list[Handle], Any]:
        condition = _scalar_condition(trace, "If: the condition", trace.arguments[:1])
        ask = trace.asking(self, trace.arguments[1:])
        inner = [Trace(_specs(trace.arguments[1:]), self.captures, ask=ask) for _ in self._branches]
        results = [t.call(branch, t.arguments) for t, branch in zip(inner, self._branches, strict=True)]
        if _specs(results[0]) != _specs(results[1]):
            then, otherwise = self._branches
            raise InvalidArgumentError(
                f"If: {then.name!r} returns {_specs(results[0])}, but {otherwise.name!r} returns "
                f"{_specs(results[1])}; the branches must agree in number, dtype and shape."
            )
        written = sorted({i for t in inner for i in t.written()})
        graphs = [t.tracer.graph([*r, *(t.values()[i] for i in written)]) for t, r in zip(inner, results, strict=True)]
        inputs, bound = [condition, *trace.arguments[1:], *trace.values()], None
        if condition.spec.shards and not self._writes_ordinary(written):
            bound = each_on_its_own(graphs, _specs(inputs))
        if bound is None:
            bound, inputs[0] = bind_if(*graphs), self._agreed(trace, condition)
        outputs = trace.dispatcher.apply(bound, inputs)
        self._store(trace, written, outputs[len(results[0]) :])
        return _following(trace, condition, outputs[: len(results[0])]), None


class WhileFunction(_ControlFunction):
    """Takes the carries, and gives them as they are once `cond` is false."""

    def __init__(self, cond: Traceable, body: Traceable, max_iterations: int) -> None:
        super().__init__("While", cond, body)
        self._cond, self._body, self._max_iterations = cond, body, max_iterations

    def dtype_of(self, position: int) -> str | None:
        return self._body.dtype_of(position) or self._cond.dtype_of(position)

    def _test(self, trace: Trace, carries: Sequence[Handle]) -> Handle:
        return _scalar_condition(trace, f"While: the result of {self._cond.name!r}", trace.call(self._cond, carries))

    def emit(self, trace: Trace) -> tuple[list[Handle], Any]:
        # The condition is a carry, tested once before the loop and then at the end of each turn.
        given = [self._test(trace, trace.arguments), *trace.arguments]
        condition, bound = given[0], None
        if condition.spec.shards:
            body, inputs, written = self._turn(trace, given)
            if not self._writes_ordinary(written):
                bound = each_on_its_own([body], _specs(inputs), self._max_iterations)
        if bound is None:
            body, inputs, written = self._turn(trace, [self._agreed(trace, condition), *given[1:]])
            bound = bind_while(body, self._max_iterations)
        outputs = trace.dispatcher.apply(bound, inputs)
        self._store(trace, written, outputs[len(given) : -1])
        return _following(trace, condition, outputs[1 : len(given)]), None

    def _turn(self, trace: Trace, given: list[Handle]) -> tuple[Graph, list[Handle], list[int]]:
        inner = Trace(_specs(given), self.captures, ask=trace.asking(self, [None] * len(given), in_loop=True))
        carries = inner.call(self._body, inner.arguments[1:])
        _require_same_carries("While", self._body, trace.arguments, carries)
        test = self._test(inner, carries)
        results = [test if given[0].spec.shards else self._agreed(inner, test), *carries]
        return *self._loop_body(trace, inner, given, len(given), results), inner.written()


class ScanFunction(_ControlFunction):
    """Takes the carries, then tensors to cut into rows. It gives the carries, then the stacked results."""

    def __init__(self, body: Traceable, num_carry: int) -> None:
        super().__init__("Scan", body)
        self._body, self._carries = body, num_carry

    def dtype_of(self, position: int) -> str | None:
        return self._body.dtype_of(position)

    def emit(self, trace: Trace) -> tuple[list[Handle], Any]:
        count = self._carries
        carries, cut = trace.arguments[:count], _specs(trace.arguments[count:])
        if not cut or any(x.rank == 0 or x is not x.row().stacked(cut[0].shape[0]) for x in cut):
            raise InvalidArgumentError(
                f"Scan: after num_carry ({count}) inputs come one or more to cut along axis 0, all of one "
                f"length; but they are {cut}."
            )
        ask = trace.asking(self, [None] * len(trace.arguments), in_loop=True)
        inner = Trace([*_specs(carries), *(x.row() for x in cut)], self.captures, ask=ask)
        results = inner.call(self._body, inner.arguments)
        _require_same_carries("Scan", self._body, carries, results[:count])
        body, inputs = self._loop_body(trace, inner, trace.arguments, count, results)
        moving = count + len(inner.written())
        outputs = scan(trace.dispatcher, body, inputs, moving, len(cut), cut[0].shape[0])
        self._store(trace, inner.written(), outputs[count:moving])
        return outputs[:count] + outputs[moving:], None
