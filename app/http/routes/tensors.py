"""The routes that take and give tensors, as JSON or as files."""

import dataclasses
import re
from collections import Counter

from fastapi import APIRouter, Request, Response

from tapewire.app.concurrency import off_loop
from tapewire.app.contexts.state import ContextState
from tapewire.app.http.dependencies import ActorDep, QueryDep
from tapewire.app.http.requests import QueryOptions, accepted_type, media_type_of, read_file
from tapewire.app.http.responses import JSON, chunked_response, json_response
from tapewire.app.http.routes.commands import add_command, execute
from tapewire.app.http.routing import CONTEXT, ApiRoute, QueryParameters, RouteSpec
from tapewire.app.storage.loading import load
from tapewire.app.storage.reading import Contents
from tapewire.executor.runtime.handles import ResourceVariable
from tapewire.frontends.formula.syntax import CONSTANTS
from tapewire.wire import commands, npy, replies
from tapewire.wire.csv import writing as csv_writing
from tapewire.wire.csv.names import ColumnName, column_names
from tapewire.wire.csv.numbers import DECIMAL_MARKS
from tapewire.wire.csv.reading import Table, read_csv
from tapewire.wire.csv.sample import MISSING_CHOICES, TEXT_CHOICES, CsvOptions
from tapewire.wire.csv.text import SEPARATORS
from tapewire.wire.dtypes import DTYPES, DType, dtype_named
from tapewire.wire.errors import InvalidArgumentError, shown
from tapewire.wire.ids import id_for
from tapewire.wire.pauses import paced

CSV = csv_writing.MEDIA_TYPE
# Browsers on Windows call a .csv file by Excel's type.
_CSV_TYPES = (CSV, "application/csv", "text/tab-separated-values", "text/plain", "application/vnd.ms-excel")
_INLINE_BYTES = 64 << 10

_DTYPE: QueryParameters = {
    "dtype": ("The dtype to store. Values that do not fit it are refused.", {"enum": list(DTYPES)})
}
_LINE = {"type": "integer", "minimum": 1}
_CSV_QUERY: QueryParameters = {
    "separator": ("What splits a CSV's cells, if the file leaves it unclear.", {"enum": list(SEPARATORS)}),
    "decimal": ("A CSV's decimal mark. The other mark then splits thousands.", {"enum": list(DECIMAL_MARKS)}),
    "header_line": ("The line of a CSV's header, counted from 1; 0 if it has none.", _LINE | {"minimum": 0}),
    "first_line": ("The line of a CSV's first row of numbers.", _LINE),
    "last_line": ("The last line of a CSV to read.", _LINE),
    "row_names": ("Whether a CSV's first column names its rows, and is left out.", {"type": "boolean"}),
    "columns": ("The CSV's columns to read, split by commas: headings, or positions from 1.", {"type": "string"}),
    "missing": (
        "Whether a CSV's holes are refused, read as NaN, or their rows left out.",
        {"enum": [*MISSING_CHOICES]},
    ),
}
_TENSOR_QUERY: QueryParameters = {
    **_DTYPE,
    "variable": ("Whether to make a variable.", {"type": "boolean"}),
    "trainable": ("Whether tapes watch the variable by themselves.", {"type": "boolean"}),
    **_CSV_QUERY,
}
_COLUMNS_QUERY: QueryParameters = {
    **_DTYPE,
    "ids": ("An id for each column, split by commas, in place of its heading.", {"type": "string"}),
    "text": ("Whether a column of text is left out, or stored as whole numbers.", {"enum": list(TEXT_CHOICES)}),
    **_CSV_QUERY,
}
_LIST_QUERY: QueryParameters = {"id": ("Lists only the tensor with this id.", {"type": "string"})}
_TABLE = "time,height\n0,1.5\n1,2.5\n"

router = APIRouter(prefix=CONTEXT, tags=["Tensors"], route_class=ApiRoute)
add_command(
    router, "POST", "/tensors", "create_tensor", commands.Tensor, replies.TensorInfo, {"id": "x", "value": [1, 2]}
)
add_command(router, "DELETE", "/tensors/{id}", "release_tensor", commands.Release, replies.Done)


@router.get("/tensors/{id}", openapi_extra=RouteSpec(replies.TensorInfo, gives=[npy.MEDIA_TYPE, CSV]))
async def read_tensor(request: Request, id: str) -> Response:
    """Waits for a tensor and answers its value, in the form that `Accept` chooses."""
    media_type = accepted_type(request, JSON, npy.MEDIA_TYPE, CSV)
    (fetched,) = (await execute(request, [commands.Read(id=id)])).results
    if media_type == JSON:
        return json_response(request, fetched)
    if media_type == CSV:
        return chunked_response(request, csv_writing.csv_chunks(fetched.array), f"{CSV}; charset=utf-8")
    length = len(npy.npy_header(fetched.array)) + fetched.array.nbytes
    return chunked_response(request, npy.npy_chunks(fetched.array), media_type, headers={"content-length": str(length)})


@router.get("/tensors", openapi_extra=RouteSpec(replies.TensorList, query=_LIST_QUERY))
async def list_tensors(request: Request, actor: ActorDep, query: QueryDep) -> Response:
    """Lists a context's tensors and variables by id, without waiting for their values."""
    scope, only = query.get("scope"), query.get("id")
    return json_response(request, await actor.call(lambda context: context.list_tensors(scope, only)))


@router.put(
    "/tensors/{id}",
    openapi_extra=RouteSpec(replies.Uploaded, example=_TABLE, takes=[CSV, npy.MEDIA_TYPE], query=_TENSOR_QUERY),
)
async def upload_tensor(request: Request, id: str, actor: ActorDep, query: QueryDep) -> Response:
    """Stores a file as a tensor or a variable. A CSV gives a matrix."""
    with actor.in_use():
        name, dtype, limit = commands.check_id(id), _dtype(query), actor.context.ledger.limit
        command = commands.Tensor(
            id=name, variable=query.flag("variable"), trainable=query.flag("trainable", True), part=0
        )
        options, data, report = _csv_options(query), await read_file(request), None
        if media_type_of(request) == npy.MEDIA_TYPE or npy.is_npy(data):
            if options != CsvOptions():
                raise InvalidArgumentError(f"?{min(_CSV_QUERY.keys() & query)}= is for CSV, but .npy came.")
            file = npy.NpyFile(data, dtype, limit)
            array = file.array() if len(data) < _INLINE_BYTES else await off_loop(file.array)
        else:
            _require_csv(request, f"{npy.MEDIA_TYPE} or {CSV}")
            table = await off_loop(read_csv, data, options, dtype, limit)
            array, report = await off_loop(table.matrix), table.report
            del table
        (info,) = (await execute(request, [command], [array])).results
    return json_response(request, replies.Uploaded(info.id, info.dtype, info.shape, report))


@router.put("/columns", openapi_extra=RouteSpec(replies.Columns, example=_TABLE, takes=[CSV], query=_COLUMNS_QUERY))
async def upload_columns(request: Request, actor: ActorDep, query: QueryDep) -> Response:
    """Stores each column of a CSV as a vector named by its heading, all or nothing."""
    with actor.in_use():
        options, dtype, ids = _csv_options(query), _dtype(query), _list(query, "ids")
        data = await read_file(request)
        _require_csv(request, CSV)
        text = query.choice("text", *TEXT_CHOICES)
        if ids is not None and "text" not in query:
            text = "refuse"  # ids go by position, so no column may be left out unasked
        options = dataclasses.replace(options, text=text, needs_header=ids is None)
        table = await off_loop(read_csv, data, options, dtype, actor.context.ledger.limit)
        actor.context.settings.require("max_batch_commands", len(table.levels), "columns")
        names = await off_loop(_names, table, ids)
        contents = Contents.of_arrays(dict(zip((n.id for n in names), await off_loop(table.columns), strict=True)))
        table.pieces.clear()

        def store(context: ContextState) -> list[replies.Column]:
            scope = query.get("scope")
            stored = load(contents, context, scope, assign=False).tensors
            header = table.report.header
            return [
                replies.Column(
                    id=info.id,
                    dtype=info.dtype,
                    shape=info.shape,
                    name=_bind_name(context, scope, names[i]),
                    heading=header[i] if header else None,
                    unit=table.units[i],
                    levels=table.levels[i],
                )
                for i, info in enumerate(paced(stored))
            ]

        columns = await actor.call(store)
    return json_response(request, replies.Columns(columns, table.report))


def _names(table: Table, ids: list[str] | None) -> list[ColumnName]:
    count = len(table.levels)
    if ids is None:
        if table.report.header is None:
            raise InvalidArgumentError(
                "the file has no header; name the columns with ?ids=. If it does have one, "
                f"give ?header_line={table.likeliest_header_line}."
            )
        return column_names(table.report.header, CONSTANTS)
    if len(ids) != count or max(Counter(map(commands.check_id, ids)).values()) > 1:
        raise InvalidArgumentError(f"?ids= must hold {count} different ids, one a column, but is {shown(ids)}.")
    return [ColumnName(name, name) for name in ids]


def _bind_name(context: ContextState, scope: str | None, column: ColumnName) -> str:
    """Gives a stored column its name as a second id, and returns what a formula can call it."""
    second_id = id_for(column.name)
    if isinstance(context.root.interpreter.names.by_id.get(second_id), ResourceVariable):
        return column.id
    if second_id != column.id and scope != "once":
        names = context.scope(scope).interpreter.names
        names.bind(second_id, names.tensor(column.id))
    return column.name


def _require_csv(request: Request, wanted: str) -> None:
    """Never guessed: `curl -d`, which sends a form's type, also drops a file's line ends."""
    if media_type_of(request) not in _CSV_TYPES:
        raise InvalidArgumentError(
            f"an upload must be {wanted}, but its Content-Type is {shown(media_type_of(request))}. "
            "With curl, give that header and --data-binary."
        )


def _dtype(query: QueryOptions) -> DType | None:
    return dtype_named(query["dtype"]) if "dtype" in query else None


def _csv_options(query: QueryOptions) -> CsvOptions:
    return CsvOptions(
        separator=SEPARATORS[query.choice("separator", *SEPARATORS)] if "separator" in query else None,
        decimal=DECIMAL_MARKS[query.choice("decimal", *DECIMAL_MARKS)] if "decimal" in query else None,
        header_line=_line(query, "header_line", 0),
        first_line=_line(query, "first_line", 1),
        last_line=_line(query, "last_line", 1),
        row_names=query.flag("row_names") if "row_names" in query else None,
        columns=_list(query, "columns"),
        missing=query.choice("missing", *MISSING_CHOICES),
    )


def _line(query: QueryOptions, name: str, lowest: int) -> int | None:
    text = query.get(name)
    if text is not None and not (re.fullmatch("[0-9]{1,18}", text) and int(text) >= lowest):
        raise InvalidArgumentError(f"?{name}= must be a whole number from {lowest} up, not {shown(text)}.")
    return None if text is None else int(text)


def _list(query: QueryOptions, name: str) -> list[str] | None:
    return [item.strip() for item in query[name].split(",")] if name in query else None
