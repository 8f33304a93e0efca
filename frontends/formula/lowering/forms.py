"""How values cross the edge of a branch or a loop, which takes and gives only tensors.

A value's *form* is its structure with specs in the place of its tensors. Two paths agree on a form that holds what
either gives. Each then hands over that form's tensors, from which the value is built again on the other side.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tapewire.executor.ops.notation import Operand, op
from tapewire.executor.ops.spec import Spec, spec
from tapewire.frontends.formula.lowering.state import State
from tapewire.frontends.formula.lowering.values import ABSENT, UNUSED, Lazy, Missing, Partial, describe, stacked_shape
from tapewire.wire.dtypes import BOOL, COMPLEX128, FLOAT64, complex_dtype
from tapewire.wire.pauses import pause


@dataclass(frozen=True)
class Slot:
    """A tensor. A weak one stands for plain numbers."""

    spec: Spec
    weak: bool = False


@dataclass(frozen=True, eq=False)
class Fixed:
    """What is the same on every path, and so need not be handed over: a number, a string, None or a function."""

    value: Any

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Fixed) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    @property
    def _key(self) -> object:
        """0.0, -0.0 and False are equal, but not the same."""
        return repr(self.value) if isinstance(self.value, int | float | complex | str) else id(self.value)


@dataclass(frozen=True)
class Group:
    """A tuple, or a list that is no tensor."""

    kind: type
    parts: tuple[Any, ...]


@dataclass(frozen=True)
class Perhaps:
    """Of a `Partial`."""

    form: Any


Form = Slot | Fixed | Group | Perhaps | Missing
_FLAG = Slot(spec(BOOL, ()))


class MismatchError(Exception):
    """Two forms have none in common. Its arguments describe them."""


def settled(state: State, value: Any) -> Any:
    """With each list that can be a tensor as that tensor."""
    pause()
    if isinstance(value, Lazy) or (isinstance(value, list) and stacked_shape(value) is not None):
        return state.arithmetic.untyped_tensor(value)
    return type(value)(settled(state, item) for item in value) if isinstance(value, list | tuple) else value


def form_of(state: State, value: Any, loose: bool = False) -> Form:
    """Of a settled value. If `loose`, even its plain numbers may change."""
    state.step()
    if isinstance(value, Missing):
        return value
    if isinstance(value, Partial):
        return Perhaps(form_of(state, value.value, loose))
    if isinstance(value, Operand):
        return Slot(value._spec, state.arithmetic.is_weak(value))
    if isinstance(value, list | tuple):
        return Group(type(value), tuple(form_of(state, item, loose) for item in value))
    return _loosened(state, Fixed(value)) if loose else Fixed(value)


def _loosened(state: State, form: Form) -> Form:
    if not isinstance(form, Fixed) or not isinstance(form.value, int | float | complex):
        return form
    dtype = COMPLEX128 if isinstance(form.value, complex) else FLOAT64
    return _FLAG if isinstance(form.value, bool) else Slot(spec(dtype, ()), state.arithmetic.is_weak(form.value))


def joined(state: State, a: Form, b: Form) -> Form:
    """A form that holds either. A scalar may stand beside any shape: see `has_grown`."""
    if a == b or b is UNUSED:
        return a
    if a is UNUSED:
        return b
    if a is ABSENT or b is ABSENT or isinstance(a, Perhaps) or isinstance(b, Perhaps):
        inner = [x.form if isinstance(x, Perhaps) else UNUSED if x is ABSENT else x for x in (a, b)]
        return Perhaps(joined(state, *inner))
    if isinstance(a, Group) and isinstance(b, Group) and len(a.parts) == len(b.parts):
        return Group(a.kind, tuple(joined(state, *pair) for pair in zip(a.parts, b.parts, strict=True)))
    a, b = _loosened(state, a), _loosened(state, b)
    if isinstance(a, Slot) and isinstance(b, Slot):
        small, large = sorted((a.spec, b.spec), key=lambda x: (x.rank, len(x.shards)))
        if small.with_dtype(large.dtype) is large or not (small.rank or small.shards):
            typed = [x.spec.dtype for x in (a, b) if not x.weak]
            weak = len(typed) < 2 and not any(dtype.kind in "fc" for dtype in typed)
            dtype = FLOAT64 if weak else np.result_type(*typed)
            return Slot(
                large.with_dtype(complex_dtype(dtype) if a.spec.is_complex or b.spec.is_complex else dtype), weak
            )
    raise MismatchError(describe_form(a), describe_form(b))


def has_grown(before: Form, after: Form) -> bool:
    """Whether a scalar has taken a larger shape on the way to a joined form."""
    before, after = (x.form if isinstance(x, Perhaps) else x for x in (before, after))
    if isinstance(before, Group) and isinstance(after, Group):
        return any(map(has_grown, before.parts, after.parts))
    if isinstance(before, Missing) or not isinstance(after, Slot):
        return False
    scalar = before.spec if isinstance(before, Slot) else _FLAG.spec
    return scalar.with_dtype(BOOL) is not after.spec.with_dtype(BOOL)


def describe_form(form: Form) -> str:
    match form:
        case Slot():
            return f"of shape {list(form.spec.shape)}" if form.spec.rank else "a scalar"
        case Group():
            return f"a {'list' if form.kind is list else 'tuple'} of {len(form.parts)}"
        case Perhaps():
            return describe_form(form.form)
        case Fixed() if not isinstance(form.value, int | float | complex):
            return describe(form.value)
    return "a scalar"


def slots_of(forms: Sequence[Form]) -> Iterator[Slot]:
    for form in forms:
        if isinstance(form, Slot):
            yield form
        elif isinstance(form, Group):
            yield from slots_of(form.parts)
        elif isinstance(form, Perhaps):
            yield from slots_of([form.form, _FLAG])


def tensors_of(state: State, forms: Sequence[Form], values: Sequence[Any]) -> Iterator[Any]:
    """What settled values hand over in these forms. A missing value hands over zeros."""
    for form, value in zip(forms, values, strict=True):
        if isinstance(form, Slot):
            yield _conformed(state, 0 if isinstance(value, Missing) else value, form.spec)
        elif isinstance(form, Group):
            yield from tensors_of(state, form.parts, [value] * len(form.parts) if isinstance(value, Missing) else value)
        elif isinstance(form, Perhaps):
            parts = [value.value, value.is_set] if isinstance(value, Partial) else [value, value is not ABSENT]
            yield from tensors_of(state, [form.form, _FLAG], parts)


def _conformed(state: State, value: Any, wanted: Spec) -> Any:
    x = value if isinstance(value, Operand) else state.host.tensor(value)
    x = x if x.dtype == wanted.dtype else x.astype(wanted.dtype)
    x = x if x._spec.shape == wanted.shape else op("BroadcastTo", x, shape=wanted.shape)
    return op("Replicate", x, replicas=len(wanted.shards)) if wanted.shards and not x._spec.shards else x


def rebuilt(state: State, form: Form, tensors: Iterator[Any]) -> Any:
    match form:
        case Slot():
            return state.arithmetic.weak(next(tensors)) if form.weak else next(tensors)
        case Group():
            return state.arithmetic.measured(form.kind(rebuilt(state, part, tensors) for part in form.parts))
        case Perhaps():
            return Partial(rebuilt(state, form.form, tensors), next(tensors))
        case Fixed():
            return form.value
    return form
