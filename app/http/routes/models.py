"""The routes that publish, use and delete models."""

import functools
from collections.abc import Callable
from typing import Annotated, Any

import numpy as np
from fastapi import APIRouter, Depends, Request, Response

from tapewire.app.contexts import evaluations
from tapewire.app.contexts.invocation import Invocation
from tapewire.app.contexts.state import ContextState
from tapewire.app.http.dependencies import DisconnectDep, QueryDep, TenantDep, json_body
from tapewire.app.http.requests import read_file, read_json, wait_for_disconnect
from tapewire.app.http.responses import SAFETENSORS, chunked_response, json_response
from tapewire.app.http.routing import ApiRoute, RouteSpec
from tapewire.app.models.freezing import model_file
from tapewire.app.models.model import Model
from tapewire.app.names import ModelName
from tapewire.gradients.functions.interpreter.names import Names
from tapewire.wire import replies
from tapewire.wire.commands import Grad, ModelInputs, Publish
from tapewire.wire.json.encoding import byte_chunks

_POINT = {"inputs": {"x": [3]}}

router = APIRouter(prefix="/v1/models", tags=["Models"], route_class=ApiRoute)


async def use_model(request: Request, name: str) -> Model:
    """It stays loaded until the reply has been sent."""
    using = request.app.catalog.using(request.scope["tenant"], name)
    model: Model = await request.scope["cleanup"].enter_async_context(using)
    return model


async def reply_of(request: Request, model: Model, start: Callable[[], Invocation]) -> Any:
    """Its buffers stay as they are until it has been sent."""
    scope, disconnect = request.scope, functools.partial(wait_for_disconnect, request)
    return await model.answer(start, scope["cleanup"], scope["query"].timeout_s, disconnect)


async def _changeable(request: Request, name: str) -> ModelName:
    full_name: ModelName = request.app.catalog.changeable(request.scope["tenant"], name)
    return full_name


# One of the caller's own models. It is refused if the path names one that came with --model.
_ChangeableDep = Annotated[ModelName, Depends(_changeable)]


@router.put(
    "/{name}", openapi_extra=RouteSpec(replies.ModelInfo, Publish, {"context": "default", "function": "f"}, keyed=True)
)
async def publish_model(
    request: Request,
    name: str,
    full_name: _ChangeableDep,
    body: Annotated[Publish, json_body(Publish)],
    tenant: TenantDep,
    query: QueryDep,
    disconnect: DisconnectDep,
) -> Response:
    """Freezes a function with the values it uses, in place of any model of that name. Its params must have shapes."""
    data = await model_file(tenant.find(body.context).actor, body.function, query.timeout_s, disconnect)
    return json_response(request, await request.app.catalog.put(full_name, data))


@router.post("/{name}/evaluate", openapi_extra=RouteSpec(replies.ModelOutputs, ModelInputs, _POINT, pure=True))
async def evaluate_model(request: Request, name: str, body: Annotated[ModelInputs, json_body(ModelInputs)]) -> Response:
    """All of a model's outputs at a point."""
    return await _evaluate(request, Grad(name=name, inputs=body.inputs), evaluations.start_call)


@router.post("/{name}/grad", openapi_extra=RouteSpec(replies.Evaluated, Grad, _POINT | {"wrt": ["x"]}, pure=True))
async def model_grad(request: Request, name: str) -> Response:
    """One of a model's outputs, with its derivatives for the names in `wrt`."""
    command, _ = await read_json(request, Grad, {"name": name})
    return await _evaluate(request, command, evaluations.start)


async def _evaluate(
    request: Request, command: Grad, start: Callable[[ContextState, Names, Grad], Invocation]
) -> Response:
    model = await use_model(request, command.name)
    context, command.name = model.context, model.function.name
    started = functools.partial(start, context, context.root.interpreter.names, command)
    return json_response(request, await reply_of(request, model, started))


@router.get("", openapi_extra=RouteSpec(replies.ModelList))
async def list_models(request: Request) -> Response:
    """Lists the caller's models, by name."""
    sizes = await request.app.catalog.sizes(request.scope["tenant"])
    return json_response(request, replies.ModelList([replies.ListedModel(name, size) for name, size in sizes.items()]))


@router.get("/{name}", openapi_extra=RouteSpec(replies.ModelInfo))
async def describe_model(request: Request, name: str, model: Annotated[Model, Depends(use_model)]) -> Response:
    """A model's inputs and outputs."""
    return json_response(request, model.describe(name))


@router.delete("/{name}", openapi_extra=RouteSpec(replies.Done))
async def delete_model(request: Request, name: str, full_name: _ChangeableDep) -> Response:
    """Deletes a model. Requests that are using it finish."""
    await request.app.catalog.delete(full_name)
    return json_response(request, replies.Done())


@router.get("/{name}/file", openapi_extra=RouteSpec(gives=[SAFETENSORS]))
async def export_model(request: Request, name: str) -> Response:
    """A model as one safetensors file, which another service can import, or serve with `--model`."""
    data = await request.app.catalog.export(request.scope["tenant"], name)
    headers = {"content-length": str(len(data)), "content-disposition": f'attachment; filename="{name}.safetensors"'}
    return chunked_response(request, byte_chunks(np.frombuffer(data, np.uint8)), SAFETENSORS, headers=headers)


@router.put("/{name}/file", openapi_extra=RouteSpec(replies.ModelInfo, takes=[SAFETENSORS]))
async def import_model(request: Request, name: str, full_name: _ChangeableDep) -> Response:
    """Publishes a model from its file, in place of any of that name."""
    return json_response(request, await request.app.catalog.put(full_name, await read_file(request)))
