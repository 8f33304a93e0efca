"""UM-Bridge 1.0. Bodies are read by hand, since the protocol fixes the order of the checks and allows other fields."""

import functools
import json
from collections.abc import Awaitable, Callable, Iterator, Sequence
from typing import Annotated, Any

import msgspec
import numpy as np
from fastapi import APIRouter, Request, Response

from tapewire.app.contexts.invocation import Invocation
from tapewire.app.http.dependencies import json_body
from tapewire.app.http.responses import JSON, chunked_response
from tapewire.app.http.routes.models import reply_of, use_model
from tapewire.app.http.routing import ApiRoute, RouteSpec
from tapewire.app.models import products
from tapewire.app.models.files import no_model
from tapewire.app.models.model import Model
from tapewire.executor.ops.attrs import unboxed
from tapewire.executor.ops.spec import Spec
from tapewire.gradients.functions.evaluation import Wanted
from tapewire.wire import umbridge as um
from tapewire.wire.commands import is_id
from tapewire.wire.dtypes import BOOL, FLOAT64, Array, DType
from tapewire.wire.errors import InvalidArgumentError, NotFoundError, UnimplementedError, located, shown
from tapewire.wire.json.literals import read_value

_WRITTEN_AT_ONCE = 16_384

router = APIRouter(tags=["UM-Bridge"], route_class=ApiRoute)


class _Question:
    """A request to one model."""

    def __init__(self, request: Request, model: Model, fields: dict[str, Any]) -> None:
        if any(x.is_complex for x in (*model.inputs, *model.outputs)):
            raise UnimplementedError("UM-Bridge carries real numbers, but this model takes or gives complex ones.")
        self.model = model
        self._request = request
        self._fields = fields

    @property
    def differentiable(self) -> bool:
        return any(x.is_float for x in self.model.inputs)

    def inputs(self) -> list[Array]:
        given, specs = self._field("input"), self.model.inputs
        if type(given) is not list or len(given) != len(specs):
            came = f"it has {len(given)} entries" if type(given) is list else f"it is {shown(given)}"
            sizes = shown([x.size for x in specs])
            raise InvalidArgumentError(
                f"'input' must be a list of {len(specs)} vector(s), of sizes {sizes}, but {came}."
            )
        return [_read(f"input[{i}]", given[i], x, x.dtype) for i, x in enumerate(specs)]

    def vector(self, field: str, like: Spec) -> Array:
        return _read(f"'{field}'", self._field(field), like, like.dtype if like.is_float else FLOAT64)

    def output(self) -> tuple[int, Spec]:
        if not self.differentiable:
            raise UnimplementedError("none of this model's inputs is a float, so it has no derivatives.")
        index = self._index("outWrt", len(self.model.outputs), "output")
        return index, self.model.outputs[index]

    def source(self, field: str) -> tuple[str, Spec]:
        index = self._index(field, len(self.model.inputs), "input")
        return self.model.function.param_names[index], self.model.inputs[index]

    async def answer(self, start: Callable[[], Invocation], nested: bool = False) -> Response:
        arrays = await reply_of(self._request, self.model, start)
        pieces = _written(arrays, nested)
        if sum(array.size for array in arrays) > _WRITTEN_AT_ONCE:
            return chunked_response(self._request, pieces, _media_type(self._request))
        return _response(self._request, b"".join(pieces))

    def reply(self, content: object) -> Response:
        return _response(self._request, msgspec.json.encode(content))

    def _field(self, name: str) -> Any:
        if name not in self._fields:
            raise InvalidArgumentError(f"the request lacks the field '{name}'.")
        return self._fields[name]

    def _index(self, field: str, count: int, noun: str) -> int:
        index = unboxed(self._field(field))
        if type(index) not in (int, float) or not 0 <= index < count or index != int(index):
            hint = "; MATLAB's client sends 1 unless it is given the index" if index == 1 else ""
            raise InvalidArgumentError(
                f"'{field}' is {shown(index)}, but the model has {count} {noun}(s), counted from 0{hint}."
            )
        return int(index)


def _read(place: str, value: Any, like: Spec, dtype: DType) -> Array:
    """MATLAB writes a vector of one as a bare number, and R a list of numbers as a column."""
    with located(place):
        array = read_value(value, dtype)
    # Julia writes a matrix by columns and the others by rows, so a nested one could be either.
    if array.size != like.size or sum(size > 1 for size in array.shape) > 1:
        came = array.size if array.ndim < 2 else f"the shape {list(array.shape)}"
        raise InvalidArgumentError(f"{place} must be a flat vector of {like.size} number(s), but it has {came}.")
    return array.reshape(like.shape)


def _written(arrays: Sequence[Array], nested: bool) -> Iterator[bytes]:
    yield b'{"output":[' if nested else b'{"output":'
    for i, array in enumerate(arrays):
        flat = np.ravel(array).view(np.uint8) if array.dtype == BOOL else np.ravel(array)
        yield b",[" if i else b"["
        for start in range(0, flat.size, _WRITTEN_AT_ONCE):
            numbers = flat[start : start + _WRITTEN_AT_ONCE].tolist()
            text = msgspec.json.encode(numbers)
            # Bare NaN and Infinity, as UM-Bridge's Python and Julia servers write them. Samplers need -Infinity,
            # and a client that cannot read these fails aloud, where a string or a null might pass for a result.
            if b"null" in text:
                text = json.dumps(numbers, separators=(",", ":")).encode()
            yield b"," + text[1:-1] if start else text[1:-1]
        yield b"]"
    yield b"]}" if nested else b"}"


def _media_type(request: Request) -> str:
    """MATLAB's client decodes the text itself, and gets it untouched only if its type is not JSON's."""
    return "text/plain" if request.headers.get("user-agent", "").startswith("MATLAB") else JSON


def _response(request: Request, body: bytes) -> Response:
    return Response(body, headers={"content-type": _media_type(request)})


_Handler = Callable[[_Question], Awaitable[Response]]


def _endpoint(path: str, body: type, reply: type, **example: Any) -> Callable[[_Handler], _Handler]:
    def add(answer: _Handler) -> _Handler:
        async def endpoint(request: Request, fields: Annotated[dict[str, Any], json_body(dict[str, Any])]) -> Response:
            if type(name := unboxed(fields.get("name"))) is not str:
                raise InvalidArgumentError(f"'name' must be a model's name, but it is {shown(name)}.")
            try:
                if not is_id(name):
                    raise no_model(name)
                return await answer(_Question(request, await use_model(request, name), fields))
            except NotFoundError as error:
                raise NotFoundError(error.detail, status=400) from None

        spec = RouteSpec(reply, body, {"name": "f", **example}, pure=True)
        router.post(um.ROOT + path, name=answer.__name__, description=answer.__doc__, openapi_extra=spec)(endpoint)
        router.post(path, openapi_extra=spec, include_in_schema=False)(endpoint)
        return answer

    return add


@router.get("/Info", openapi_extra=RouteSpec(um.UmInfo), include_in_schema=False)
@router.get(f"{um.ROOT}/Info", openapi_extra=RouteSpec(um.UmInfo))
async def umbridge_info(request: Request) -> Response:
    """The protocol's version, and the names of the caller's models."""
    names = list(await request.app.catalog.sizes(request.scope["tenant"]))
    return _response(request, msgspec.json.encode(um.UmInfo(1.0, names)))


@_endpoint("/ModelInfo", um.UmNamed, um.UmModelInfo)
async def umbridge_model_info(question: _Question) -> Response:
    """What a model supports, which is everything if it has a float input."""
    return question.reply(um.UmModelInfo(um.UmSupport(True, *[question.differentiable] * 3)))


@_endpoint("/InputSizes", um.UmNamed, um.UmInputSizes)
async def umbridge_input_sizes(question: _Question) -> Response:
    """How many numbers each input has."""
    return question.reply(um.UmInputSizes([x.size for x in question.model.inputs]))


@_endpoint("/OutputSizes", um.UmNamed, um.UmOutputSizes)
async def umbridge_output_sizes(question: _Question) -> Response:
    """How many numbers each output has."""
    return question.reply(um.UmOutputSizes([x.size for x in question.model.outputs]))


@_endpoint("/Evaluate", um.UmEvaluate, um.UmOutputs, input=[[3]])
async def umbridge_evaluate(question: _Question) -> Response:
    """A model's outputs, each flattened by rows."""
    return await question.answer(functools.partial(products.outputs, question.model, question.inputs()), nested=True)


@_endpoint("/Gradient", um.UmGradient, um.UmProduct, input=[[3]], outWrt=0, inWrt=0, sens=[1])
async def umbridge_gradient(question: _Question) -> Response:
    """The gradient of `sens` · output `outWrt`, for input `inWrt`."""
    (output, target), (name, _) = question.output(), question.source("inWrt")
    arguments = [*question.inputs(), question.vector("sens", target)]
    return await _product(question, Wanted((name,), weighted=True, output=output), arguments)


@_endpoint("/ApplyJacobian", um.UmJacobian, um.UmProduct, input=[[3]], outWrt=0, inWrt=0, vec=[1])
async def umbridge_apply_jacobian(question: _Question) -> Response:
    """How output `outWrt` moves as input `inWrt` moves along `vec`."""
    (output, _), (name, source) = question.output(), question.source("inWrt")
    arguments = [*question.inputs(), question.vector("vec", source)]
    return await _product(question, Wanted((), along=(name,), output=output), arguments)


@_endpoint("/ApplyHessian", um.UmHessian, um.UmProduct, input=[[3]], outWrt=0, inWrt1=0, inWrt2=0, sens=[1], vec=[1])
async def umbridge_apply_hessian(question: _Question) -> Response:
    """How the gradient of `sens` · output `outWrt`, for input `inWrt1`, moves as input `inWrt2` moves along `vec`."""
    (output, target), (first, _), (second, moved) = question.output(), *map(question.source, ("inWrt1", "inWrt2"))
    arguments = [*question.inputs(), question.vector("vec", moved), question.vector("sens", target)]
    return await _product(question, Wanted((first,), along=(second,), weighted=True, output=output), arguments)


async def _product(question: _Question, wanted: Wanted, arguments: Sequence[Array]) -> Response:
    return await question.answer(functools.partial(products.product, question.model, wanted, arguments))
