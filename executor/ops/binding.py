"""Checks a call of an op and decides its dtypes. The client and the service share this, and its caches."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
import numpy as np

from tapewire.executor.ops.attrs import REQUIRED
from tapewire.executor.ops.complex_operands import complex_form
from tapewire.executor.ops.parallel import UNMAPPED, bind_mapped
from tapewire.executor.ops.record import OPS, BoundOp, OpDef, Role
from tapewire.executor.ops.spec import Spec, parallel, spec_of
from tapewire.wire.commands import Literal
from tapewire.wire.dtypes import BOOL, INT64, Array, DType, complex_dtype
from tapewire.wire.errors import InvalidArgumentError, NotFoundError, TapewireError, located, shown, suggestion
from tapewire.wire.json.literals import is_complex, read_literal
from tapewire.wire.json.parsing import as_literal

_CACHE_ENTRIES = 12_288
_CACHED_KEY_SIZE = 512


class Binding(msgspec.Struct):
    """A bound op, and what must happen to a call's inputs before they suit it."""

    bound: BoundOp
    # (position, spec, value) of each literal, already in the bound op's dtype.
    constants: tuple[tuple[int, Spec, Array], ...]
    # (position, bound op) of each tensor that promotes, or on which the replicas must agree.
    casts: tuple[tuple[int, BoundOp], ...]
    # A public op of one small output, with no cast, variable, random key, or literal made an integer.
    plain: bool


@functools.lru_cache(_CACHE_ENTRIES)
def _cell(*key: Any) -> list[Any]:
    """Holds what was worked out for the key, or nothing yet. The key alone would not do to work it out from."""
    return []


def public_op(name: str) -> OpDef:
    if name not in OPS or name.startswith("_"):
        known = (key for key in OPS if not key.startswith("_"))
        raise NotFoundError(f"there is no op {shown(name)}{suggestion(name, known)}")
    return OPS[name]


def bind(name: str, operands: Sequence[Any], attrs: Mapping[str, Any] | None) -> Binding:
    """Each operand is the Spec of a tensor, or a literal."""
    cell = cached_binding(name, operands, attrs)
    if not cell:
        op = OPS[name]
        with located(op.name.lstrip("_")):
            cell.append(_bind(op, operands, attrs or {}))
    return cell[0]


def cached_binding(name: str, operands: Sequence[Any], attrs: Mapping[str, Any] | None) -> list[Binding]:
    """The binding of a call that has been seen before, in a list that is empty for any other."""
    text, is_ambiguous = repr(attrs) if attrs else "", False
    for operand in operands:
        kind = type(operand)
        if kind is Spec or ((kind is float or kind is int) and operand and operand == operand):
            continue
        if kind not in (float, int, bool, complex):
            return []
        is_ambiguous = True  # 0.0 == -0.0 and 1 == True, and a NaN equals nothing
    if is_ambiguous:
        operands = [x if type(x) is Spec else repr(x) for x in operands]
    return _cell(name, text, *operands) if len(operands) + len(text) <= _CACHED_KEY_SIZE else []


def bind_op(name: str, inputs: Sequence[Spec], **attrs: Any) -> BoundOp:
    """For inputs whose dtypes already suit the op."""
    return bind(name, inputs, attrs).bound


def check_call(op: OpDef, count: int, attrs: Mapping[str, Any]) -> dict[str, Any]:
    """Checks what needs no shapes, and returns the canonical attributes."""
    names = list(op.inputs)[op.draws :]
    if count != len(names) and not (op.variadic and count > len(names)):
        wanted = f"{'at least ' * op.variadic}{len(names)} input{'s' * (len(names) != 1)}"
        raise InvalidArgumentError(f"takes {wanted} ({', '.join(names) or 'none'}), but {count} came.")
    return check_attrs(op, attrs)


def check_attrs(op: OpDef, attrs: Mapping[str, Any], rank: int | None = None) -> dict[str, Any]:
    for name in attrs:
        if name not in op.attrs:
            hint = suggestion(name, op.attrs) if op.attrs else "; it takes none."
            raise InvalidArgumentError(f"there is no attribute {shown(name)}{hint}")
    parsed = {}
    for name, attr in op.attrs.items():
        value = attrs.get(name)
        if value is None or (type(value) is dict and not value):  # R writes NULL as {}
            value = attr.default
        if value is REQUIRED:
            raise InvalidArgumentError(f"the attribute '{name}' ({attr.type}) is required.")
        try:
            parsed[name] = None if value is None else attr.parse(value, rank)
        except TapewireError as error:
            raise InvalidArgumentError(f"the attribute '{name}' {error.detail}") from None
    return parsed


def _bind(op: OpDef, operands: Sequence[Any], raw_attrs: Mapping[str, Any]) -> Binding:
    check_call(op, len(operands) - op.draws, raw_attrs)
    replicas = max((len(x.shards) for x in operands if isinstance(x, Spec)), default=0)
    if replicas and not op.runs_graphs and op.name not in UNMAPPED:
        return _bind_parallel(op, operands, raw_attrs, replicas)
    roles = op.roles(len(operands))
    values = _read_literals(roles, operands)
    given = [x if isinstance(x, Spec) else spec_of(x) for x in values]
    if any(x.is_complex for x in given):
        op = complex_form(op, given)
    inputs = _promote(op, roles, given)
    attrs = check_attrs(op, raw_attrs, inputs[0].rank if inputs else 0)
    # Calls that differ only in their literals share one bound op, and so its kernel and its rules.
    cell = _cell(op, text, *inputs) if len(inputs) + len(text := repr(attrs)) <= _CACHED_KEY_SIZE else []
    if not cell:
        cell.append(BoundOp(op, attrs, inputs))
    bound: BoundOp = cell[0]
    constants, casts = [], []
    for i, (value, wanted) in enumerate(zip(values, inputs, strict=True)):
        if not isinstance(value, Spec):
            constants.append((i, wanted, value.astype(wanted.dtype, copy=False)))
        elif value is not wanted:
            casts.append((i, bind_op("Cast", [value], dtype=wanted.dtype_name)))
    special = casts or op.multiple or op.updates or op.draws or op.name.startswith("_")
    special = special or not all(spec.is_float for _, spec, _ in constants)
    return Binding(bound, tuple(constants), tuple(casts), bound.quick and not special)


def _bind_parallel(op: OpDef, operands: Sequence[Any], attrs: Mapping[str, Any], replicas: int) -> Binding:
    """Ordinary tensors among the operands go to every replica. Whether a caller may do that is decided elsewhere."""
    tensors = {i: x for i, x in enumerate(operands) if isinstance(x, Spec)}
    uneven = any(x.uneven for x in tensors.values())
    each = []
    for k in range(replicas if uneven else 1):
        try:
            each.append(_bind(op, [x.on(k) if isinstance(x, Spec) else x for x in operands], attrs))
        except TapewireError as error:
            raise (error.within(f"replica {k}") if uneven else error) from None
    first, variables = each[0], [bool(x.shards) for i, x in tensors.items() if i < op.updates]
    if not all(variables):
        if any(variables):
            raise InvalidArgumentError("its variables must be all parallel, or none.")
        what = "the update of a mirrored variable"
        agreed = tuple((i, bind_op("_Agreed", [x], what=what)) for i, x in tensors.items() if x.shards)
        return Binding(first.bound, first.constants, agreed, False)
    bound_ops = [each[k % len(each)].bound for k in range(replicas)]
    implicit = [i for i, x in tensors.items() if not x.shards]
    inputs = [
        parallel([bound.inputs[i] for bound in bound_ops]) if i in tensors and tensors[i].shards else x
        for i, x in enumerate(first.bound.inputs)
    ]
    casts = tuple((i, bind_op("Cast", [tensors[i]], dtype=inputs[i].dtype_name)) for i, _ in first.casts)
    return Binding(bind_mapped(bound_ops, inputs, implicit), first.constants, casts, False)


def _read_literals(roles: list[tuple[str, Role]], operands: Sequence[Any]) -> list[Spec | Array]:
    values = [x if isinstance(x, Spec) else as_literal(x) for x in operands]
    typed = [
        np.dtype(x.dtype)
        for x, (_, role) in zip(values, roles, strict=True)
        if role in (Role.OPERAND, Role.ALIKE, Role.VARIABLE) and x.dtype is not None
    ]
    neighbour = functools.reduce(np.promote_types, typed) if typed else None
    result: list[Spec | Array] = []
    for value, (name, role) in zip(values, roles, strict=True):
        try:
            if isinstance(value, Spec):
                result.append(value)
            elif role is Role.INDEX:
                result.append(read_literal(value, INT64))
            else:
                result.append(read_near(value, neighbour if role in (Role.OPERAND, Role.ALIKE) else None))
        except TapewireError as error:
            raise error.within(f"input '{name}'") from None
    return result


def read_near(literal: Literal, neighbour: DType | None) -> Array:
    """An untyped literal takes its neighbour's dtype where its values fit. A complex one takes its precision."""
    if neighbour is not None and neighbour != BOOL:
        try:
            return read_literal(literal, complex_dtype(neighbour) if is_complex(literal) else neighbour)
        except InvalidArgumentError:
            pass
    return read_literal(literal)


def _promote(op: OpDef, roles: list[tuple[str, Role]], given: list[Spec]) -> list[Spec]:
    dtypes = []
    for spec, (name, role) in zip(given, roles, strict=True):
        if role is Role.CONDITION and spec.dtype != BOOL:
            raise InvalidArgumentError(f"input '{name}' must be bool, but it is {spec.dtype}.")
        if role is Role.INDEX and spec.dtype == BOOL:
            raise InvalidArgumentError(f"input '{name}' must hold whole numbers, but it is bool.")
        if role in (Role.OPERAND, Role.VARIABLE):
            if op.updates and spec.dtype != given[0].dtype:
                raise InvalidArgumentError(
                    f"input '{name}' is {spec.dtype}, but the variable is {given[0].dtype}; Cast it first."
                )
            dtypes.append(spec.dtype)
    if not dtypes:
        return given
    common = op.dtypes(functools.reduce(np.promote_types, dtypes))
    if op.updates and common != given[0].dtype:
        raise InvalidArgumentError(f"needs a float variable, but this one is {given[0].dtype}.")
    return [
        spec.with_dtype(common) if role is Role.OPERAND else spec for spec, (_, role) in zip(given, roles, strict=True)
    ]
