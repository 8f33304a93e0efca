"""The way from Python into generated code: one call finds the address of every array, and may run a function."""

import ctypes
import functools
from collections.abc import Callable
from typing import Any

from tapewire.executor.compiler.native.host import this_host
from tapewire.executor.compiler.native.llvm import jit
from tapewire.executor.compiler.native.llvm.ir import Cell, IrFunction, Module, Value
from tapewire.wire.dtypes import INT32, INT64

# The frame's header: where a paused loop goes on, and, in a cache line of its own, what a team of threads shares.
RESUME_AT = 0
# The number that a failed `_Require` reports.
UNMET_AT = 8
NEXT_CHUNK, CHUNKS_DONE, TEAM_STATUS = 64, 72, 80
HEADER_BYTES = 128
# A block needs this many more bytes than its frame, which starts at its first aligned address.
SLACK_BYTES = 64
REFUSED = -1
# How many nanoseconds a function's loops may usually take before they pause.
FUEL = 2_000_000
# Where a Py_buffer has its length.
_VIEW_LENGTH = 16

# (frame, fuel), or for a team (frame, most chunks). It releases the GIL.
Entry = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_int64)
_Enter = ctypes.PYFUNCTYPE(ctypes.c_int64, ctypes.py_object, ctypes.c_int64, ctypes.c_void_p)


def entry_to(code: jit.Code, name: str) -> Any:
    """An `Entry` that keeps its code alive."""
    function = Entry(code.addresses[name])
    function.code = code  # type: ignore[attr-defined]
    return function


def _python(code: IrFunction, returns: str, name: str, *arguments: Value | str) -> str:
    address = ctypes.cast(getattr(ctypes.pythonapi, name), ctypes.c_void_p).value
    return code.call_target(returns, f"inttoptr (i64 {address} to ptr)", *arguments)


def _data(code: IrFunction, position: Value, view: str, unseen_bytes: Cell | None = None) -> Value:
    """An array's address stays good after its view is released, as long as the array lives."""
    item = _python(code, "ptr", "PyTuple_GetItem", "ptr %p0", position)
    status = _python(code, "i32", "PyObject_GetBuffer", f"ptr {item}", f"ptr {view}", "i32 0")
    code.leave_if(Value(code, status, INT32).ne(0), f"i64 {REFUSED}")
    address = code.load(view, INT64)
    if unseen_bytes:
        unseen_bytes.set(unseen_bytes.get() - code.load(code.at(view, _VIEW_LENGTH), INT64))
    _python(code, "void", "PyBuffer_Release", f"ptr {view}")
    return address


@functools.cache
def entrance() -> Callable[[tuple[Any, ...], int, Any], int]:
    """Takes (block, *arrays), the arrays' total bytes, and an `Entry` or None.

    It returns what the function does, or else the frame, and holds the GIL. It runs nothing if the total is
    wrong, when it returns REFUSED, or if an array is not contiguous, when it raises ValueError.
    """
    module = Module(this_host())
    code = IrFunction(module, "enter", "i64", ["ptr", "i64", "ptr"])
    view = code.stack("[32 x i64]")
    start = (_data(code, code.constant(0), view) + (SLACK_BYTES - 1)) & -SLACK_BYTES
    frame = code.assign(f"inttoptr {start} to ptr")
    code.store(code.at(frame, RESUME_AT), code.constant(0))
    count = Value(code, _python(code, "i64", "PyTuple_Size", "ptr %p0"), INT64)
    unseen_bytes = Cell(Value(code, "%p1", INT64))

    def fill_table() -> None:
        with code.loop(1, count) as position:
            code.store(code.at(frame, position * 8 + (HEADER_BYTES - 8)), _data(code, position, view, unseen_bytes))

    code.either(count > 1, fill_table, None)
    code.leave_if(unseen_bytes.get().ne(0), f"i64 {REFUSED}")
    code.leave_if(code.value("ptrtoint ptr %p2 to i64", INT64).eq(0), start)
    code.emit(f"ret i64 {code.assign(f'call i64 %p2(ptr {frame}, i64 {FUEL})')}")
    loaded = jit.load(module.text(), ["enter"], module.host)
    enter = _Enter(loaded.addresses["enter"])
    enter.code = loaded  # type: ignore[attr-defined]
    return enter
