"""Decodes a long JSON body a run at a time, so that it neither holds the event loop nor takes memory unseen.

The data of a `tensor` command, or of an input of an op or of `/grad`, goes straight into an array, and never
exists whole as Python objects.
"""

import base64
import codecs
import contextlib
import math
import re
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import msgspec
import numpy as np

from tapewire.wire.commands import Batch, FormulaGrad, Grad, Malformed, Op, Tensor
from tapewire.wire.dtypes import DTYPES, Array, DType, Shape, checked_shape
from tapewire.wire.errors import InvalidArgumentError, located, shown
from tapewire.wire.json.literals import EXACT_INTEGERS, ElementError, read_bytes, read_value
from tapewire.wire.json.outline import WINDOW, Atom, Items, JsonRun, Members, Node, Outliner
from tapewire.wire.json.parsing import as_command, from_document, loose_json, parse
from tapewire.wire.pauses import in_runs, pause

T = TypeVar("T")

_COPIED_AT_ONCE = 1 << 17
_LONGEST_ESCAPE = len("\\u0000")
# Upper bounds on what Python takes for an item, a list, an object and a string, beside their text.
_OBJECT_BYTES = {b",": 40, b"[": 128, b"{": 280, b'"': 32}


def decoded_bytes(text: bytes) -> int:
    """About the most that JSON can take as Python objects."""
    return len(text) + sum(size * text.count(mark) for mark, size in _OBJECT_BYTES.items() if mark in text)


class LongBody:
    """Reads one long body, with a pause after each run."""

    def __init__(self, text: memoryview, claim: Callable[[int], None], as_parts: bool, window: int = WINDOW) -> None:
        """`claim` is told of memory as it is taken, and may refuse it.

        With `as_parts`, tensors' data goes to `parts`.
        """
        self.parts: list[Array] = []
        self._text = text
        self._claim = claim
        self._as_parts = as_parts
        self._window = window

    def read(self, kind: type[T], path_fields: Mapping[str, str] | None = None) -> T:
        self._to_utf8()
        root = Outliner(self._text, self._window).outline()
        if kind in (Tensor, Op) and isinstance(root, Members):
            command: T = self._command(root, lambda fields: from_document(fields, kind, path_fields))
            return command
        if kind is Batch and isinstance(root, Members):
            return self._batch(root)  # type: ignore[return-value]
        if kind in (FormulaGrad, Grad) and isinstance(root, Members):
            return from_document(self._point(root), kind, path_fields)
        return from_document(self._document(root), kind, path_fields)

    def _point(self, root: Members) -> dict[str, Any]:
        """Its long inputs become arrays here."""
        fields = self._fields(root)
        if isinstance(fields.get("inputs"), Members):
            inputs = self._fields(fields["inputs"])
            for name, value in inputs.items():
                if isinstance(value, Items):
                    with located(f"input {shown(name)}"):
                        inputs[name] = self._from_lists(value, Tensor())
                elif isinstance(value, Members):
                    inputs[name] = self._operand(value)
            fields["inputs"] = self._completed(inputs)
        return self._completed(fields)

    def _to_utf8(self) -> None:
        if bytes(self._text[:2]) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE):
            decoder, text = codecs.getincrementaldecoder("utf-16")("replace"), bytearray()
            for start in range(0, len(self._text), self._window):
                end = start + self._window
                piece = decoder.decode(self._text[start:end], end >= len(self._text)).encode()
                self._claim(len(piece))
                text += piece
                pause()
            self._text = memoryview(text)
        elif bytes(self._text[:3]) == codecs.BOM_UTF8:
            self._text = self._text[3:]

    def _batch(self, root: Members) -> Batch:
        fields = self._fields(root)
        listed = fields.get("commands")
        if not isinstance(listed, Items):
            return from_document(self._completed(fields), Batch)
        batch = from_document(self._completed(fields | {"commands": []}), Batch)
        for piece in listed.pieces:
            if isinstance(piece, JsonRun):
                run = parse(self._claimed(b'{"commands":[%b]}', piece), Batch)
                batch.commands += map(self._checked_part, run.commands)
            elif isinstance(piece, Members):
                batch.commands.append(self._command(piece, as_command, in_batch=True))
            else:
                batch.commands.append(as_command(self._document(piece)))
            pause()
        return batch

    def _command(self, node: Members, convert: Callable[[Any], Any], in_batch: bool = False) -> Any:
        fields = self._fields(node)
        if "op" in fields and isinstance(inputs := fields.get("inputs"), Items):
            fields["inputs"] = self._items(inputs, self._operand)
        value, encoded = fields.get("value"), fields.get("base64")
        name = None
        if fields.get("imag") is not None:
            fields = self._with_arrays(fields)
        elif isinstance(value, Items) and encoded is None:
            name = "value"
        elif isinstance(encoded, Atom) and self._text[encoded.start] == ord('"') and value is None:
            name = "base64"
        if name is not None and self._as_parts:
            command = convert(self._completed(fields | {name: None}))
            if type(command) is Tensor and command.part is None and (command.dtype or name == "value"):
                try:
                    read = self._from_lists if name == "value" else self._from_base64
                    self.parts.append(read(fields[name], command))
                except InvalidArgumentError as error:
                    if not in_batch or isinstance(error, _UnreadableError):
                        raise
                    return Malformed(error)
                return msgspec.structs.replace(command, part=len(self.parts) - 1)
        command = convert(self._completed(fields))
        return self._checked_part(command) if in_batch else command

    def _checked_part(self, command: Any) -> Any:
        """A caller's own `part` would name an array made here, and two tensors would share one buffer."""
        if self._as_parts and type(command) is Tensor and command.part is not None:
            return Malformed(InvalidArgumentError(f"'part' is {command.part}, but 0 binary parts came."))
        return command

    def _fields(self, node: Members) -> dict[str, Any]:
        """The long ones are left as nodes."""
        fields: dict[str, Any] = {}
        for piece in node.pieces:
            if isinstance(piece, JsonRun):
                fields.update(_decoded(self._claimed(b"{%b}", piece), piece))
            else:
                fields[_decoded(self._claimed(b"%b", piece[0]), piece[0])] = piece[1]
            pause()
        return fields

    def _completed(self, fields: dict[str, Any]) -> dict[str, Any]:
        for name, value in fields.items():
            if isinstance(value, Node):
                fields[name] = self._document(value)
        return fields

    def _document(self, node: Node) -> Any:
        if isinstance(node, Atom):
            self._claim(5 * (node.end - node.start))  # one character can make a string take four bytes for each
            return _decoded(bytes(self._text[node.start : node.end]), node)
        if isinstance(node, Members):
            return self._completed(self._fields(node))
        return self._items(node, self._document)

    def _items(self, node: Items, read_long: Callable[[Node], Any]) -> list[Any]:
        items: list[Any] = []
        for piece in node.pieces:
            if isinstance(piece, JsonRun):
                items += _decoded(self._claimed(b"[%b]", piece), piece)
            else:
                items.append(read_long(piece))
            pause()
        return items

    def _operand(self, node: Node) -> Any:
        """Its dtype depends on the other operands, so it stays as lists unless float64 holds it whatever that is."""
        if isinstance(node, Members):
            return self._completed(self._with_arrays(self._fields(node)))
        if isinstance(node, Items):
            with contextlib.suppress(InvalidArgumentError):
                array = self._from_lists(node, Tensor())
                sizes = map(np.abs, in_runs(array.reshape(-1)))
                if not any(((size >= EXACT_INTEGERS) & (size <= 2.0**63)).any() for size in sizes):
                    array.flags.writeable = False  # the command may be kept, and run again
                    return array
        return self._document(node)

    def _with_arrays(self, literal: dict[str, Any]) -> dict[str, Any]:
        return literal | {
            name: self._operand(x) for name in ("value", "imag") if isinstance(x := literal.get(name), Items)
        }

    def _claimed(self, form: bytes, span: JsonRun | Atom) -> bytes:
        text = form % self._text[span.start : span.end]
        self._claim(decoded_bytes(text))
        return text

    def _from_lists(self, node: Items, command: Tensor) -> Array:
        wanted = None if command.shape is None else checked_shape(command.shape)
        numbers = _Numbers(None if command.dtype is None else DTYPES[command.dtype], self._claim)
        shape = checked_shape(self._rows(node, numbers, ""))
        flat = np.frombuffer(numbers.data, numbers.dtype)
        if len(shape) > 1 and command.order == "F":
            raise InvalidArgumentError("'order' applies to flat data with a 'shape', but 'value' is nested.")
        if wanted is None or wanted == shape:
            return flat.reshape(shape)
        if flat.size != math.prod(wanted) or (len(shape) > 1 and flat.size):
            raise InvalidArgumentError(
                f"'shape' {list(wanted)} needs {math.prod(wanted)} values in a flat list, "
                f"but 'value' has the shape {list(shape)}."
            )
        return self._by_rows(flat.reshape(wanted, order=command.order))

    def _rows(self, node: Items, numbers: "_Numbers", place: str) -> Shape:
        """Adds a list's numbers, and gives its shape."""
        count, row = 0, None
        for piece in node.pieces:
            if isinstance(piece, Items):
                shape = (1, *self._rows(piece, numbers, f"{place}[{count}]"))
            elif isinstance(piece, JsonRun):
                shape = numbers.add(_decoded(b"[%b]" % bytes(self._text[piece.start : piece.end]), piece), place, count)
            else:
                shape = numbers.add([self._document(piece)], place, count)
            if row is not None and shape[1:] != row:
                raise InvalidArgumentError(
                    f"value{place}[{count}] makes the lists ragged: it has the shape {list(shape[1:])}, "
                    f"but the first has {list(row)}."
                )
            count, row = count + shape[0], shape[1:]
            pause()
        if row is None:
            numbers.dtype = numbers.dtype or DTYPES["float64"]
        return (count, *(row or ()))

    def _from_base64(self, node: Atom, command: Tensor) -> Array:
        data, spare, start, last = bytearray(), "", node.start + 1, node.end - 1
        while start < last:
            end = min(start + max(self._window, 2 * _LONGEST_ESCAPE), last)
            if end < last and (escape := bytes(self._text[end - _LONGEST_ESCAPE : end]).rfind(b"\\")) >= 0:
                end -= _LONGEST_ESCAPE - escape
            self._claim(end - start)
            try:
                text = spare + msgspec.json.decode(b'"%b"' % bytes(self._text[start:end])).replace("\n", "").replace(
                    "\r", ""
                )
                # The last group waits for the end, since only it may be padded.
                whole = len(text) if end == last else len(text.partition("=")[0]) // 4 * 4
                if len(text) - whole > 4:
                    raise ValueError("data follows its padding")
                data += base64.b64decode(text[:whole], validate=True)
            except ValueError as error:
                raise InvalidArgumentError(f"'base64' is not valid base64: {error}.") from None
            spare, start = text[whole:], end
            pause()
        shape = None if command.shape is None else checked_shape(command.shape)
        array = read_bytes(memoryview(data), DTYPES[str(command.dtype)], shape)
        return self._by_rows(array.reshape(-1).reshape(array.shape, order=command.order))

    def _by_rows(self, array: Array) -> Array:
        if array.flags.c_contiguous:
            return array
        self._claim(array.nbytes)
        result, longest = np.empty(array.shape, array.dtype), int(np.argmax(array.shape))
        target, source = np.moveaxis(result, longest, 0), np.moveaxis(array, longest, 0)
        step = max(_COPIED_AT_ONCE // source[0].size, 1)
        for start in range(0, len(source), step):
            target[start : start + step] = source[start : start + step]
            pause()
        return result


class _Numbers:
    """A literal's values so far. Each run is read by the same rules as a short literal."""

    def __init__(self, dtype: DType | None, claim: Callable[[int], None]) -> None:
        self.data = bytearray()
        self.dtype = self._declared = dtype
        self._booleans: bool | None = None
        self._claim = claim

    def add(self, items: list[Any], place: str, first_index: int) -> Shape:
        try:
            array = read_value(items, self._declared)
        except ElementError as error:
            raise error.moved(place, first_index) from None
        first: Any = items
        while type(first) in (list, dict) and first:  # JavaScript writes a typed array as an object
            first = first[0 if type(first) is list else "0"]
        if self._booleans not in (None, type(first) is bool) and array.size:
            raise InvalidArgumentError(f"booleans and numbers are mixed at value{place}[{first_index}].")
        self._booleans, self.dtype = type(first) is bool, array.dtype
        self._claim(array.nbytes)
        self.data += array.tobytes()
        return array.shape


class _UnreadableError(InvalidArgumentError):
    """Text that is not JSON, which refuses a whole batch and not only its command."""


def _decoded(text: bytes, span: JsonRun | Atom) -> Any:
    try:
        return loose_json(text)
    except InvalidArgumentError as error:
        cause = re.sub(r"( \(byte \d+\))?\.$", "", error.detail)
        raise _UnreadableError(f"{cause}, between bytes {span.start} and {span.end}.") from None
