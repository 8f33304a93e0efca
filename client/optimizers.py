"""Optimisers, on the fused update ops. Make one outside a traced function; step it anywhere."""

from collections.abc import Iterator
from typing import Any

from tapewire.client.tensor import Tensor, Variable
from tapewire.client.trees import leaves_of
from tapewire.client.values import as_array
from tapewire.executor.ops.notation import op
from tapewire.wire.errors import InvalidArgumentError


def _slot(like: Variable) -> Any:
    return like._session.variable_from(op("ZerosLike", like), None, trainable=False, mirrored=like.mirrored)


def _in_order(tree: Any) -> list[Any]:
    """Like `leaves_of`, but a None keeps its place."""
    if isinstance(tree, dict):
        tree = [tree[key] for key in sorted(tree, key=str)]
    return [leaf for item in tree for leaf in _in_order(item)] if isinstance(tree, list | tuple) else [tree]


class _Optimizer:
    """A float `learning_rate` is built into a traced step; to change it there, give a variable."""

    def __init__(self, variables: Any, learning_rate: float | Tensor) -> None:
        self.variables: list[Variable] = leaves_of(variables)[0]
        self.learning_rate = learning_rate
        if not self.variables or not all(isinstance(x, Variable) and x._spec.is_float for x in self.variables):
            raise InvalidArgumentError("an optimiser needs float variables, made with ctx.variable.")
        if self.variables[0]._session.tracing:
            raise InvalidArgumentError("an optimiser holds state, so make it before the traced function that uses it.")

    def _pairs(self, gradients: Any) -> Iterator[tuple[int, Variable, Any, Any]]:
        """Each variable that has a gradient: its position, itself, the learning rate in its dtype, the gradient."""
        given = _in_order(gradients)
        if len(given) != len(self.variables):
            raise InvalidArgumentError(f"{len(given)} gradients came for {len(self.variables)} variables.")
        for i, (variable, gradient) in enumerate(zip(self.variables, given, strict=True)):
            rate = self.learning_rate
            if isinstance(rate, Tensor):
                rate = rate if rate.dtype == variable.dtype else rate.astype(variable.dtype)
            if gradient is not None:
                yield i, variable, rate if isinstance(rate, Tensor) else float(rate), gradient


class SGD(_Optimizer):
    """Plain gradient descent."""

    def __init__(self, variables: Any, learning_rate: float | Tensor = 0.01) -> None:
        super().__init__(variables, learning_rate)

    def step(self, gradients: Any) -> None:
        """Takes a gradient for each variable, in the same order. None leaves a variable as it is."""
        for _, variable, rate, gradient in self._pairs(gradients):
            op("ApplyGradientDescent", variable, rate, gradient)


class Momentum(_Optimizer):
    """Gradient descent with momentum, or with Nesterov's."""

    def __init__(
        self, variables: Any, learning_rate: float | Tensor = 0.01, momentum: float = 0.9, nesterov: bool = False
    ) -> None:
        super().__init__(variables, learning_rate)
        self._momentum, self._nesterov = float(momentum), nesterov
        self._velocities = [_slot(variable) for variable in self.variables]

    def step(self, gradients: Any) -> None:
        """Takes a gradient for each variable, in the same order. None leaves a variable as it is."""
        for i, variable, rate, gradient in self._pairs(gradients):
            op(
                "ApplyMomentum",
                variable,
                self._velocities[i],
                rate,
                gradient,
                self._momentum,
                use_nesterov=self._nesterov,
            )


class Adam(_Optimizer):
    """Adam, with `epsilon` added before the bias correction, as TensorFlow has it."""

    def __init__(
        self,
        variables: Any,
        learning_rate: float | Tensor = 0.001,
        beta1: float = 0.9,
        beta2: float = 0.999,
        epsilon: float = 1e-7,
    ) -> None:
        super().__init__(variables, learning_rate)
        self._settings = (float(beta1), float(beta2), float(epsilon))
        self._moments = [(_slot(variable), _slot(variable)) for variable in self.variables]
        # Each variable counts its own steps, as a None gradient skips one.
        self._powers: list[Any] = [
            [x._session.upload(as_array(beta, x.dtype), None, False, bool(x._spec.shards)) for beta in (beta1, beta2)]
            for x in self.variables
        ]

    def step(self, gradients: Any) -> None:
        """Takes a gradient for each variable, in the same order. None leaves a variable as it is."""
        for i, variable, rate, gradient in self._pairs(gradients):
            op("ApplyAdam", variable, *self._moments[i], *self._powers[i], rate, *self._settings, gradient)
            for power, beta in zip(self._powers[i], self._settings, strict=False):
                power.assign(power * beta)
