"""Branches and loops, and the sequences and optional values that exporters pass through them.

A branch or a loop becomes one op where its shapes are the same whichever way it goes. Otherwise its condition is read
like any value that decides a shape, and what it then runs is written out. A sequence is a list of tensors, and exists
only while the model is traced.
"""

import contextlib
import itertools
from collections.abc import Sequence
from typing import Any

from tapewire.executor.ops.notation import op
from tapewire.executor.ops.spec import spec
from tapewire.frontends.onnx.operators.node import Node, Subgraph, number, numbers, one_each, specs_of
from tapewire.frontends.onnx.operators.registry import ElementType, Fixed, operator
from tapewire.frontends.onnx.operators.shapes import pieces
from tapewire.library.operands import axis_in, moved, positions
from tapewire.library.static import UnknownValueError
from tapewire.wire.dtypes import BOOL, INT64
from tapewire.wire.errors import InvalidArgumentError, ResourceExhaustedError, UnimplementedError
from tapewire.wire.limits import FIXED

_CONDITION, _COUNT = spec(BOOL, ()), spec(INT64, ())


def _truth(condition: Any) -> Any:
    if specs_of([condition])[0].dtype != BOOL:
        raise InvalidArgumentError(f"a condition must be bool, but it is {condition.dtype}.")
    return _shared(condition)


def _shared(scalar: Any) -> Any:
    if scalar._spec.shards:
        raise UnimplementedError("a condition or a count that differs between replicas is not supported.")
    return scalar.reshape(())


@operator("If")
def _if(condition: Fixed, *, node: Node, then_branch: Subgraph, else_branch: Subgraph) -> tuple[Any, ...]:
    why = "its branches differ in shape."
    if node.folded(condition) is None:
        try:
            then, otherwise = node.traced([], lambda: then_branch.run([])), node.traced([], lambda: else_branch.run([]))
            if specs_of(then.results) == specs_of(otherwise.results):
                return tuple(node.host.branch(_truth(condition), then, otherwise))
        except (InvalidArgumentError, UnimplementedError) as error:  # perhaps in the branch that is not taken
            why = error.detail
    try:
        is_true = number(condition, "the condition")
    except UnknownValueError as error:
        raise UnknownValueError(f"{why} So {error.detail}") from None
    return tuple((then_branch if is_true else else_branch).run([]))


class _Loop:
    """One Loop node, and three ways to issue it. Without a first condition, those of its body are ignored."""

    def __init__(self, node: Node, body: Subgraph, count: Any, condition: Any, carries: Sequence[Any]) -> None:
        if body.outputs <= len(carries) or (count is None and condition is None):
            raise InvalidArgumentError("it needs a count or a condition, and a body that gives one and each carry.")
        self._node, self._body, self._carries = node, body, carries
        self._count = None if count is None else _shared(count)
        self._condition = None if condition is None else _truth(condition)
        self._true = node.filled(() if condition is None else condition.shape, True, BOOL)
        self._stacks = body.outputs - 1 - len(carries)

    def issue(self) -> list[Any]:
        why = "its count is not known ahead, and it stacks values."
        # A While is the same plan for any count, so a Scan is for a constant one, or where the stacks need it.
        if self._count is not None and (self._stacks or self._node.folded(self._count) is not None):
            with contextlib.suppress(InvalidArgumentError):
                return self._as_scan()
        try:
            if not self._stacks:
                return self._as_while()
        except InvalidArgumentError as error:
            why = error.detail
        try:
            return self._unrolled()
        except UnknownValueError as error:
            raise UnknownValueError(f"{why} So {error.detail}") from None

    def _turn(self, index: Any, carries: Sequence[Any]) -> tuple[Any, list[Any]]:
        """Whether to go on; and the carries, then the values to stack."""
        condition, *results = self._body.run([index, self._true, *carries])
        return _truth(self._true if self._condition is None else condition), results

    def _steady_turn(self, index: Any, carries: Sequence[Any]) -> tuple[Any, list[Any]]:
        condition, results = self._turn(index, carries)
        if specs_of(results[: len(carries)]) != specs_of(carries):
            raise InvalidArgumentError("what it carries changes shape.")
        return condition, results

    def _as_scan(self) -> list[Any]:
        def turn(*arguments: Any) -> list[Any]:
            condition, results = self._steady_turn(arguments[-1], arguments[:-1])
            if not number(condition, "the body's condition"):
                raise InvalidArgumentError("it stops early.")
            return results

        body = self._node.traced([*specs_of(self._carries), _COUNT], turn)
        starts = self._condition is None or number(self._condition, "the condition")
        count = max(number(self._count, "the count"), 0) if starts else 0
        if count > FIXED.max_loop_turns:
            raise ResourceExhaustedError(f"its count is {count}, which is past {FIXED.named('max_loop_turns')}.")
        return self._node.host.scan(body, self._carries, [positions(self._true, count)])

    def _goes_on(self, condition: Any, index: Any) -> Any:
        return condition if self._count is None else condition & (index < self._count)

    def _as_while(self) -> list[Any]:
        def turn(_: Any, index: Any, *carries: Any) -> list[Any]:
            condition, results = self._steady_turn(index, carries)
            return [self._goes_on(condition, index + 1), index + 1, *results]

        body, zero = self._node.traced([_CONDITION, _COUNT, *specs_of(self._carries)], turn), self._index(0)
        return self._node.host.repeat(body, [self._goes_on(self._first(), zero), zero, *self._carries])[2:]

    def _first(self) -> Any:
        return self._true if self._condition is None else self._condition

    def _index(self, value: int) -> Any:
        return self._node.constant(value, INT64)

    def _unrolled(self) -> list[Any]:
        count, kept = None if self._count is None else number(self._count, "the count"), len(self._carries)
        condition, carries, rows = self._first(), list(self._carries), list[list[Any]]()
        while (count is None or len(rows) < count) and number(condition, "the condition"):
            if len(rows) == FIXED.max_onnx_unrolled_turns:
                raise ResourceExhaustedError(
                    f"its shapes depend on its turns, which are past {FIXED.named('max_onnx_unrolled_turns')}."
                )
            condition, results = self._turn(self._index(len(rows)), carries)
            carries = results[:kept]
            rows.append(results[kept:])
        if rows or not self._stacks:
            return [*carries, *(op("Pack", *column) for column in zip(*rows, strict=True))]
        unused = self._node.traced([], lambda: self._turn(self._index(0), carries)[1][kept:])
        return [*carries, *(self._node.filled([0, *x.shape], 0, x.dtype) for x in unused.results)]


@operator("Loop")
def _loop(count: Fixed = None, condition: Fixed = None, *carries: Any, node: Node, body: Subgraph) -> tuple[Any, ...]:
    return tuple(_Loop(node, body, count, condition, carries).issue())


def _turned(x: Any, is_reversed: int) -> Any:
    return x[::-1] if is_reversed else x


@operator("Scan", since=9)
def _scan(
    *inputs: Any,
    node: Node,
    body: Subgraph,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
) -> tuple[Any, ...]:
    kept = len(inputs) - num_scan_inputs
    if not 0 <= kept < len(inputs) or body.outputs < kept:
        raise InvalidArgumentError(f"num_scan_inputs is {num_scan_inputs}, of {len(inputs)} inputs.")

    def each(tensors: Sequence[Any], *lists: Sequence[int]) -> Any:
        given = (one_each(x or [0] * len(tensors), len(tensors), "a list of axes or directions") for x in lists)
        return zip(tensors, *given, strict=True)

    cut = each(inputs[kept:], scan_input_axes, scan_input_directions)
    carries, rows = inputs[:kept], [_turned(moved(x, axis_in(x.ndim, axis), 0), way) for x, axis, way in cut]
    if len(lengths := set(map(len, rows))) > 1:
        raise InvalidArgumentError(f"the inputs that it scans differ in length: {sorted(lengths)}.")
    turn = node.traced([*specs_of(carries), *(x.row() for x in specs_of(rows))], lambda *given: body.run(given))
    if specs_of(turn.results[:kept]) != specs_of(carries):
        raise InvalidArgumentError(
            f"it carries {specs_of(carries)}, but its body gives {specs_of(turn.results[:kept])}."
        )
    results = node.host.scan(turn, carries, rows)
    stacks = each(results[kept:], scan_output_axes, scan_output_directions)
    return *results[:kept], *(moved(_turned(x, way), 0, axis_in(x.ndim, axis)) for x, axis, way in stacks)


def _place(position: Any, length: int) -> int:
    """Counted from the front."""
    if not -length <= (found := number(position, "the position")) < length:
        raise InvalidArgumentError(f"the position {found} is out of range for a sequence of {length}.")
    return int(found % length)


@operator("SequenceEmpty")
def _sequence_empty(*, dtype: ElementType = 0) -> list[Any]:
    return []


@operator("SequenceConstruct")
def _sequence_construct(*inputs: Any) -> list[Any]:
    return list(inputs)


@operator("SequenceLength")
def _sequence_length(sequence: Fixed, *, node: Node) -> Any:
    return node.constant(len(sequence), INT64)


@operator("SequenceAt")
def _sequence_at(sequence: Any, position: Fixed) -> Any:
    return sequence[_place(position, len(sequence))]


@operator("SequenceInsert")
def _sequence_insert(sequence: Any, x: Any, position: Fixed = None) -> list[Any]:
    is_last = position is None or number(position, "the position") == len(sequence)
    at = len(sequence) if is_last else _place(position, len(sequence))
    return [*sequence[:at], x, *sequence[at:]]


@operator("SequenceErase")
def _sequence_erase(sequence: Any, position: Fixed = None) -> list[Any]:
    at = _place(-1 if position is None else position, len(sequence))
    return [*sequence[:at], *sequence[at + 1 :]]


@operator("SplitToSequence")
def _split_to_sequence(x: Any, split: Fixed = None, *, axis: int, keepdims: int) -> list[Any]:
    axis = axis_in(x.ndim, axis)
    if split is not None and split.ndim:
        return pieces(x, axis, numbers(split, "split"))
    if split is None and not keepdims:
        return list(op("Unpack", x, axis=axis))
    whole, rest = divmod(x.shape[axis], each := 1 if split is None else number(split, "split"))
    if whole > FIXED.max_op_outputs:
        raise ResourceExhaustedError(f"{whole} parts are past {FIXED.named('max_op_outputs')}.")
    return pieces(x, axis, [*itertools.repeat(each, whole), *[rest] * bool(rest)])


@operator("ConcatFromSequence")
def _concat_from_sequence(sequence: Any, *, axis: int, new_axis: int) -> Any:
    if not sequence:
        raise InvalidArgumentError("the sequence is empty.")
    return op("Pack" if new_axis else "ConcatV2", *sequence, axis=axis)


@operator("OptionalHasElement", since=18)
def _has_element(x: Fixed = None, *, node: Node) -> Any:
    return node.constant(x is not None)


@operator("OptionalGetElement", since=18)
def _get_element(x: Any) -> Any:
    return x
