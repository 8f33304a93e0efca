"""Makes the standard's module for one connection, in whose context it creates tensors."""

import functools
import inspect
import math
from collections.abc import Callable
from types import ModuleType
from typing import Any

# Importing a part adds its functions to the table.
from tapewire.client.array_api import (  # noqa: F401
    creation,
    dtypes,
    elementwise,
    fft,
    linalg,
    manipulation,
    searching,
    special,
    statistics,
)
from tapewire.client.array_api.table import EXTENSIONS, VERSIONS, ArgumentError, TensorOrNumber
from tapewire.client.dispatch.session import Session
from tapewire.client.notation.views import view_of
from tapewire.client.tensor import Tensor
from tapewire.wire.dtypes import DTYPES
from tapewire.wire.errors import InvalidArgumentError

CONSTANTS = {"e": math.e, "inf": math.inf, "nan": math.nan, "newaxis": None, "pi": math.pi}
_NAME = "tapewire.client.array_api"
_signature = functools.cache(inspect.signature)


def _bound(session: Session, function: Callable[..., Any]) -> Callable[..., Any]:
    signature = _signature(function)
    parameters = list(signature.parameters.values())
    first = (session,) if parameters and parameters[0].name == "session" else ()
    parameters = parameters[len(first) :]
    tensors = [i for i, p in enumerate(parameters) if p.annotation is Tensor and p.kind is p.POSITIONAL_ONLY]
    either = [i for i, p in enumerate(parameters) if p.annotation is TensorOrNumber and p.kind is p.POSITIONAL_ONLY]

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        given = list(args)
        wanted = [i for i in either if i < len(given) and type(given[i]) not in (bool, int, float, complex)]
        try:
            for i in tensors + (wanted or either[:1]):
                if i < len(given) and not isinstance(given[i], Tensor):
                    given[i] = creation.asarray(session, given[i])
            found = function(*first, *given, **kwargs)
        except InvalidArgumentError as error:
            raise (ArgumentError(error.detail) if type(error) is InvalidArgumentError else error) from None
        for x in found if isinstance(found, tuple) else (found,):
            if isinstance(x, Tensor) and not (args and x is args[0]):
                view_of(x).in_place = True
        return found

    call.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    return call


def _module(session: Session, extension: str, others: dict[str, Any]) -> ModuleType:
    module = ModuleType(f"{_NAME}.{extension}".rstrip("."), "The Python array API standard, on Tapewire's tensors.")
    names = {name: _bound(session, entry.function) for name, entry in EXTENSIONS[extension].items()} | others
    vars(module).update(names, __all__=sorted(names))
    return module


def namespaces_of(session: Session) -> Callable[[str | None], ModuleType]:
    """One module serves every version of the standard. It is made when it is first asked for."""

    @functools.cache
    def module() -> ModuleType:
        extensions = {name: _module(session, name, {}) for name in EXTENSIONS if name}
        return _module(session, "", {"__array_api_version__": VERSIONS[-1], **CONSTANTS, **DTYPES, **extensions})

    def namespace(version: str | None) -> ModuleType:
        if version not in (None, *VERSIONS):
            raise ArgumentError(f"the array API's versions are {', '.join(VERSIONS)}, and not {version!r}.")
        return module()

    return namespace
