"""Writes events to standard error, one line each, as text or JSON."""

import json
import logging
import os
import queue
import re
import select
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime

from tunnel.daemon import limits
from tunnel.printable import printable

_BARE = re.compile(r"[\w.:/@\[\]-]+", re.ASCII)
_STANDARD_ERROR = 2


class TextFormat(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        entry = _entry(record)
        words = [str(entry.pop(key)) for key in ("time", "level", "event", "message")]
        words += [f"{key}={_quoted(str(value))}" for key, value in entry.items()]
        return printable(" ".join(words))


class JsonFormat(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return json.dumps(_entry(record))  # ASCII only, so nothing in it acts on a terminal


class LogWriter(logging.Handler):
    """Writes from a thread, so that a stalled journal or pipe never stalls a flow."""

    def __init__(self, descriptor: int = _STANDARD_ERROR) -> None:
        super().__init__()
        self.dropped = 0
        self._descriptor = descriptor
        self._lines: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._write, name="log", daemon=True)
        self._thread.start()

    def configure(self, log_format: str, level: str) -> None:
        self.setFormatter(JsonFormat() if log_format == "json" else TextFormat())
        logging.getLogger("tunnel").setLevel(level.upper())

    def emit(self, record: logging.LogRecord) -> None:
        if self._lines.qsize() >= limits.LOG_BACKLOG_LINES:
            self.dropped += 1
        else:
            self._lines.put(f"{self.format(record)}\n".encode())

    def finish(self) -> None:
        self._lines.put(b"")
        self._thread.join(limits.LOG_FLUSH_SECONDS)

    def _write(self) -> None:
        while line := self._lines.get():
            with suppress(OSError):  # a full disk or a closed pipe costs the line, nothing more
                while line:
                    line = line[os.write(self._descriptor, line) :]


@contextmanager
def logging_to_stderr(log_format: str, level: str) -> Iterator[LogWriter]:
    # Libraries log per packet and quote what strangers send; only our bounded events get out.
    root = logging.getLogger()
    root.addHandler(logging.NullHandler())
    root.setLevel(logging.CRITICAL)
    writer = LogWriter()
    writer.configure(log_format, level)
    logging.getLogger("tunnel").addHandler(writer)
    try:
        yield writer
    finally:
        logging.getLogger("tunnel").removeHandler(writer)
        writer.finish()


def abandon_stalled_stderr() -> None:
    """The error that ends a process is written directly, and must not wait for ever."""
    poller = select.poll()
    poller.register(_STANDARD_ERROR, select.POLLOUT)
    if not poller.poll(limits.LOG_FLUSH_SECONDS * 1000):
        os.dup2(os.open(os.devnull, os.O_WRONLY), _STANDARD_ERROR)


def _entry(record: logging.LogRecord) -> dict[str, object]:
    time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
    entry: dict[str, object] = {
        "time": time.replace("+00:00", "Z"),
        "level": record.levelname.lower(),
        "event": getattr(record, "event", "log"),
        "message": _shortened(record.getMessage()),
    }
    for key, value in getattr(record, "fields", {}).items():
        is_plain = value is None or type(value) in (bool, int, float)
        entry.setdefault(key, value if is_plain else _shortened(str(value)))
    if record.exc_info:
        lines = traceback.format_exception(*record.exc_info)
        entry["traceback"] = "".join(map(_shortened, lines))[-limits.LOG_TRACEBACK_CHARACTERS :]
    return entry


def _shortened(text: str) -> str:
    longest = limits.LOG_VALUE_CHARACTERS
    return text if len(text) <= longest else text[:longest] + "..."


def _quoted(value: str) -> str:
    return value if _BARE.fullmatch(value) else json.dumps(value, ensure_ascii=False)
