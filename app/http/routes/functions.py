"""The routes that define, differentiate and describe a context's functions."""

import functools

from fastapi import APIRouter, Request, Response

from tapewire.app.http.dependencies import ActorDep, QueryDep
from tapewire.app.http.requests import accepted_type
from tapewire.app.http.responses import JSON, json_response
from tapewire.app.http.routes.commands import add_command
from tapewire.app.http.routing import CONTEXT, ApiRoute, RouteSpec
from tapewire.gradients.functions.drawing import draw
from tapewire.gradients.functions.table import describe
from tapewire.wire import commands, replies

_DOT = "text/vnd.graphviz"
_FORMAT = {"format": ("`dot` draws the graph, as `Accept` can ask too.", {"enum": ["json", "dot"]})}
_DEFINITION = {"params": [{"name": "x", "shape": [1]}], "expr": "sum(x*x)"}
_POINT = {"inputs": {"x": [3]}, "wrt": ["x"]}
_SAMPLING = _POINT | {"lower": {"x": 0}, "upper": {"x": 4}, "draws": 100, "keep_draws": False}

router = APIRouter(prefix=f"{CONTEXT}/functions", tags=["Functions"], route_class=ApiRoute)
add_command(router, "PUT", "/{name}", "define_function", commands.Function, replies.FunctionInfo, _DEFINITION)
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
