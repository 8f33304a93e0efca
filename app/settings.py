"""The service's settings. Each field is a flag of `tapewire serve` and a TAPEWIRE_ variable."""

import functools
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tapewire.app.machine import available_cpus, available_memory
from tapewire.executor.compiler.policy import Mode
from tapewire.wire.errors import ResourceExhaustedError
from tapewire.wire.limits import LIMITS

# A process peaks under 1.25 times its memory limit, plus this for the interpreter and its libraries.
_BASE_BYTES = 250_000_000
_LEAST_MEMORY_LIMIT = 16 << 20


def memory_limit_within(size: int) -> int:
    """The memory limit that refuses work before the whole process takes `size` bytes."""
    return max(_LEAST_MEMORY_LIMIT, min(size * 3 // 4, (size - _BASE_BYTES) * 4 // 5))


def default_memory_limit() -> int:
    return memory_limit_within(available_memory())


def flag_of(setting: str) -> str:
    return "--" + setting.replace("_", "-")


# The groups of `--help`. `GET /v1/limits` publishes the last two.
SERVING, ACCESS, CAPS, TIMES = "serving", "access", "caps", "times, in seconds"


def _setting(default: Any, help: str, group: str = CAPS, shown_as: str = "N", secret: bool = False) -> Any:
    kind = "default_factory" if callable(default) else "default"
    return field(metadata={"help": help, "group": group, "shown_as": shown_as}, repr=not secret, **{kind: default})


@dataclass(frozen=True)
class Settings:
    host: str = _setting("127.0.0.1", "the address to listen on; any but loopback needs a key", SERVING, "ADDRESS")
    port: int = _setting(8000, "the port to listen on; 0 takes a free one", SERVING)
    threads: int = _setting(available_cpus, "kernel threads; by default the CPUs this process may use", SERVING)
    compile: Mode = _setting("hot", "which plans become native code, and so run faster", SERVING)  # noqa: RUF009
    data_dir: str = _setting("", "a path or fsspec URL for saves, models and durable contexts", SERVING, "PATH")
    model: tuple[str, ...] = _setting((), "a .safetensors or .onnx model to serve under its file name", SERVING, "FILE")
    workers: int = _setting(0, "start a local cluster of this many worker processes, which share --threads", SERVING)
    scheduler: str = _setting("", "keep the contexts on the Dask cluster that has this scheduler", SERVING, "ADDRESS")
    log_requests: bool = _setting(False, "log every request, and not only those that fail", SERVING)

    api_key: tuple[str, ...] = _setting((), "a bearer key, which sees only its own data", ACCESS, "KEY", secret=True)
    allow_keyless: bool = _setting(False, "serve beyond loopback with no key, to anyone who can connect", ACCESS)
    allow_origin: tuple[str, ...] = _setting((), "a web origin whose pages may call, or *", ACCESS, "ORIGIN")
    allow_host: tuple[str, ...] = _setting((), "a name by which the service may be reached, or *", ACCESS, "NAME")
    tls_cert: str = _setting("", "a PEM certificate chain, to serve HTTPS", ACCESS, "FILE")
    tls_key: str = _setting("", "its PEM private key, unless --tls-cert holds that too", ACCESS, "FILE")

    memory_limit: int = _setting(default_memory_limit, "bytes of tensors and bodies in all; by default 3/4 of memory")
    max_body_bytes: int = _setting(2 << 30, "the largest request body or WebSocket message")
    max_header_bytes: int = _setting(65_536, "the largest URL and headers of a request")
    max_connections: int = _setting(8192, "open connections; more get 429")
    max_requests: int = _setting(4096, "requests that one key may have in flight; more get 429")
    max_idempotency_bytes: int = _setting(64 << 20, "answers kept for retries: per key, and per context's streams")
    max_mailbox: int = _setting(1024, "requests that may wait for one context; more get 429")
    max_queued_ops: int = _setting(100_000, "ops queued in one context before further requests wait")
    max_contexts: int = _setting(1024, "contexts that one key may have")
    max_replicas: int = _setting(64, "replicas in one context")
    max_scopes: int = _setting(4096, "scopes in one context")
    max_tapes: int = _setting(1024, "tapes in one scope")
    max_functions: int = _setting(4096, "functions in one context")
    max_models: int = _setting(256, "models that one key may have")
    max_saves: int = _setting(100_000, "saves that one key may have")
    max_saved_bytes: int = _setting(1 << 40, "bytes of saves and models that one key may have under --data-dir")
    max_batch_commands: int = _setting(1_000_000, "commands in one batch or function body")
    max_formula_length: int = _setting(262_144, "characters in one formula")
    max_rank: int = _setting(LIMITS.rank, "axes of a tensor, at most 64")
    max_nesting: int = _setting(LIMITS.nesting, "levels of nesting in JSON and in formulas")

    context_ttl_s: float = _setting(3600.0, "idleness after which a context without its own ttl_s ends", TIMES)
    scope_ttl_s: float = _setting(600.0, "idleness after which a scope is released", TIMES)
    idempotency_ttl_s: float = _setting(3600.0, "how long an Idempotency-Key is remembered", TIMES)
    stall_timeout_s: float = _setting(30.0, "how long a caller may stall while it sends or reads", TIMES)
    shutdown_timeout_s: float = _setting(5.0, "how long requests in flight may go on after SIGTERM", TIMES)

    @functools.cached_property
    def model_names(self) -> list[str]:
        return [Path(path).stem for path in self.model]

    def url(self, port: int) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"{'https' if self.tls_cert else 'http'}://{host}:{port}"

    def require(self, limit: str, count: int, what: str, status: int = 413) -> None:
        """Refuses a `count` of `what` past the setting named `limit`."""
        if count > (allowed := getattr(self, limit)):
            flag = flag_of(limit)
            raise ResourceExhaustedError(f"{count} {what} would be past {flag}, which is {allowed}.", status=status)
