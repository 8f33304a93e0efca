"""Turns IR into machine code. Equal modules share their code, and it is freed with its last user."""

import contextlib
import functools
import hashlib
import queue
import threading
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from tapewire.executor.compiler.native.host import TargetCpu
from tapewire.executor.compiler.native.pacing import NotCompiledError

# In lines of IR, to which both LLVM's time and the size of the code are about proportional.
MAX_MODULE_LINES = 250_000
MAX_LIVE_LINES = 4_000_000
# What an engine holds even for no code at all.
_ENGINE_LINES = 4_000
# A draft gives most values a place of their own on the stack.
_MAX_DRAFT_LINES = 20_000

_working = threading.RLock()
_live: "weakref.WeakValueDictionary[tuple[bytes, bool], Code]" = weakref.WeakValueDictionary()
# llvmlite has one lock for all calls. Freeing code on the event loop would wait there for a compilation.
_unused: queue.SimpleQueue[Any] = queue.SimpleQueue()


class NoRoomError(NotCompiledError):
    """There may be room once other plans have gone."""


@dataclass(eq=False)
class Code:
    """The addresses of a loaded module's functions, which are good as long as this object lives."""

    addresses: dict[str, int]
    lines: int
    is_draft: bool


def live_lines() -> int:
    with _working:
        return sum(code.lines for code in _live.values())


def free_unused() -> None:
    with _working:
        while not _unused.empty():
            _unused.get().close()


def load(text: str, names: Sequence[str], host: TargetCpu, draft: bool = False) -> Code:
    """With `draft`, it may give code that is made several times sooner, computes the same, and runs slower."""
    digest, lines = hashlib.sha256(f"{host}{text}".encode()).digest(), text.count("\n")
    with _working:
        free_unused()
        draft = draft and lines <= _MAX_DRAFT_LINES and (digest, False) not in _live
        code = _live.get((digest, draft))
        if code is None:
            if lines > MAX_MODULE_LINES:
                raise NotCompiledError("the code would be too long")
            if live_lines() + lines > MAX_LIVE_LINES:
                raise NoRoomError("there is too much native code already")
            code = _live[digest, draft] = _compile(text, names, host, lines + _ENGINE_LINES, draft)
        return code


def _new_machine(host: TargetCpu, level: int = 2) -> Any:
    import llvmlite.binding as llvm

    return llvm.Target.from_triple(host.triple).create_target_machine(host.cpu, host.features, opt=level, jit=True)


# One that has generated code holds most of a megabyte of tables, so no engine's own is used for that.
machine_for = functools.cache(_new_machine)


@contextlib.contextmanager
def optimised(text: str, host: TargetCpu) -> Iterator[Any]:
    """LLVM's module. The IR is vectorised already, so few passes are run."""
    import llvmlite.binding as llvm

    machine = machine_for(host)
    with llvm.create_context() as context, llvm.parse_assembly(text, context) as module:
        module.triple, module.data_layout = host.triple, str(machine.target_data)
        module.verify()
        with (
            llvm.create_pipeline_tuning_options(1) as options,
            llvm.create_pass_builder(machine, options) as builder,
            llvm.create_new_module_pass_manager() as passes,
        ):
            passes.add_always_inliner_pass()
            passes.add_sroa_pass()
            passes.run(module, builder)
        yield module


def _compile(text: str, names: Sequence[str], host: TargetCpu, lines: int, draft: bool) -> Code:
    import llvmlite.binding as llvm

    llvm.check_jit_execution()
    with optimised(text, host) as module:
        compiled = (machine_for(host, 0) if draft else machine_for(host)).emit_object(module)
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _new_machine(host))
    engine.add_object_file(llvm.ObjectFileRef.from_data(compiled))
    engine.finalize_object()
    code = Code({name: engine.get_function_address(name) for name in names}, lines, draft)
    weakref.finalize(code, _unused.put, engine).atexit = False
    return code
