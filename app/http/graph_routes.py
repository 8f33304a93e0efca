"""The route that shows a formula without running it."""

from tapewire.app.context import Context
from tapewire.app.http.command_routes import actor_of
from tapewire.app.http.exchange import Exchange
from tapewire.app.http.routing import route
from tapewire.gradients.functions.drawing import outline
from tapewire.wire import commands, replies


@route(
    "POST",
    "/v1/graph",
    body=commands.FormulaGraph,
    reply=replies.Drawing,
    example={"expr": "sum((a*x - y)^2)", "shapes": {"a": [], "x": [2], "y": [2]}},
    pure=True,
)
async def graph(exchange: Exchange) -> None:
    """The names that a formula needs and, given their shapes, the graph of its ops."""
    asked = await exchange.json(commands.FormulaGraph)

    def drawn(context: Context) -> replies.Drawing:
        context.settings.require("max_formula_length", len(asked.expr), "characters in a formula")
        return outline(asked.expr, asked.shapes)

    await exchange.reply(await actor_of(exchange).call(drawn))
