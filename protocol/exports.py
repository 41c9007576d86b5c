"""Result lines as JSONL, or flattened to a table with one line for each answer."""

import array
import base64
import csv
import io
import json
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from .errors import RequestError
from .shapes import Shape, merge
from .spec import JobSpec
from .strict_json import dumps, load_own

CHUNK_BYTES = 1 << 20
MAX_COLUMNS = 2000

Lines = Callable[[], Iterable[bytes]]  # a table reads them twice: for its columns, then for its cells

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
_NUMBER = re.compile(r"[+-]?[0-9]*\.?[0-9]+([eE][+-]?[0-9]+)?")
_COLUMNS_KEY = ',"columns":'
_decode_at = json.JSONDecoder().raw_decode


@dataclass(frozen=True, slots=True)
class Table:
    columns: dict[str, Shape]  # the user's, under their own names
    added: tuple[str, ...]  # ours, which follow
    rows: Iterator[list[Any]]
    column_types: str | None = None  # a Parquet input's schema

    @property
    def header(self) -> list[str]:
        taken = {*self.columns, *self.added}

        def renamed(name: str) -> str:
            while name in taken:
                name = f"input.{name}"
            return name

        return [*(renamed(name) if name in self.added else name for name in self.columns), *self.added]


def table_of_results(lines: Lines, spec: JobSpec, labels: int) -> Table:
    columns = _find_columns(map(_columns_of, lines()))
    outputs = {
        "generation": ("output", "finish_reason"),
        "best_of_n": ("output", "finish_reason", "score"),
        "embedding": ("embedding",),
        "reward": ("score", "logits") if labels > 1 else ("score",),
    }[spec.kind]

    def rows() -> Iterator[list[Any]]:
        for line in lines():
            result = load_own(line)
            cells = [*map(result["columns"].get, columns), result["index"], result["custom_id"]]
            if error := result["error"] or result["response"]["body"].get("error"):
                yield [*cells, None, error["message"], *[None] * len(outputs)]
                continue
            for choice, answer in enumerate(_answers(result["response"]["body"])):
                yield [*cells, choice, None, *map(answer.get, outputs)]

    return Table(columns, ("index", "custom_id", "choice", "error", *outputs), rows(), spec.column_types)


def table_of_objects(lines: Lines) -> Table:
    columns = _find_columns(map(load_own, lines()))
    return Table(columns, (), ([*map(load_own(line).get, columns)] for line in lines()))


def jsonl_chunks(lines: Iterable[bytes]) -> Iterator[bytes]:
    chunk = bytearray()
    for line in lines:
        chunk += line
        chunk += b"\n"
        if len(chunk) >= CHUNK_BYTES:
            yield bytes(chunk)
            chunk.clear()
    yield bytes(chunk)


def csv_chunks(table: Table) -> Iterator[bytes]:
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(map(_csv_cell, table.header))
    for row in table.rows:
        writer.writerow(map(_csv_cell, row))
        if text.tell() >= CHUNK_BYTES:
            yield text.getvalue().encode(errors="backslashreplace")
            text.seek(0)
            text.truncate()
    yield text.getvalue().encode(errors="backslashreplace")


def json_text(value: Any) -> str:
    """For people to read, so without escapes for letters."""
    data = dumps(value)
    return json.dumps(value, ensure_ascii=False, separators=(",", ":")) if b"\\u" in data else data.decode()


def choice_text(choice: dict[str, Any]) -> str:
    """An answer that only calls tools is shown as those calls."""
    if "message" not in choice:
        return str(choice["text"])
    message = choice["message"]
    calls = message.get("tool_calls")
    return message["content"] or (json_text(calls) if calls else "")


def _answers(body: dict[str, Any]) -> list[dict[str, Any]]:
    if "choices" in body:
        return [{**choice, "output": choice_text(choice)} for choice in body["choices"]]
    if "results" in body:  # a ranking, put back in the order of its documents
        return [
            {"score": item["relevance_score"]} for item in sorted(body["results"], key=lambda r: r["index"])
        ]
    if "output" in body:
        return [_response_answer(body)]
    items: list[dict[str, Any]] = body["data"]
    for item in items:
        if isinstance(item.get("embedding"), str):
            item["embedding"] = array.array("f", base64.b64decode(item["embedding"])).tolist()
    return items


def _response_answer(body: dict[str, Any]) -> dict[str, Any]:
    text = "".join(
        part["text"] for item in body["output"] if item["type"] == "message" for part in item["content"]
    )
    calls = [item for item in body["output"] if item["type"] == "function_call"]
    reason = "length" if body["status"] == "incomplete" else "tool_calls" if calls else "stop"
    return {
        "output": text or (json_text(calls) if calls else ""),
        "finish_reason": reason,
    }


def _columns_of(line: bytes) -> Any:
    """Reads no further than the columns. Only strings come before them, and a string has no bare quote."""
    text = line.decode()
    return _decode_at(text, text.index(_COLUMNS_KEY) + len(_COLUMNS_KEY))[0]


def _find_columns(rows: Iterable[dict[str, Any]]) -> dict[str, Shape]:
    columns: dict[str, Shape] = {}
    for row in rows:
        for name, value in row.items():
            columns[name] = merge(columns.get(name), value)
        if len(columns) > MAX_COLUMNS:
            raise RequestError(
                f"the rows have more than {MAX_COLUMNS:,} columns; export JSONL", param="format"
            )
    return columns


def _csv_cell(value: Any) -> Any:
    if isinstance(value, str):
        # A spreadsheet would run it. The apostrophe is how spreadsheets themselves mark a cell as text.
        runs = value.startswith(_FORMULA_STARTS) and not _NUMBER.fullmatch(value)
        return f"'{value}" if runs else value
    return value if value is None or type(value) in (int, float) else json_text(value)
