"""The dispatcher through which a function's own ops are traced."""

import itertools
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from tapewire.executor.compiler.passes.stable.canonical import Expr
from tapewire.executor.compiler.passes.stable.saturation import guarded
from tapewire.executor.compiler.passes.stable.table import REWRITES
from tapewire.executor.ir.graph_ops import CALL
from tapewire.executor.ops.binding import bind, bind_op
from tapewire.executor.ops.record import BoundOp
from tapewire.executor.overhead import Footprint
from tapewire.executor.runtime.dispatcher import Backend, Dispatcher
from tapewire.executor.runtime.handles import CONSTANT_KEY, Handle
from tapewire.executor.runtime.runs import Updates
from tapewire.wire.pauses import pause

# Patterns reach into and out of a called function of up to this many ops.
_MOST_OPS_INLINED = 500
_EXPR_BYTES = 900
# How far patterns reach out of a body.
_COPIED_DEPTH, _COPIED_INPUTS = 10, 3


class Stabilizer(Dispatcher):
    """Issues each op, and then answers with a stable form of it, if the table has one.

    The op as written stays in the graph, where nothing reads it, and no plan keeps it. A rewrite goes around the
    tensors inside its pattern, so a tape must not be asked about those: see `seal` and `forget`.
    """

    __slots__ = ("_adopted", "_exprs", "_footprint", "_numbers", "_outer", "_paused", "_serial")

    def __init__(self, backend: Backend, outer: "Stabilizer | None" = None) -> None:
        """For the body of a branch or a loop, `outer` traces what is around it. Patterns reach out into that."""
        super().__init__(backend)
        self._outer = outer
        self._exprs: dict[Handle, Expr] = {}
        self._numbers: dict[Hashable, int] = outer._numbers if outer else {}
        self._serial: Iterator[int] = outer._serial if outer else itertools.count()
        self._paused = False
        self._adopted: list[Expr] = []
        self._footprint = Footprint()

    def adopt(self, expr: Expr) -> None:
        self._adopted.append(expr)
        self._footprint.grow(_EXPR_BYTES, "the graph")

    def close(self) -> None:
        """Frees its expressions, which would otherwise wait for Python's collector."""
        self._exprs.clear()
        while self._adopted:
            pause()
            self._adopted.pop().dissolve()

    def apply(self, bound: BoundOp, inputs: list[Handle], updates: Updates = ()) -> list[Handle]:
        if self._paused or updates or any(x.uneven for x in bound.inputs):
            return super().apply(bound, inputs, updates)
        if bound.op is CALL and _is_inlined(bound):
            return [self._alias(self._expr(x), None).handle for x in bound.attrs["graph"].replay(self, inputs)]
        if bound.op.multiple:
            return super().apply(bound, inputs)
        result = self.rewritten(self._apply(bound, list(map(self._expr, inputs))))
        self._exprs[result.handle] = result
        return [result.handle]

    def seal(self, handle: Handle) -> None:
        """No pattern will look inside this tensor, as a gradient with respect to it will be asked for."""
        self._exprs.pop(handle, None)

    def forget(self) -> None:
        """Seals all tensors so far, for when a tape starts or stops recording."""
        self._exprs.clear()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """For a backward pass, whose rules are stable as they stand."""
        self._paused = True
        try:
            yield
        finally:
            self._paused = False

    def issue(self, name: str, operands: Sequence[Any], attrs: Mapping[str, Any] | None) -> Any:
        binding = bind(name, [x.handle.spec if isinstance(x, Expr) else x for x in operands], attrs)
        inputs = list(operands)
        for position, spec, array in binding.constants:
            inputs[position] = self._expr(Handle(spec, CONSTANT_KEY, array))
        for position, cast in binding.casts:
            inputs[position] = self._apply(cast, [inputs[position]])
        if binding.bound.op.multiple:  # no pattern looks inside these
            return tuple(map(self._expr, super().apply(binding.bound, [x.handle for x in inputs])))
        return self._apply(binding.bound, inputs)

    def rewritten(self, expr: Expr) -> Expr:
        for rewrite in REWRITES.get(expr.name, ()) if expr.handle.spec.is_float and expr.spelled is expr else ():
            if isinstance(found := rewrite(expr), Expr) and found.dtype == expr.dtype:
                if found.shape != expr.shape:
                    found = self.issue("BroadcastTo", [found], {"shape": expr.shape})
                if found.handle.spec is expr.handle.spec:
                    return self._alias(found, expr)
        return expr

    def _alias(self, expr: Expr, spelled: Expr | None) -> Expr:
        """The same expression as a tensor of its own, which a tape can tell from the other."""
        (handle,) = super().apply(bind_op("Identity", [expr.handle.spec]), [expr.handle])
        self._exprs[handle] = alias = expr.copy(handle)
        if spelled is not None:
            alias.spelled = spelled
        return alias

    def _apply(self, bound: BoundOp, inputs: Sequence[Expr]) -> Expr:
        name = bound.op.name
        if name == "Identity":
            return self._alias(inputs[0], None)
        is_complex = any(x.is_complex for x in bound.inputs + bound.outputs)
        (handle,) = super().apply(bound, [x.handle for x in (inputs if is_complex else guarded(name, inputs))])
        attrs = (bound.attrs["bound_ops"][0] if bound.op.mapped else bound).attrs
        numbers = [x.number for x in inputs]
        key = (name, repr(attrs), *(sorted(numbers) if name in ("AddV2", "Mul") else numbers))
        if is_complex and name != "ComplexAbs":  # the rewrites rest on identities of real numbers, so none may see it
            return Expr(self, handle, self._number(key))
        return Expr(self, handle, self._number(key), name, inputs, attrs)

    def _expr(self, handle: Handle) -> Expr:
        if handle not in self._exprs:
            if handle.key == CONSTANT_KEY and handle.spec.rank == 0:
                number = None if handle.spec.is_complex else float(handle.array)
                return Expr(self, handle, self._number((handle.spec, handle.array.tobytes())), value=number)
            outer = self._outer
            while outer is not None and handle not in outer._exprs:
                outer = outer._outer
            found = self._copied(outer._exprs[handle], _COPIED_DEPTH, {}) if outer else None
            self._exprs[handle] = found or Expr(self, handle, next(self._serial))
        return self._exprs[handle]

    def _copied(self, expr: Expr, depth: int, copies: dict[Expr, Expr]) -> Expr:
        """An outer expression as one of its own, so that whatever a rewrite issues from it stays in the body."""
        if expr not in copies:
            pause()
            if not depth or len(expr.inputs) > _COPIED_INPUTS:
                return Expr(self, expr.handle, expr.number, value=expr.value)
            inputs = [self._copied(x, depth - 1, copies) for x in expr.inputs]
            copies[expr] = Expr(self, expr.handle, expr.number, expr.name, inputs, expr.attrs, expr.value)
            if expr.spelled is not expr:
                copies[expr].spelled = self._copied(expr.spelled, depth - 1, copies)
        return copies[expr]

    def _number(self, key: Hashable) -> int:
        return self._numbers.setdefault(key, next(self._serial))


def _is_inlined(call: BoundOp) -> bool:
    graph = call.attrs["graph"]
    return call.attrs["custom"] is None and graph.size <= _MOST_OPS_INLINED and not graph.parallel
