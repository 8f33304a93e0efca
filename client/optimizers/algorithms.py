"""Optimisers, on the fused update ops. Make one outside a traced function; step it anywhere."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from tapewire.client.dispatch.current import session_of
from tapewire.client.optimizers.clipping import clip_by_global_norm
from tapewire.client.optimizers.hyperparameters import Hyperparameter, Settable
from tapewire.client.optimizers.schedules import Schedule
from tapewire.client.optimizers.state import InitialValue, OptimizerState
from tapewire.client.replicas import shards
from tapewire.client.tensor import Tensor
from tapewire.client.trees import leaves_of, paired
from tapewire.client.variable import Variable
from tapewire.executor.ops.binding import bind
from tapewire.executor.ops.notation import op
from tapewire.wire.dtypes import FLOAT64
from tapewire.wire.errors import InvalidArgumentError, TapewireError

Setting: TypeAlias = float | Tensor | Schedule
# In the order of the update ops' inputs.
_ADAM_SETTINGS = ("learning_rate", "beta1", "beta2", "epsilon", "weight_decay")


def _zeros(like: Variable) -> InitialValue:
    return InitialValue(op("ZerosLike", like), like.mirrored)


class _Optimizer:
    """What the optimisers share. It owns their settings and each variable's state, and checks the gradients."""

    learning_rate = Settable()
    clip_norm = Settable()
    # What its state is named after.
    _kind = "sgd"

    def __init__(
        self, variables: Any, learning_rate: Setting = 0.01, *, clip_norm: Setting | None = None, resume: bool = True
    ) -> None:
        leaves, self._structure = leaves_of(variables)
        self.variables: list[Variable] = leaves
        if not leaves or not all(isinstance(x, Variable) and x._spec.is_float for x in leaves):
            raise InvalidArgumentError("an optimiser needs float variables, made with ctx.variable.")
        if len({x.id for x in leaves}) < len(leaves):
            raise InvalidArgumentError("a variable is given twice, and so would take two steps for one; give it once.")
        self._session = session_of(leaves)
        if self._session.tracing:
            raise InvalidArgumentError("an optimiser holds state, so make it before the traced function that uses it.")
        self._settings: dict[str, Hyperparameter] = {}
        self._states: list[OptimizerState] = []
        self._resume = resume
        self._counter: OptimizerState | None = None
        self.learning_rate, self.clip_norm = learning_rate, clip_norm

    @property
    def steps(self) -> Variable | None:
        """The count that schedules are given: of the steps since it first had one. Until then it is None."""
        return None if self._counter is None else self._counter["steps"]

    def _count_steps(self) -> None:
        """The count is named after one of the variables, whatever their order, so that a checkpoint finds it."""
        if self._counter is None:
            first = min(self.variables, key=lambda x: (x._owned, x.id))
            with self._session.untraced():
                zero = InitialValue(self._session.upload(np.zeros(())), any(x._spec.shards for x in self.variables))
                self._counter = OptimizerState(first, f"{self._kind}_schedule", {"steps": zero}, self._resume)

    def step(self, gradients: Any) -> None:
        """Takes a gradient for each variable: under the same keys, or in the same order. None leaves one as it is."""
        given = paired(self._structure, gradients, "gradients")
        checked = [self._checked(i, gradient) for i, gradient in enumerate(given)]
        for state in filter(None, [*self._states, self._counter]):
            state.finalize_names()
        kinds = [(x.dtype, bool(x._spec.shards)) for x in self.variables]
        present = [i for i, gradient in enumerate(checked) if gradient is not None]
        others = {name: x for name, x in self._settings.items() if name != "clip_norm"}
        settings = {
            kind: {name: x.for_update(*kind, self.steps) for name, x in others.items()}
            for kind in dict.fromkeys(kinds[i] for i in present)
        }
        max_norm = self._settings["clip_norm"].for_update(FLOAT64, bool(self._session.replicas), self.steps)
        if max_norm is not None and present:
            checked = clip_by_global_norm(list(map(self._in_full, self.variables, checked)), max_norm)[0]
        for i in present:
            self._update(i, checked[i], **settings[kinds[i]])
        if (steps := self.steps) is not None:
            steps.assign(*self._unless_failed([steps + 1], checked))

    def _in_full(self, variable: Variable, gradient: Any) -> Any:
        """An update broadcasts its gradient, and so must the norm."""
        if gradient is None:
            return None
        gradient = self._session.as_tensor(gradient, variable.dtype)
        return gradient if gradient.shape == variable.shape else op("BroadcastTo", gradient, shape=variable.shape)

    def _unless_failed(self, values: Sequence[Tensor], others: Sequence[Any]) -> Sequence[Tensor]:
        """The same values, which fail if one of the others does."""
        if self._session.tracing:  # a traced call writes all its variables or none
            return values
        sizes = [op("Size", x) for x in others if isinstance(x, Tensor)]
        tokens = [shards(size)[0] if size._spec.shards else size for size in sizes]
        results: Sequence[Tensor] = op("IdentityN", *values, *tokens)
        return results[: len(values)]

    def _checked(self, i: int, gradient: Any) -> Any:
        """A wrong gradient is refused before any variable has moved."""
        if gradient is None:
            return None
        try:
            gradient = self._session.operand(gradient)
            if type(gradient) is Tensor and gradient._spec is not self.variables[i]._spec:
                bind("AssignSub", [self.variables[i]._spec, gradient._spec], None)
        except TapewireError as error:
            raise error.within(f"the gradient of variable {i}") from None
        return gradient

    def _update(self, i: int, gradient: Any, **settings: Any) -> None:
        raise NotImplementedError


class SGD(_Optimizer):
    """Plain gradient descent on `variables`, a tuple, list or dict of them.

    An optimiser's settings are attributes. They may be set at any time, also for a step that is already traced.
    Each number may be a schedule: a function of the count of steps so far. With `clip_norm`, the gradients are first
    scaled down to that global norm.
    """

    def _update(self, i: int, gradient: Any, **settings: Any) -> None:
        op("ApplyGradientDescent", self.variables[i], settings["learning_rate"], gradient)


class Momentum(_Optimizer):
    """Gradient descent with momentum, or with Nesterov's. Its settings are as for `SGD`, and `resume` as for `Adam`."""

    momentum = Settable()
    nesterov = Settable()
    _kind = "momentum"

    def __init__(
        self,
        variables: Any,
        learning_rate: Setting = 0.01,
        momentum: Setting = 0.9,
        nesterov: bool = False,
        *,
        clip_norm: Setting | None = None,
        resume: bool = True,
    ) -> None:
        super().__init__(variables, learning_rate, clip_norm=clip_norm, resume=resume)
        self.momentum, self.nesterov = momentum, bool(nesterov)
        self._states = [OptimizerState(x, self._kind, {"velocity": _zeros(x)}, resume) for x in self.variables]

    def _update(self, i: int, gradient: Any, **settings: Any) -> None:
        inputs = self._states[i]["velocity"], settings["learning_rate"], gradient, settings["momentum"]
        op("ApplyMomentum", self.variables[i], *inputs, use_nesterov=settings["nesterov"])


class Adam(_Optimizer):
    """Adam, with `epsilon` added before the bias correction, as TensorFlow has it. Its settings are as for `SGD`.

    For a named variable it goes on from the state that a checkpoint or an earlier connection left in the context,
    unless `resume` is false.
    """

    beta1 = Settable()
    beta2 = Settable()
    epsilon = Settable()
    _kind = "adam"

    def __init__(
        self,
        variables: Any,
        learning_rate: Setting = 0.001,
        beta1: Setting = 0.9,
        beta2: Setting = 0.999,
        epsilon: Setting = 1e-7,
        *,
        clip_norm: Setting | None = None,
        resume: bool = True,
    ) -> None:
        super().__init__(variables, learning_rate, clip_norm=clip_norm, resume=resume)
        self.beta1, self.beta2, self.epsilon = beta1, beta2, epsilon
        for x in self.variables:
            # The products of the betas so far. Each variable has its own, as a None gradient skips a step.
            one = InitialValue(self._session.upload(np.ones((), x.dtype)), bool(x._spec.shards))
            initial = {"m": _zeros(x), "v": _zeros(x), "beta1_power": one, "beta2_power": one}
            self._states.append(OptimizerState(x, self._kind, initial, resume))

    def _update(self, i: int, gradient: Any, **settings: Any) -> None:
        state = self._states[i]
        scalars = [settings[name] for name in _ADAM_SETTINGS if name in settings]
        powers = {f"{name}_power": state[f"{name}_power"] * settings[name] for name in ("beta1", "beta2")}
        name = "ApplyAdamW" if "weight_decay" in settings else "ApplyAdam"
        op(name, self.variables[i], state["m"], state["v"], *powers.values(), *scalars, gradient)
        for part, value in zip(powers, self._unless_failed(list(powers.values()), [gradient, *scalars]), strict=True):
            state[part].assign(value)


class AdamW(Adam):
    """`Adam`, where each step first shrinks a variable by `learning_rate * weight_decay` of itself.

    The variables in `no_decay`, often the biases and the norms' scales, are not shrunk.
    """

    weight_decay = Settable()
    _kind = "adamw"

    def __init__(
        self,
        variables: Any,
        learning_rate: Setting = 0.001,
        beta1: Setting = 0.9,
        beta2: Setting = 0.999,
        epsilon: Setting = 1e-7,
        weight_decay: Setting = 0.01,
        *,
        no_decay: Any = (),
        clip_norm: Setting | None = None,
        resume: bool = True,
    ) -> None:
        own, spared = (set(map(id, leaves_of(tree)[0])) for tree in (variables, no_decay))
        if not spared <= own:
            raise InvalidArgumentError("no_decay must hold only variables that this optimiser updates.")
        super().__init__(variables, learning_rate, beta1, beta2, epsilon, clip_norm=clip_norm, resume=resume)
        self.weight_decay = weight_decay
        self._decays = [id(x) not in spared for x in self.variables]

    def _update(self, i: int, gradient: Any, **settings: Any) -> None:
        if not self._decays[i]:
            del settings["weight_decay"]
        super()._update(i, gradient, **settings)
