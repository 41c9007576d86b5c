"""Log lines with named fields, as text or JSON. No key, prompt or answer goes into one."""

import json
import logging
import traceback
from datetime import UTC, datetime

from structlog.processors import JSONRenderer, format_exc_info
from structlog.stdlib import ExtraAdder, ProcessorFormatter
from structlog.typing import EventDict, WrappedLogger

from ..settings import Settings

# structlog's own; uvicorn's coloured copy of the message; Celery's record of a task, with its arguments.
_NOT_FIELDS = {"event", "_record", "_from_structlog", "stack_info", "color_message", "data"}


def configure(settings: Settings) -> None:
    """Whatever a call passes as `extra` becomes a field of its line."""
    handler = logging.StreamHandler()
    render = JSONRenderer(default=str) if settings.log_format == "json" else _as_text
    handler.setFormatter(ProcessorFormatter(processors=[ExtraAdder(), format_exc_info, _fields, render]))
    # Libraries log URLs below this level.
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.getLogger("batchyard").setLevel(settings.log_level)


def reason(error: BaseException) -> str:
    """One line on why a database or a broker could not be used."""
    from sqlalchemy.exc import DBAPIError  # an engine's process logs too, and starts sooner without it

    cause = error.orig if isinstance(error, DBAPIError) else error
    return f"{type(cause).__name__}: {cause}".splitlines()[0]


def origin(error: BaseException) -> str:
    """Where an unexpected exception came from, without its message, which may quote a prompt."""
    return "".join(traceback.format_tb(error.__traceback__)) + type(error).__name__


def _fields(_logger: WrappedLogger, _method: str, event: EventDict) -> EventDict:
    record: logging.LogRecord = event["_record"]
    head = {
        "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
        "level": record.levelname,
        "logger": record.name,
        "message": event["event"],
    }
    return head | {name: value for name, value in event.items() if name not in _NOT_FIELDS}


def _as_text(_logger: WrappedLogger, _method: str, event: EventDict) -> str:
    head = " ".join(event.pop(name) for name in ("time", "level", "message"))
    del event["logger"]
    trace = event.pop("exception", None)
    line = head + "".join(f" {name}={json.dumps(value, default=str)}" for name, value in event.items())
    return f"{line}\n{trace}" if trace else line
