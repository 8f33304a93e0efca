"""Which worker holds which context of one service. A seat is a worker's sole right to one context id.

This is plain synchronous code, with no Dask and no clock. `directory` runs it on the scheduler.
"""

import secrets
from collections import Counter, OrderedDict
from collections.abc import Callable
from typing import Any, NamedTuple

import msgspec

from tapewire.wire.errors import ResourceExhaustedError, UnavailableError

DEFAULT = "default"
KEY_PREFIX = "tapewire_context"
# How long a front end has to start the actor of a seat that it was given.
_CLAIM_S = 30.0
_MAX_PINS = 100_000


class Name(NamedTuple):
    tenant: str
    context: str


class Seat(msgspec.Struct):
    name: Name
    worker: str
    # The key of its Dask actor, which no other seat ever has.
    key: str
    since: float
    # Whether that actor has started.
    taken: bool = False


class _Pin(NamedTuple):
    """Where the answer to a creation with an Idempotency-Key is kept."""

    context: str
    worker: str
    expires: float


class Seats:
    def __init__(self, settings: dict[str, Any]) -> None:
        self.settings = settings
        self.by_name: dict[Name, Seat] = {}
        self.by_key: dict[str, Seat] = {}
        self.per_worker: Counter[str] = Counter()
        # The durable contexts, seated or not.
        self.stored: set[Name] = set()
        # Those that went down with a worker, and when each would have expired.
        self.lost: dict[Name, float] = {}
        self._pins: OrderedDict[tuple[str, str], _Pin] = OrderedDict()

    def find(self, name: Name, choose: Callable[[str | None], str], now: float) -> Seat | None:
        """None if there is no such context. `choose` gives a worker: the one named, if that will do."""
        if name in self.lost:
            raise lost_with_worker(name.context)
        if name not in self.by_name and (name in self.stored or name.context == DEFAULT):
            self._give(name, choose(None), now)
        return self.by_name.get(name)

    def claim(
        self, tenant: str, context: str | None, retry_key: str | None, choose: Callable[[str | None], str], now: float
    ) -> Seat:
        """The seat to send a creation to. If its id is in use, the worker there says so."""
        pin = self._pins.get((tenant, retry_key or ""))
        name = Name(tenant, context or (pin.context if pin else f"c{secrets.token_hex(8)}"))
        if name not in self.by_name:
            if name not in self.stored and name.context != DEFAULT and pin is None:
                self._require_room(tenant)
            self._give(name, choose(pin.worker if pin else None), now)
            self.lost.pop(name, None)
        seat = self.by_name[name]
        if retry_key is not None and (pin is None or pin.context == name.context):
            expires = pin.expires if pin else now + self.settings["idempotency_ttl_s"]
            self._pins[tenant, retry_key] = _Pin(name.context, seat.worker, expires)
        return seat

    def free(self, seat: Seat) -> None:
        del self.by_name[seat.name], self.by_key[seat.key]
        self.per_worker -= Counter([seat.worker])

    def lose(self, seat: Seat, now: float) -> None:
        """A durable context gets a new seat when it is next asked for, and `default` starts again, empty."""
        self.free(seat)
        if seat.taken and seat.name not in self.stored and seat.name.context != DEFAULT:
            self.lost[seat.name] = now + self.settings["context_ttl_s"]

    def tidy(self, now: float) -> None:
        for seat in [seat for seat in self.by_key.values() if not seat.taken and now - seat.since > _CLAIM_S]:
            self.free(seat)
        self.lost = {name: expires for name, expires in self.lost.items() if expires > now}
        while self._pins and (len(self._pins) > _MAX_PINS or next(iter(self._pins.values())).expires <= now):
            self._pins.popitem(last=False)

    def _give(self, name: Name, worker: str, now: float) -> None:
        seat = Seat(name, worker, f"{KEY_PREFIX}-{secrets.token_hex(16)}", now)
        self.by_name[name] = self.by_key[seat.key] = seat
        self.per_worker[worker] += 1

    def _require_room(self, tenant: str) -> None:
        limit = self.settings["max_contexts"]
        if len(self.by_name) + len(self.stored) >= limit:
            count = sum(n.tenant == tenant and n.context != DEFAULT for n in self.by_name.keys() | self.stored)
            if count >= limit:
                detail = f"{count + 1} contexts would be past --max-contexts, which is {limit}."
                raise ResourceExhaustedError(detail, status=429)


def lost_with_worker(context: str) -> UnavailableError:
    return UnavailableError(
        f"the context {context!r} was lost with its worker, and ran nothing of this. It will not come back, as a "
        "durable one would; create it again.",
        lost=True,
    )
