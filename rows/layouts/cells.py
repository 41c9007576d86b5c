"""A row's columns as a layout reads them: by lower-case name, and with a record of those that were used."""

import re
from collections.abc import Mapping
from typing import Any

from ...protocol.errors import RequestError
from ...protocol.warnings import Remark
from ..templates import as_text
from ..values import json_in_cell
from .own_results import unwrapped

# CSV has only texts, so it holds a list as JSON. So do Parquet files, where a list's items differ in shape.
_TURN_COLUMNS = frozenset(
    {"messages", "conversations", "conversation", "prompt", "completion", "chosen", "rejected"}
    | {"preferred_output", "non_preferred_output"}
)
_JSON_COLUMNS = frozenset(
    {"responses", "completions", "labels", "history", "documents", "input_ids", "images", "videos", "audios"}
    | {"tools", "functions", "tool_choice", "chat_template_kwargs"}
)
_JSON_START = re.compile(r"\s*[\[{]")
TURNS_AS_TEXT = re.compile(r"""\s*\[\s*\{\s*(["'])(?:role|content|from|value)\1\s*:""")


class Cells:
    def __init__(self, row: Mapping[str, Any], remarks: list[Remark]) -> None:
        self.used: set[str] = set()
        self.remarks = remarks
        self._hold(unwrapped(row))

    def _hold(self, columns: Mapping[str, Any]) -> None:
        self.columns = columns
        self.names: dict[str, str] = {}
        for name in columns:  # a spreadsheet's `Prompt` is `prompt`, unless the row has both
            if (lower := name.lower()) == name or lower not in self.names:
                self.names[lower] = name

    def open(self, name: str) -> None:
        """Makes columns of the fields of the object in this one."""
        fields = {key: value for key, value in self.take(name).items() if value is not None}
        self._hold({**self.columns, **fields})

    def __contains__(self, name: str) -> bool:
        return name in self.names

    def raw(self, name: str) -> Any:
        return self.columns[self.names[name]] if name in self.names else None

    def get(self, name: str) -> Any:
        """None for a cell that is missing, null or blank."""
        if (own_name := self.names.get(name)) is None:
            return None
        value = self.decoded(own_name, self.columns[own_name])
        return None if is_blank(value) else value

    def take(self, name: str) -> Any:
        self.used.add(name)
        return self.get(name)

    def text(self, name: str) -> str:
        value = self.take(name)
        return "" if value is None else as_text(value)

    def quoted(self, *names: str) -> str:
        return " and ".join(f"{self.names.get(name, name)!r:.80}" for name in names)

    def remark(self, code: str, message: str) -> None:
        self.remarks.append(Remark(code, message))

    @staticmethod
    def decoded(name: str, value: Any) -> Any:
        if not (isinstance(value, str) and _JSON_START.match(value)):
            return value
        holds_turns = name.lower() in _TURN_COLUMNS and TURNS_AS_TEXT.match(value)
        if not holds_turns and name.lower() not in _JSON_COLUMNS:
            return value
        try:
            return json_in_cell(value)
        except RequestError:
            if not holds_turns:
                return value
        raise RequestError(
            f"the column {name!r} looks like a list of messages, but is not JSON; pandas writes Python's "
            f'notation into CSV, so save JSONL or Parquet. The `template` "{{{name}}}" sends it as a text',
            code="invalid_input",
            param="template",
        )


def is_blank(value: Any) -> bool:
    if isinstance(value, str):
        return not value or value.isspace()
    return value is None or value in ([], {}) or value != value  # pandas writes a missing cell as NaN


def ambiguous(message: str, param: str) -> RequestError:
    return RequestError(message, code="ambiguous_row", param=param)
