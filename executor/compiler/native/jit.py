"""Turns IR into machine code. Equal modules share their code, and it is freed with its last user."""

import hashlib
import queue
import threading
import weakref
from collections.abc import Sequence
from typing import Any

from tapewire.executor.compiler.native.host import Host
from tapewire.executor.compiler.native.pacing import NotCompiledError

# In lines of IR, to which both LLVM's time and the size of the code are about proportional.
MAX_MODULE_LINES = 250_000
MAX_LIVE_LINES = 8_000_000
# What an engine holds even for no code at all.
_ENGINE_LINES = 4_000

# Held while LLVM works, so that the process does not end under it.
working = threading.RLock()
_live: "weakref.WeakValueDictionary[bytes, Code]" = weakref.WeakValueDictionary()
# llvmlite has one lock for all calls. Freeing code on the event loop would wait there for a compilation.
_unused: queue.SimpleQueue[tuple[Any, ...]] = queue.SimpleQueue()


class NoRoomError(NotCompiledError):
    """There may be room once other plans have gone."""


class Code:
    def __init__(self, addresses: dict[str, int], lines: int) -> None:
        self.addresses = addresses
        self.lines = lines


def live_lines() -> int:
    with working:
        return sum(code.lines for code in _live.values())


def free_unused() -> None:
    with working:
        while not _unused.empty():
            for resource in _unused.get():
                resource.close()


def load(text: str, names: Sequence[str], host: Host) -> Code:
    key = hashlib.sha256(f"{host}{text}".encode()).digest()
    with working:
        free_unused()
        code = _live.get(key)
        if code is None:
            lines = text.count("\n")
            if lines > MAX_MODULE_LINES:
                raise NotCompiledError("the code would be too long")
            if live_lines() + lines > MAX_LIVE_LINES:
                raise NoRoomError("there is too much native code already")
            code = _live[key] = _compile(text, names, host, lines + _ENGINE_LINES)
        return code


def optimised(text: str, host: Host) -> tuple[Any, Any, Any]:
    """The module, its context and its target machine. The IR is vectorised already, so few passes are run."""
    import llvmlite.binding as llvm

    target = llvm.Target.from_triple(host.triple)
    machine = target.create_target_machine(host.cpu, host.features, opt=2, jit=True)
    context = llvm.create_context()
    module = llvm.parse_assembly(text, context)
    module.triple, module.data_layout = host.triple, str(machine.target_data)
    module.verify()
    with llvm.create_pipeline_tuning_options(1) as options, llvm.create_pass_builder(machine, options) as builder:
        passes = llvm.create_new_module_pass_manager()
        passes.add_always_inliner_pass()
        passes.add_sroa_pass()
        passes.run(module, builder)
        passes.close()
    return module, context, machine


def _compile(text: str, names: Sequence[str], host: Host, lines: int) -> Code:
    import llvmlite.binding as llvm

    llvm.check_jit_execution()
    module, context, machine = optimised(text, host)
    engine = llvm.create_mcjit_compiler(module, machine)
    engine.finalize_object()
    code = Code({name: engine.get_function_address(name) for name in names}, lines)
    # The engine keeps the machine code; the IR is many times larger, and no longer needed.
    engine.remove_module(module)
    module.close()
    weakref.finalize(code, _unused.put, (engine, context)).atexit = False
    return code
