"""Log lines with named fields, as text or JSON. No key, prompt or answer goes into one."""

import json
import logging
import traceback
from datetime import UTC, datetime

from sqlalchemy.exc import DBAPIError

from ..settings import Settings

_STANDARD = {*vars(logging.makeLogRecord({})), "message", "asctime", "color_message", "data"}


def configure(settings: Settings) -> None:
    """Whatever a call passes as `extra` becomes a field of its line."""
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter(as_json=settings.log_format == "json"))
    logging.basicConfig(
        level=logging.WARNING, handlers=[handler], force=True
    )  # libraries log URLs below that
    logging.getLogger("batchyard").setLevel(settings.log_level)


def reason(error: BaseException) -> str:
    """One line on why a database or a broker could not be used."""
    cause = error.orig if isinstance(error, DBAPIError) else error
    return f"{type(cause).__name__}: {cause}".splitlines()[0]


def origin(error: BaseException) -> str:
    """Where an unexpected exception came from, without its message, which may quote a prompt."""
    return "".join(traceback.format_tb(error.__traceback__)) + type(error).__name__


class _Formatter(logging.Formatter):
    def __init__(self, *, as_json: bool) -> None:
        super().__init__()
        self._as_json = as_json

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        fields = {name: value for name, value in vars(record).items() if name not in _STANDARD}
        trace = self.formatException(record.exc_info) if record.exc_info else None
        if self._as_json:
            head = {
                "time": time,
                "level": record.levelname,
                "logger": record.name,
                "message": record.getMessage(),
            }
            return json.dumps(head | fields | ({"exception": trace} if trace else {}), default=str)
        pairs = "".join(f" {name}={json.dumps(value, default=str)}" for name, value in fields.items())
        line = f"{time} {record.levelname} {record.getMessage()}{pairs}"
        return f"{line}\n{trace}" if trace else line
