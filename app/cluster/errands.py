"""What a scheduler or a supervisor asks of a worker's `Station`. Here, so that neither imports the whole service."""

from typing import Any

from tapewire.app.cluster.calls import remote
from tapewire.app.cluster.seats import Name


@remote
async def survey(station: Any, service: str) -> list[Name]:
    found: list[Name] = await (await station.host(service)).survey()
    return found


@remote
async def catch_up(station: Any) -> None:
    """Takes the service's settings now, and not with its next beat."""
    await station.report()


@remote
async def save_and_stop(station: Any) -> None:
    await station.close()
