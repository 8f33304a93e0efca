"""The routes that take a formula, and need no context."""

import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any

from fastapi import APIRouter, Request, Response

from tapewire.app.concurrency import within
from tapewire.app.contexts import evaluations, solving
from tapewire.app.contexts.invocation import Invocation, invoke
from tapewire.app.http.dependencies import DisconnectDep, QueryDep, json_body
from tapewire.app.http.requests import read_json, wait_for_disconnect
from tapewire.app.http.responses import json_response
from tapewire.app.http.routes.commands import execute
from tapewire.app.http.routing import ApiRoute, RouteSpec
from tapewire.app.turns import TurnQueue, in_turns
from tapewire.executor.ops.spec import Spec, spec
from tapewire.executor.runtime.handles import CONSTANT_KEY, Handle
from tapewire.frontends.formula.formula import Formula
from tapewire.frontends.formula.function import formula_of
from tapewire.frontends.formula.listing import list_library
from tapewire.gradients.functions.drawing import nodes_of
from tapewire.gradients.functions.static import from_tensors
from tapewire.wire import commands, replies
from tapewire.wire.dtypes import FLOAT64
from tapewire.wire.errors import InvalidArgumentError, located, shown
from tapewire.wire.json.literals import read_literal
from tapewire.wire.json.parsing import as_literal

_EXPR = "sum((a*x - y)^2)"
_POINT = {"expr": _EXPR, "inputs": {"a": 2, "x": [1, 2], "y": [3, 5]}, "wrt": ["a"]}
_POSTERIOR = {"expr": "sum(normal_lpdf(y, a*x, 1))", "keep_draws": False}
_SHAPES = {"expr": _EXPR, "shapes": {"a": [], "x": [2], "y": [2]}}

router = APIRouter(prefix="/v1", tags=["Formulas"], route_class=ApiRoute)


@router.post(
    "/grad",
    openapi_extra=RouteSpec(replies.Evaluated, commands.FormulaGrad, _POINT, pure=True),
    description=commands.FormulaGrad.__doc__,
)
async def grad(request: Request) -> Response:
    return await _answer(request, commands.FormulaGrad)


@router.post(
    "/check",
    openapi_extra=RouteSpec(replies.Checked, commands.FormulaCheck, _POINT, pure=True),
    description=inspect.cleandoc(commands.FormulaCheck.__doc__ or ""),
)
async def check(request: Request) -> Response:
    return await _answer(request, commands.FormulaCheck)


@router.post(
    "/fit",
    openapi_extra=RouteSpec(replies.Estimated, commands.FormulaFit, _POINT | {"expr": "a*x - y"}, pure=True),
    description=commands.FormulaFit.__doc__,
)
async def fit(request: Request) -> Response:
    return await _answer(request, commands.FormulaFit, solving.start)


@router.post(
    "/minimize",
    openapi_extra=RouteSpec(replies.Estimated, commands.FormulaMinimize, _POINT, pure=True),
    description=commands.FormulaMinimize.__doc__,
)
async def minimize(request: Request) -> Response:
    return await _answer(request, commands.FormulaMinimize, solving.start)


@router.post(
    "/sample",
    openapi_extra=RouteSpec(replies.Sampled, commands.FormulaSample, _POINT | _POSTERIOR, pure=True),
    description=commands.FormulaSample.__doc__,
)
async def sample(request: Request) -> Response:
    return await _answer(request, commands.FormulaSample, solving.start)


@router.get("/library", openapi_extra=RouteSpec(replies.Library))
async def library(request: Request) -> Response:
    """Lists every function that a formula can call, with its signature and a sentence."""
    return json_response(request, list_library())


async def _answer(
    request: Request, kind: type[commands.FormulaCommand], starter: Callable[..., Invocation] = evaluations.start
) -> Response:
    """It changes no context, so it needs an actor only to wait for room in a full queue."""
    scope = request.scope
    command, _ = await read_json(request, kind)
    context = scope["app"].service.tenant(scope["tenant"]).formulas.context
    if len(context.engine.scheduler.pending) >= context.settings.max_queued_ops:
        return json_response(request, (await execute(request, [command])).results[0])
    start = functools.partial(starter, context, None, command)
    disconnect = functools.partial(wait_for_disconnect, request)
    return json_response(request, await invoke(context, start, scope["cleanup"], scope["query"].timeout_s, disconnect))


@router.post("/graph", openapi_extra=RouteSpec(replies.Drawing, commands.FormulaGraph, _SHAPES, pure=True))
async def graph(
    request: Request,
    asked: Annotated[commands.FormulaGraph, json_body(commands.FormulaGraph)],
    query: QueryDep,
    disconnect: DisconnectDep,
) -> Response:
    """The names that a formula needs and, given their shapes, the graph of its ops."""

    def drawn() -> replies.Drawing:
        request.app.settings.require("max_formula_length", len(asked.expr), "characters in a formula")
        formula = Formula(asked.expr)
        formula.called()
        if asked.shapes is None:
            return replies.Drawing(formula.needed_names())
        definition = formula_of(asked.expr, asked.shapes)
        specs = {name: spec(FLOAT64, shape) for name, shape in asked.shapes.items()}
        known = [_known(name, x, (asked.values or {}).get(name)) for name, x in specs.items()]
        graph = definition.specialised(tuple(specs.values()), from_tensors(known)).graph
        return replies.Drawing(formula.needed_names(), nodes_of(graph, definition.param_names))

    return json_response(request, await within(in_turns(drawn, TurnQueue.TRACING), query.timeout_s, disconnect))


def _known(name: str, declared: Spec, value: Any) -> Handle | None:
    if value is None:
        return None
    with located(f"the value of {shown(name)}"):
        array = read_literal(as_literal(value), FLOAT64).astype(FLOAT64, copy=False)
        if array.shape != declared.shape:
            raise InvalidArgumentError(f"its shape is {list(array.shape)}, but 'shapes' says {list(declared.shape)}.")
    return Handle(declared, CONSTANT_KEY, array)
