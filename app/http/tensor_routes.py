"""The routes that take and give a tensor as a file."""

from tapewire.app.http.command_routes import actor_of, answered
from tapewire.app.http.exchange import JSON, Exchange
from tapewire.app.http.routing import CONTEXT, route
from tapewire.wire import commands, npy, replies
from tapewire.wire.dtypes import DTYPES, dtype_named
from tapewire.wire.errors import InvalidArgumentError, shown


@route("GET", f"{CONTEXT}/tensors/{{id}}", reply=replies.TensorInfo, gives=[npy.MEDIA_TYPE])
async def read_tensor(exchange: Exchange) -> None:
    """Waits for a tensor and answers its value, in the form that `Accept` chooses."""
    media_type = exchange.accepted_type(JSON, npy.MEDIA_TYPE)
    async with answered(exchange, commands.Read(id=exchange.path["id"])) as fetched:
        if media_type == JSON:
            await exchange.reply(fetched)
        else:
            length = len(npy.npy_header(fetched.array)) + fetched.array.nbytes
            await exchange.send(npy.npy_chunks(fetched.array), media_type, content_length=str(length))


@route(
    "PUT",
    f"{CONTEXT}/tensors/{{id}}",
    reply=replies.TensorInfo,
    takes=[npy.MEDIA_TYPE],
    own_query={
        "dtype": ("The dtype to store. Values that do not fit it are refused.", {"enum": list(DTYPES)}),
        "variable": ("Whether to make a variable.", {"type": "boolean"}),
        "trainable": ("Whether tapes watch the variable by themselves.", {"type": "boolean"}),
    },
)
async def upload_tensor(exchange: Exchange) -> None:
    """Stores a file as a tensor or a variable."""
    actor_of(exchange)
    dtype = dtype_named(exchange.query["dtype"]) if "dtype" in exchange.query else None
    name = commands.check_id(exchange.path["id"])
    command = commands.Tensor(
        id=name, variable=exchange.flag("variable"), trainable=exchange.flag("trainable", True), part=0
    )
    media_type = (exchange.header(b"content-type") or "").partition(";")[0].strip().lower()
    data = await exchange.file()
    if media_type != npy.MEDIA_TYPE and bytes(data[:6]) != b"\x93NUMPY":
        raise InvalidArgumentError(f"an upload must be {npy.MEDIA_TYPE}, but its content type is {shown(media_type)}.")
    async with answered(exchange, command, [npy.read_npy(data, dtype)]) as result:
        await exchange.reply(result)
