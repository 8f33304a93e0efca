"""The service's settings. Each field is a flag of `tapewire serve` and a TAPEWIRE_ variable."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tapewire.executor.runner import available_cpus
from tapewire.wire.errors import ResourceExhaustedError
from tapewire.wire.limits import LIMITS


def default_memory_limit() -> int:
    """Three quarters of what the cgroup, or else the machine, allows."""
    sizes = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if hasattr(os, "sysconf") else 8 << 30]
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        try:
            sizes.append(int((Path("/sys/fs/cgroup") / name).read_text()))
        except (OSError, ValueError):  # no such file, or "max"
            continue
    return min(sizes) * 3 // 4


def _setting(default: Any, help: str) -> Any:
    kind = "default_factory" if callable(default) else "default"
    return field(metadata={"help": help}, **{kind: default})


@dataclass(frozen=True)
class Settings:
    host: str = _setting("127.0.0.1", "the address to listen on")
    port: int = _setting(8000, "the port to listen on")
    threads: int = _setting(available_cpus, "kernel threads; by default the CPUs this process may use")
    memory_limit: int = _setting(default_memory_limit, "bytes of tensors in all; by default 3/4 of memory")
    max_body_bytes: int = _setting(2 << 30, "the largest request body")
    max_mailbox: int = _setting(1024, "requests that may wait for one context; more get 429")
    max_queued_ops: int = _setting(100_000, "ops queued in one context before further requests wait")
    max_contexts: int = _setting(1024, "contexts that one key may have")
    max_scopes: int = _setting(4096, "scopes in one context")
    max_tapes: int = _setting(1024, "tapes in one scope")
    max_functions: int = _setting(4096, "functions in one context")
    max_batch_commands: int = _setting(1_000_000, "commands in one batch or function body")
    max_formula_length: int = _setting(262_144, "characters in one formula")
    max_rank: int = _setting(LIMITS.rank, "axes of a tensor, at most 64")
    max_nesting: int = _setting(LIMITS.nesting, "levels of nesting in JSON and in formulas")
    compile: str = _setting("hot", "which plans become native code: hot, always (before a first call) or never")
    data_dir: str = _setting("", "a path or fsspec URL for saves and durable contexts")
    context_ttl_s: float = _setting(3600.0, "idle seconds after which a context without its own ttl_s ends")
    scope_ttl_s: float = _setting(600.0, "idle seconds after which a scope is released")

    def require(self, limit: str, count: int, what: str, status: int = 413) -> None:
        """Refuses a `count` of `what` past the setting named `limit`."""
        if count > (allowed := getattr(self, limit)):
            flag = "--" + limit.replace("_", "-")
            raise ResourceExhaustedError(f"{count} {what} would be past {flag}, which is {allowed}.", status=status)
