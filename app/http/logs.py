"""Logs as JSON lines, in which a caller's text can only ever be the value of a field."""

import contextlib
import json
import logging
import queue
import sys
import threading
from collections.abc import Iterator
from contextvars import ContextVar
from datetime import UTC, datetime

# Holds the id while the request lasts. A context's task inherits this from the request that made it, and outlives that.
REQUEST_ID: ContextVar[list[str] | None] = ContextVar("request_id", default=None)

_MAX_WAITING_LINES = 10_000
_FLUSH_S = 2.0


class JsonLines(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "message": record.getMessage(),
        }
        if held := REQUEST_ID.get():
            line["request_id"] = held[0]
        line |= getattr(record, "fields", {})
        if record.exc_info:
            line["traceback"] = self.formatException(record.exc_info)
        return json.dumps(line)


class _Background(logging.Handler):
    """Writes from a thread, so that a log pipe that nobody reads costs lines and never stops the service."""

    def __init__(self) -> None:
        super().__init__()
        self._lines: queue.SimpleQueue[str | None] = queue.SimpleQueue()
        self._writer = threading.Thread(target=self._write, name="tapewire-log", daemon=True)
        self._writer.start()

    def emit(self, record: logging.LogRecord) -> None:
        if self._lines.qsize() < _MAX_WAITING_LINES:
            self._lines.put(self.format(record))

    def finish(self) -> None:
        self._lines.put(None)
        self._writer.join(_FLUSH_S)

    def _write(self) -> None:
        # Unbuffered, because the interpreter cannot exit while a blocked thread holds a buffer's lock.
        with open(sys.stderr.fileno(), "wb", buffering=0, closefd=False) as stream:
            while (line := self._lines.get()) is not None:
                with contextlib.suppress(OSError):
                    stream.write(line.encode() + b"\n")


@contextlib.contextmanager
def logging_to_stderr() -> Iterator[None]:
    handler = _Background()
    handler.setFormatter(JsonLines())
    logging.getLogger().addHandler(handler)
    logging.getLogger("tapewire").setLevel(logging.INFO)
    logging.getLogger("uvicorn.error").setLevel(logging.WARNING)
    logging.captureWarnings(True)
    try:
        yield
    finally:
        logging.getLogger().removeHandler(handler)
        handler.finish()
