"""RNN, GRU and LSTM, each a Scan. The inputs of all the steps meet their weights in one product before it."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

from tapewire.executor.ops.notation import op
from tapewire.frontends.onnx.operators import elementwise
from tapewire.frontends.onnx.operators.node import Node, specs_of
from tapewire.frontends.onnx.operators.registry import Fixed, operator
from tapewire.library.operands import moved, positions, require_rank, select
from tapewire.wire.errors import InvalidArgumentError

_Activation: TypeAlias = Callable[[Any], Any]
_Direction: TypeAlias = Literal["forward", "reverse", "bidirectional"]
_Names: TypeAlias = Sequence[
    Literal[
        "Relu",
        "Tanh",
        "Sigmoid",
        "Softsign",
        "Softplus",
        "LeakyRelu",
        "ThresholdedRelu",
        "Elu",
        "HardSigmoid",
        "Affine",
    ]
]
# From a step's inputs, already multiplied by their weights, and its states, to the next states.
_Cell: TypeAlias = Callable[..., Sequence[Any]]

# Each function, and the parameters that it takes from `activation_alpha` and `activation_beta`.
_ACTIVATIONS: dict[str, tuple[Callable[..., Any], Sequence[str]]] = {
    **{name: (functools.partial(op, name), ()) for name in ("Relu", "Tanh", "Sigmoid", "Softplus")},
    "Softsign": (elementwise.softsign, ()),
    "LeakyRelu": (elementwise.leaky_relu, ["alpha"]),
    "ThresholdedRelu": (elementwise.thresholded_relu, ["alpha"]),
    "Elu": (elementwise.elu, ["alpha"]),
    "HardSigmoid": (elementwise.hard_sigmoid, ["alpha", "beta"]),
    "Affine": (lambda x, alpha=1, beta=0: x * alpha + beta, ["alpha", "beta"]),
}


def _activations(
    names: Sequence[str], usual: Sequence[str], direction: str, alphas: Sequence[float], betas: Sequence[float]
) -> list[list[_Activation]]:
    """Those of each direction."""
    count = len(usual) * (1 + (direction == "bidirectional"))
    if names and len(names) < count:
        raise InvalidArgumentError(f"it needs {count} activations, but has {len(names)}.")
    parameters, found = {"alpha": list(alphas[:count]), "beta": list(betas[:count])}, list[_Activation]()
    for name in (names or [*usual, *usual])[:count]:
        function, takes = _ACTIVATIONS[name]
        found.append(functools.partial(function, **{key: parameters[key].pop(0) for key in takes if parameters[key]}))
    return [found[at : at + len(usual)] for at in range(0, count, len(usual))]


def _clipped(x: Any, clip: float | None) -> Any:
    return x if clip is None else op("ClipByValue", x, -clip, clip)


def _gates(x: Any, count: int) -> Any:
    return op("Split", x, axis=x.ndim - 1, num_split=count)


class _Layer(NamedTuple):
    """What the three operators have in common."""

    node: Node
    x: Any
    w: Any
    r: Any
    lengths: Any
    initial: Sequence[Any]
    direction: str
    layout: int

    def run(self, gates: int, cell_of: Callable[[int], tuple[Any, _Cell]]) -> tuple[Any, ...]:
        """`cell_of` gives a direction's bias for its inputs, or None, and its cell."""
        backwards = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}[self.direction]
        for tensor, what in (self.x, "X"), (self.w, "W"), (self.r, "R"):
            require_rank(tensor, what, 3, 3)
        if not self.w.shape[:2] == self.r.shape[:2] == (len(backwards), gates * self.r.shape[2]):
            raise InvalidArgumentError(
                f"W is {list(self.w.shape)} and R is {list(self.r.shape)}, but it has {len(backwards)} direction(s), "
                f"each of {gates} gate(s)."
            )
        runs = [self._one_way(k, is_reversed, *cell_of(k)) for k, is_reversed in enumerate(backwards)]
        *finals, outputs = zip(*runs, strict=True)
        y = op("Pack", *outputs, axis=1)
        return moved(y, 2, 0) if self.layout else y, *(op("Pack", *states, axis=self.layout) for states in finals)

    def _one_way(self, k: int, is_reversed: bool, bias: Any, cell: _Cell) -> list[Any]:
        """The last states, then the first of them at every step."""
        node, x, order = self.node, moved(self.x, self.layout, 0), -1 if is_reversed else 1
        steps, batch, features = x.shape
        inputs = op("MatMul", x.reshape(steps * batch, features), self.w[k], transpose_b=True)
        rows = [(inputs if bias is None else inputs + bias).reshape(steps, batch, self.w.shape[1])]
        if self.lengths is not None:
            rows.append((positions(x, steps)[:, None] < self.lengths)[..., None])
        zeros = node.filled([batch, self.r.shape[2]], 0, x.dtype)
        states = [zeros if given is None else moved(given, self.layout, 0)[k] for given in self.initial]
        if x._spec.shards:  # a step's states will be parallel
            states = [
                state if state._spec.shards else op("Replicate", state, replicas=len(x._spec.shards))
                for state in states
            ]

        def step(*arguments: Any) -> list[Any]:
            old, (row, *is_live) = arguments[: len(states)], arguments[len(states) :]
            new = cell(row, *old)
            if not is_live:
                return [*new, new[0]]
            return [*(select(is_live[0], *pair) for pair in zip(new, old, strict=True)), select(is_live[0], new[0], 0)]

        body = node.traced([*specs_of(states), *(spec.row() for spec in specs_of(rows))], step)
        if specs_of(body.results[:-1]) != specs_of(states):
            raise InvalidArgumentError(f"its first states are {specs_of(states)}, and its steps give other shapes.")
        *finals, outputs = node.host.scan(body, states, [row[::order] if is_reversed else row for row in rows])
        return [*finals, outputs[::order] if is_reversed else outputs]


def _both_biases(b: Any, k: int) -> Any:
    return None if b is None else op("AddV2", *_gates(b[k], 2))


@operator("RNN", since=7)
def _rnn(
    x: Any,
    w: Any,
    r: Any,
    b: Any = None,
    lengths: Fixed = None,
    initial_h: Any = None,
    *,
    node: Node,
    direction: _Direction,
    activations: _Names = (),
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    clip: float | None = None,
    hidden_size: int = 0,
    layout: Literal[0, 1] = 0,
) -> tuple[Any, ...]:
    functions = _activations(activations, ["Tanh"], direction, activation_alpha, activation_beta)

    def cell_of(k: int) -> tuple[Any, _Cell]:
        (f,), weights = functions[k], r[k].T
        return _both_biases(b, k), lambda row, h: [f(_clipped(row + h @ weights, clip))]

    return _Layer(node, x, w, r, lengths, [initial_h], direction, layout).run(1, cell_of)


@operator("GRU", since=7)
def _gru(
    x: Any,
    w: Any,
    r: Any,
    b: Any = None,
    lengths: Fixed = None,
    initial_h: Any = None,
    *,
    node: Node,
    direction: _Direction,
    linear_before_reset: int,
    activations: _Names = (),
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    clip: float | None = None,
    hidden_size: int = 0,
    layout: Literal[0, 1] = 0,
) -> tuple[Any, ...]:
    functions = _activations(activations, ["Sigmoid", "Tanh"], direction, activation_alpha, activation_beta)

    def cell_of(k: int) -> tuple[Any, _Cell]:
        (f, g), weights, cut = functions[k], r[k].T, 2 * r.shape[2]
        gate_weights, new_weights = weights[:, :cut], weights[:, cut:]
        input_bias, state_bias = (None, None) if b is None else _gates(b[k], 2)

        def cell(row: Any, h: Any) -> list[Any]:
            row_update, row_reset, row_new = _gates(row, 3)
            if linear_before_reset:
                own_update, own_reset, own_new = _gates(h @ weights if b is None else h @ weights + state_bias, 3)
            else:
                own_update, own_reset = _gates(h @ gate_weights, 2)
            update, reset = f(_clipped(row_update + own_update, clip)), f(_clipped(row_reset + own_reset, clip))
            new = g(_clipped(row_new + (reset * own_new if linear_before_reset else (reset * h) @ new_weights), clip))
            return [(1 - update) * new + update * h]

        return input_bias if linear_before_reset else _both_biases(b, k), cell

    return _Layer(node, x, w, r, lengths, [initial_h], direction, layout).run(3, cell_of)


@operator("LSTM", since=7)
def _lstm(
    x: Any,
    w: Any,
    r: Any,
    b: Any = None,
    lengths: Fixed = None,
    initial_h: Any = None,
    initial_c: Any = None,
    peepholes: Any = None,
    *,
    node: Node,
    direction: _Direction,
    input_forget: Literal[0],
    activations: _Names = (),
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    clip: float | None = None,
    hidden_size: int = 0,
    layout: Literal[0, 1] = 0,
) -> tuple[Any, ...]:
    functions = _activations(activations, ["Sigmoid", "Tanh", "Tanh"], direction, activation_alpha, activation_beta)

    def cell_of(k: int) -> tuple[Any, _Cell]:
        (f, g, squash), weights = functions[k], r[k].T
        peep_in, peep_out, peep_forget = [None] * 3 if peepholes is None else _gates(peepholes[k], 3)

        def gate(total: Any, peephole: Any, c: Any) -> Any:
            return f(_clipped(total if peephole is None else total + peephole * c, clip))

        def cell(row: Any, h: Any, c: Any) -> list[Any]:
            into, out, forget, new = _gates(row + h @ weights, 4)
            c = gate(forget, peep_forget, c) * c + gate(into, peep_in, c) * g(_clipped(new, clip))
            return [gate(out, peep_out, c) * squash(c), c]

        return _both_biases(b, k), cell

    return _Layer(node, x, w, r, lengths, [initial_h, initial_c], direction, layout).run(4, cell_of)
