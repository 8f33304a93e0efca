"""The object that `connect` gives."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Unpack, cast

import httpx
import msgspec
import numpy as np

from tapewire.client.array_api.namespace import namespaces_of
from tapewire.client.dispatch.session import Session
from tapewire.client.estimation.requests import Model, Options, estimate
from tapewire.client.replicas import shard
from tapewire.client.tape import Tape
from tapewire.client.tensor import Tensor
from tapewire.client.tracing.builder import RemoteFunction
from tapewire.client.tracing.formulas import FormulaFunction
from tapewire.client.tracing.function import CallArguments, Function
from tapewire.client.tracing.onnx import load_onnx
from tapewire.client.tracing.publishing import publish
from tapewire.client.tracing.value_and_grad import value_and_grad
from tapewire.client.trees import leaves_of, map_leaves, rebuild
from tapewire.client.values import as_array
from tapewire.client.variable import Variable
from tapewire.client.warning import warn
from tapewire.executor.ops.notation import packed
from tapewire.executor.ops.parallel import require_replicas
from tapewire.executor.ops.record import double
from tapewire.wire import commands
from tapewire.wire.errors import InvalidArgumentError, NotFoundError
from tapewire.wire.replies import Checked, Loaded, TensorList

_LISTED = 10


class Context:
    """A context on a service, which holds tensors and functions under the name `id`. `connect` gives one.

    Nothing waits until a value is needed. The methods that do wait return an awaitable after `connect`, and
    the result itself after `connect_blocking`.
    """

    def __init__(self, session: Session, name: str) -> None:
        self.id = name
        self._session = session
        session.namespace = namespaces_of(session)

    def __repr__(self) -> str:
        return f"Context(id={self.id!r})"

    @property
    def transport(self) -> str:
        """How commands travel just now: "websocket", "http" or "embedded"."""
        socket = self._session.channel.socket
        return "http" if socket is None else socket.kind

    @property
    def replicas(self) -> int | None:
        """How many parts each parallel tensor has; None for a context without replicas."""
        return self._session.replicas or None

    def shard(self, value: Any, dtype: Any = None) -> Tensor:
        """A parallel tensor, from an array or a tensor cut along axis 0 as evenly as it goes."""
        return shard(self._session, value, dtype)

    def tensor(self, value: Any, dtype: Any = None, *, name: str | None = None, copy: bool = True) -> Tensor:
        """A tensor from an array, a number or nested lists. One with a `name` outlives its Python object.

        With `copy=False` the array is sent from where it is, and must not change before the next read or sync.
        """
        if isinstance(value := packed(value), Tensor):
            result = value.astype(value.dtype if dtype is None else dtype)
            return result if name is None else self._session.copy_named(result, name)
        return self._session.upload(as_array(value, dtype, copy), name)

    def variable(
        self, value: Any, dtype: Any = None, *, name: str | None = None, trainable: bool = True, mirrored: bool = False
    ) -> Variable:
        """A variable from a tensor, an array, a number or nested lists. Tapes watch a trainable one unasked.

        A `mirrored` one has one value, which every replica can read. Its gradient is the sum of theirs.
        """
        if mirrored:
            require_replicas("a mirrored variable", self._session.replicas)
        if self._session.tracing:
            raise InvalidArgumentError("a traced function runs its Python once, so make its variables before it.")
        if isinstance(value := packed(value), Tensor):
            source = value if dtype is None else value.astype(dtype)
            return self._session.variable_from(source, name, trainable, mirrored)
        return cast(Variable, self._session.upload(as_array(value, dtype), name, trainable, mirrored))

    def find(self, name: str) -> Any:
        """Waits for the tensor or variable that the context already has under `name`."""

        def found(reply: httpx.Response) -> Tensor:
            for listed in msgspec.json.decode(reply.content, type=TensorList).tensors:
                return self._session.named(listed)
            raise NotFoundError(f"the context {self.id!r} has no tensor {name!r}.")

        return self._request("GET", "/tensors", found, params={"id": name})

    def tape(self, *watched: Any, persistent: bool = False, watch_accessed_variables: bool = True) -> Tape:
        """A `Tape`, for a `with` block. It watches these tensors and, unless told not to, trainable variables."""
        return Tape(self._session, watched, persistent, watch_accessed_variables)

    def function(self, function: Callable[..., Any]) -> Function:
        """A `Function`, which traces this Python function of tensors once per signature, and calls it as one op."""
        return Function(self._session, function)

    def formula(self, expr: str, *params: str, **bound: Any) -> Function:
        """A function of `params`, from a formula whose other names are given in `bound`."""
        return FormulaFunction(self._session, expr, params, bound)

    def load_onnx(
        self, model: str | os.PathLike[str] | bytes, *, trainable: bool = False, name: str | None = None
    ) -> Any:
        """Waits for an `OnnxFunction`, from the path or the bytes of an ONNX file.

        With `trainable`, its weights become variables. With a `name`, it and they outlive their Python objects.
        """
        return load_onnx(self._session, model, trainable, name)

    def value_and_grad(self, function: Callable[..., Any], argnums: int | Sequence[int] = 0) -> Callable[..., Any]:
        """A traced function that gives a scalar function's value, and its gradient for the arguments `argnums`.

        If those arguments are tensors, so are the results. If they are arrays, it waits and gives arrays.
        """
        return value_and_grad(self._session, function, argnums)

    def check_gradient(self, function: Callable[..., Any], *args: Any, rtol: float = 1e-6, atol: float = 1e-9) -> Any:
        """Waits for a comparison of the function's derivatives with central differences, in float64."""
        arguments = CallArguments(self._session, map_leaves(self._widened, args), {})
        traced = arguments.trace(function)
        remote = RemoteFunction(traced, {})
        inputs = {param.id: x.id for param, x in zip(traced.body.params, arguments.inputs, strict=True)}
        check = commands.Check(name=remote.name, inputs=inputs, rtol=rtol, atol=atol)
        return self._session.round_trip([check], None, lambda results: msgspec.convert(results[0], Checked))

    def _widened(self, value: Any) -> Any:
        if isinstance(value, np.ndarray | np.generic | float | complex | list):
            value = self.tensor(value)
        return value.astype(double(value.dtype)) if isinstance(value, Tensor) and value._spec.is_float else value

    def fit(
        self,
        model: Model,
        start: Mapping[str, Any],
        data: Any = None,
        *,
        max_iterations: int | None = None,
        **options: Unpack[Options],
    ) -> Any:
        """Waits for the `Estimates` that make the sum of the squares of the model's residuals least.

        The model is a formula, or a function that takes its names as keywords. `start` maps the unknowns to their
        starts, and `data` the other names to their values; a data frame will do. The options are `lower` and `upper`
        (bounds by name), `report` (statements of a formula), `progress` (a function that takes each `Progress`) and
        `timeout_s`. If the wait is interrupted, the work ends.
        """
        return estimate(self._session, commands.Fit, model, start, data, options, max_iterations=max_iterations)

    def minimize(
        self,
        model: Model,
        start: Mapping[str, Any],
        data: Any = None,
        *,
        errors: bool = False,
        random: Sequence[str] = (),
        max_iterations: int | None = None,
        **options: Unpack[Options],
    ) -> Any:
        """Waits for the `Estimates` that make a scalar model least. The arguments are as for `fit`.

        For `errors`, and for `random` (unknowns to integrate out), the model must be a negative log-likelihood.
        """
        own = {"errors": errors, "random": random, "max_iterations": max_iterations}
        return estimate(self._session, commands.Minimize, model, start, data, options, **own)

    def sample(
        self,
        model: Model,
        start: Mapping[str, Any],
        data: Any = None,
        *,
        chains: int = 4,
        warmup: int = 1000,
        draws: int = 1000,
        target_accept: float = 0.8,
        seed: int | None = None,
        keep_draws: bool = True,
        **options: Unpack[Options],
    ) -> Any:
        """Waits for the `Posterior` whose log density is the model, by NUTS. The arguments are as for `fit`."""
        own = {"chains": chains, "warmup": warmup, "draws": draws, "target_accept": target_accept, "seed": seed}
        return estimate(self._session, commands.Sample, model, start, data, options, keep_draws=keep_draws, **own)

    def read(self, tensors: Any, timeout_s: float | None = None) -> Any:
        """Waits for a tuple, list or dict of tensors in one round trip, and gives the same with arrays."""
        leaves, structure = leaves_of(tensors)
        if not all(isinstance(leaf, Tensor) for leaf in leaves):
            raise InvalidArgumentError("read takes tensors, or tuples, lists and dicts of them.")
        return self._session.read(leaves, timeout_s, lambda arrays: rebuild(structure, iter(arrays)))

    def sync(self, timeout_s: float | None = None) -> Any:
        """Waits for this task's work so far, and raises its first failure."""
        return self._session.round_trip([commands.Sync()], timeout_s, lambda _: None)

    def cancel(self, all: bool = False) -> Any:
        """Ends this task's queued and looping work, or with `all` everyone's, and waits until the service has heard."""
        return self._session.cancel(all)

    def save(self, name: str) -> Any:
        """Waits until the service has the context on disk under `name`, from which `restore=` starts another."""
        self._finalize_optimizer_names()
        return self._request("POST", "/save", lambda _: None, content=msgspec.json.encode({"name": name}))

    def checkpoint(self) -> Any:
        """Waits for the context's tensors and functions, as the bytes of a safetensors file."""
        self._finalize_optimizer_names()
        return self._request("GET", "/checkpoint", lambda reply: reply.content)

    def load_checkpoint(self, data: bytes) -> Any:
        """Waits until a safetensors file is loaded. Variables of the same names are assigned in place.

        It warns of each variable in use for which the file held nothing.
        """

        def warn_of_unreached(reply: httpx.Response) -> None:
            unreached = msgspec.json.decode(reply.content, type=Loaded).unreached
            if held := [x for name in unreached if (x := self._session.variables.get(name)) is not None]:
                listed = ", ".join(f"{'an unnamed' if x._owned else repr(x.id)} {x._spec}" for x in held[:_LISTED])
                warn(
                    f"the checkpoint held nothing for {len(held)} variable(s), which keep their values: {listed}"
                    f"{', ...' * (len(held) > _LISTED)}. Only a variable made with name=, and an optimiser's state "
                    "for it, is found again by another connection."
                )

        self._finalize_optimizer_names()
        if self._session.portal is None:
            return self._request("PUT", "/checkpoint", warn_of_unreached, content=data)
        # On this thread, so that the warning is shown at the caller's line.
        return warn_of_unreached(self._request("PUT", "/checkpoint", lambda reply: reply, content=data))

    def _finalize_optimizer_names(self) -> None:
        for state in list(self._session.optimizer_states.values()):
            state.finalize_names()

    def publish(self, name: str, function: Callable[..., Any], /, **inputs: Any) -> Any:
        """Waits until `function(**inputs)` is a model. Of the inputs, only their order, dtypes and shapes count."""
        return publish(self._session, self.id, name, function, inputs)

    def stats(self) -> Any:
        """Waits for the context's figures for memory and work."""
        return self._request("GET", "", lambda reply: reply.json()["stats"])

    def devices(self) -> Any:
        """Waits for a list that says where each replica sits."""
        return self._request("GET", "/devices", lambda reply: reply.json()["devices"])

    def _request(self, method: str, path: str, then: Callable[[httpx.Response], Any], **options: Any) -> Any:
        """A plain HTTP request, once the service has every command so far."""
        session = self._session

        async def request(_: object) -> Any:
            return then(await session.http.request(method, session.path + path, **options))

        return session.round_trip([], None, request)
