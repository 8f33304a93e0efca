"""The stream of binary frames, over a WebSocket or one POST at a time."""

import asyncio
from urllib.parse import parse_qsl

from starlette.types import Receive, Scope, Send

from tapewire.app.http.exchange import Exchange
from tapewire.app.http.routing import CONTEXT, route
from tapewire.app.service import Service
from tapewire.wire import frames
from tapewire.wire.errors import InvalidArgumentError, TapewireError

STREAM = f"{CONTEXT}/stream"
# Reading stops while this many answers are owed, which holds a hasty sender back.
_MAX_OWED = 1024


@route("POST", STREAM, takes=[frames.MEDIA_TYPE], gives=[frames.MEDIA_TYPE])
async def send_frame(exchange: Exchange) -> None:
    """Runs one binary frame of a stream. A WebSocket at this path takes the same frames."""
    frame = await exchange.file()
    answer = exchange.tenant.find(exchange.path["context"]).streams.receive(frame, exchange.query.get("scope"))
    await exchange.send(answer if isinstance(answer, bytes) else await asyncio.shield(answer), frames.MEDIA_TYPE)


async def serve_socket(service: Service, scope: Scope, receive: Receive, send: Send) -> None:
    """A frame that cannot be read at all is answered with a `seq` of -1."""
    name = scope["path_params"]["context"]
    scope_name = dict(parse_qsl(scope["query_string"].decode("latin-1"), True)).get("scope")
    owed: set[asyncio.Task[None]] = set()

    async def send_when_ready(answer: asyncio.Task[bytes]) -> None:
        try:
            await send({"type": "websocket.send", "bytes": await asyncio.shield(answer)})
        except (OSError, RuntimeError):  # the socket has closed; the stream keeps the answer
            return

    await receive()
    await send({"type": "websocket.accept"})
    try:
        while (message := await receive())["type"] == "websocket.receive":
            try:
                if message.get("bytes") is None:
                    raise InvalidArgumentError("the stream takes binary frames, but a text message came.")
                answer = (
                    service.tenant(scope.get("tenant", "")).find(name).streams.receive(message["bytes"], scope_name)
                )
            except TapewireError as error:
                answer = frames.pack_answer(frames.Answer(-1, problem=error.problem()))
            if isinstance(answer, bytes):
                await send({"type": "websocket.send", "bytes": answer})
            else:
                task = asyncio.create_task(send_when_ready(answer))
                owed.add(task)
                task.add_done_callback(owed.discard)
                if len(owed) >= _MAX_OWED:
                    await asyncio.wait(owed, return_when=asyncio.FIRST_COMPLETED)
    except OSError:
        return
    finally:
        for task in owed:
            task.cancel()
