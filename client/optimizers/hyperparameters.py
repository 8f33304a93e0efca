"""An optimiser's settings, which reach a step even after it has been traced."""

from copy import deepcopy
from typing import Any

from tapewire.client.dispatch.builder import CommandBuilder
from tapewire.client.dispatch.session import Session
from tapewire.client.optimizers.clipping import require_max_norm
from tapewire.client.tensor import Tensor
from tapewire.client.tracing.builder import FunctionBuilder
from tapewire.client.variable import Variable
from tapewire.wire.dtypes import DType
from tapewire.wire.errors import InvalidArgumentError


class Hyperparameter:
    """A number that the caller may set at any time. An optimiser owns one for each of its settings.

    An eager step uses the value as it is. A traced step reads a copy that is kept in a variable, so a new number
    costs no new trace. A flag, None, a schedule, the caller's own variable, and a value set during a trace are built
    into the step.
    """

    def __init__(self, session: Session, name: str, value: Any) -> None:
        self.value: Any = None
        # What a trace depends on: the value itself, or else the copies. One that saw another is made again.
        self.source: object = None
        # The trace that set the value, if one did. That sets it again at each call, in effect.
        self.origin: CommandBuilder | None = None
        self._session = session
        self._name = name
        # By dtype, and by whether it is mirrored.
        self._copies: dict[tuple[DType, bool], Variable] = {}
        self.set(value)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Hyperparameter":
        return Hyperparameter(self._session, self._name, deepcopy(self.value, memo))

    def set(self, value: Any) -> None:
        session = self._session
        if isinstance(value, Tensor) and value.shape:
            raise InvalidArgumentError(f"{self._name} must be a scalar, but its shape is {value.shape}.")
        if isinstance(self.value, bool):
            value = bool(value)
        elif not (isinstance(value, Tensor | bool) or callable(value) or (value is None and self._name == "clip_norm")):
            value = float(value)
        if self._name == "clip_norm" and isinstance(value, bool | float):
            require_max_norm(value)
        is_parallel = isinstance(value, Tensor) and bool(value._spec.shards)
        is_copied = isinstance(value, Tensor | float) and not (
            session.tracing or is_parallel or isinstance(value, Variable)
        )
        source = self._copies if is_copied else value
        for copy in self._copies.values() if source is self._copies else ():
            copy.assign(_as(value, copy.dtype))
        self.value, self.origin = value, session.state.get().builder if session.tracing else None
        if source is not self.source:
            self.source = source
            session.revision += 1

    def for_update(self, dtype: DType, is_parallel: bool, steps: Variable | None) -> Any:
        """The value after so many steps, as an input or attribute of an op that updates a variable of this kind."""
        builder = self._session.state.get().builder
        if isinstance(builder, FunctionBuilder):
            builder.guard({self: self.source})
            if self.source is self._copies:
                return self._copy(dtype, is_parallel)
        if not callable(self.value):
            return _as(self.value, dtype)
        assert steps is not None
        if isinstance(value := self.value(+steps), Tensor) and value.shape:
            raise InvalidArgumentError(
                f"the schedule of {self._name} must give a scalar, but its shape is {value.shape}."
            )
        return _as(value, dtype) if isinstance(value, Tensor) else float(value)

    def _copy(self, dtype: DType, mirrored: bool) -> Variable:
        if (dtype, mirrored) not in self._copies:
            with self._session.untraced():
                first = self._session.as_tensor(_as(self.value, dtype), dtype)
                self._copies[dtype, mirrored] = self._session.scratch_variable(first, mirrored)
        return self._copies[dtype, mirrored]


def _as(value: Any, dtype: DType) -> Any:
    return value.astype(dtype) if isinstance(value, Tensor) and value.dtype != dtype else value


class Settable:
    """An optimiser's attribute that reads and sets the hyperparameter of its name."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, optimizer: Any, owner: type | None = None) -> Any:
        return self if optimizer is None else optimizer._settings[self._name].value

    def __set__(self, optimizer: Any, value: Any) -> None:
        if callable(value):
            optimizer._count_steps()
        if self._name in optimizer._settings:
            optimizer._settings[self._name].set(value)
        else:
            optimizer._settings[self._name] = Hyperparameter(optimizer._session, self._name, value)
