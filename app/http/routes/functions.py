"""The routes that define, differentiate and describe a context's functions."""

import functools

from fastapi import APIRouter, Request, Response

from tapewire.app.contexts.importing import import_onnx
from tapewire.app.http.dependencies import ActorDep, QueryDep
from tapewire.app.http.requests import accepted_type, media_type_of, read_body, read_json
from tapewire.app.http.responses import JSON, json_response
from tapewire.app.http.routes.commands import add_command, execute
from tapewire.app.http.routing import CONTEXT, ApiRoute, RouteSpec
from tapewire.frontends.onnx.source import MEDIA_TYPE as ONNX
from tapewire.gradients.functions.drawing import draw
from tapewire.gradients.functions.table import describe
from tapewire.wire import commands, replies
from tapewire.wire.errors import InvalidArgumentError

_DOT = "text/vnd.graphviz"
_FORMAT = {"format": ("`dot` draws the graph, as `Accept` can ask too.", {"enum": ["json", "dot"]})}
_TRAINABLE = {"trainable": ("Makes variables of an ONNX model's weights.", {"type": "boolean"})}
# The tag of a model's first field, with which no JSON starts.
_ONNX_START = b"\x08"
_DEFINITION = {"params": [{"name": "x", "shape": [1]}], "expr": "sum(x*x)"}
_POINT = {"inputs": {"x": [3]}, "wrt": ["x"]}
_SAMPLING = _POINT | {"lower": {"x": 0}, "upper": {"x": 4}, "draws": 100, "keep_draws": False}

router = APIRouter(prefix=f"{CONTEXT}/functions", tags=["Functions"], route_class=ApiRoute)


@router.put(
    "/{name}",
    openapi_extra=RouteSpec(replies.FunctionInfo, commands.Function, _DEFINITION, takes=[ONNX], query=_TRAINABLE),
)
async def define_function(request: Request, name: str, actor: ActorDep, query: QueryDep) -> Response:
    """Defines a function by a formula (`expr`), by commands (`body`) and the ids it `returns`, or by an ONNX file.

    `gradient` and `tangent` name functions that replace its derived rules. With `checkpoint`, a backward pass computes
    its intermediates again, and they are not kept meanwhile.
    """
    with actor.in_use():
        body = await read_body(request)
        if media_type_of(request) == ONNX or body[:1] == _ONNX_START:
            return json_response(request, await import_onnx(actor, name, memoryview(body), query.flag("trainable")))
    if "trainable" in query:
        raise InvalidArgumentError(f"?trainable= is for a model that is sent as {ONNX}.")
    command, parts = await read_json(request, commands.Function, {"name": name}, as_parts=True)
    return json_response(request, (await execute(request, [command], parts)).results[0])


add_command(router, "POST", "/{name}/grad", "function_grad", commands.Grad, replies.Evaluated, _POINT)
add_command(router, "POST", "/{name}/check", "function_check", commands.Check, replies.Checked, _POINT)
add_command(router, "POST", "/{name}/fit", "function_fit", commands.Fit, replies.Estimated, _POINT)
add_command(router, "POST", "/{name}/minimize", "function_minimize", commands.Minimize, replies.Estimated, _POINT)
add_command(router, "POST", "/{name}/sample", "function_sample", commands.Sample, replies.Sampled, _SAMPLING)
add_command(router, "DELETE", "/{name}", "drop_function", commands.DropFunction, replies.Done)


@router.get("/{name}", openapi_extra=RouteSpec(replies.FunctionInfo, gives=[_DOT], query=_FORMAT))
async def describe_function(request: Request, name: str, actor: ActorDep, query: QueryDep) -> Response:
    """A function's definition and plans, or its graph in Graphviz's language."""
    if query.choice("format", "json", "dot") == "dot" or accepted_type(request, JSON, _DOT) == _DOT:
        return Response(await actor.call(lambda context: draw(context.function(name))), media_type=_DOT)
    return json_response(request, await actor.call(lambda context: describe(context.function(name))))


@router.get("", openapi_extra=RouteSpec(replies.FunctionList))
async def list_functions(request: Request, actor: ActorDep) -> Response:
    """Lists a context's functions, without their plans."""
    brief = functools.partial(describe, with_plans=False)
    found = await actor.call(lambda context: list(map(brief, context.functions.by_name.values())))
    return json_response(request, replies.FunctionList(found))
