"""The routes that tell an operator, or a caller, how the service is set up and how it fares."""

import dataclasses
from typing import Annotated

import msgspec

from tapewire.app.http.exchange import Exchange
from tapewire.app.http.metrics import MEDIA_TYPE, exposition, figures_of
from tapewire.app.http.routing import route
from tapewire.app.http.traffic import shutting_down
from tapewire.app.settings import CAPS, TIMES, Settings, flag_of
from tapewire.wire import replies
from tapewire.wire.errors import UnavailableError

_PUBLISHED = [setting for setting in dataclasses.fields(Settings) if setting.metadata["group"] in (CAPS, TIMES)]

Limits = msgspec.defstruct(
    "Limits",
    [
        (s.name, Annotated[s.type, msgspec.Meta(description=f"{flag_of(s.name)}: {s.metadata['help']}.")])
        for s in _PUBLISHED
    ],
)


def limits_of(settings: Settings) -> msgspec.Struct:
    return Limits(*(getattr(settings, setting.name) for setting in _PUBLISHED))


@route("GET", "/v1/limits", reply=Limits)
async def limits(exchange: Exchange) -> None:
    """Every cap and default in force, under its flag's name."""
    await exchange.reply(limits_of(exchange.service.settings))


@route("GET", "/readyz", reply=replies.Health)
async def readiness(exchange: Exchange) -> None:
    """Answers 200 while the service takes work, and 503 while it starts or shuts down."""
    if exchange.traffic.draining:
        raise shutting_down()
    if not exchange.service.ready:
        raise UnavailableError("the durable contexts under --data-dir are not back yet; try again shortly.")
    await exchange.reply(replies.Health("ok"))


@route("GET", "/metrics", gives=["text/plain"])
async def metrics(exchange: Exchange) -> None:
    """The whole service's figures, for Prometheus. Any key may read them."""
    await exchange.send(exposition(figures_of(exchange.service, exchange.traffic)), MEDIA_TYPE)
