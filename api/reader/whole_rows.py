"""One row whole: what its model was asked, each answer, and the user's columns."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from typing import Any

from ...exports.conversations import unlimited_cells
from ...exports.reading import Results
from ...protocol.bodies.pooling import SCORE_NAMES
from ...protocol.strict_json import json_text
from ...rows.parsing import ParsedRow
from .readings import Reading, marked_readings
from .values import Block, blocks_of

MAX_ANSWERS = 200  # or records. A row that is split may have very many
_QUERIES, _DOCUMENTS = (tuple(dict.fromkeys(side)) for side in zip(*SCORE_NAMES, strict=True))
_CANDIDATES = ("responses", *_DOCUMENTS)
PROMPT_FIELDS = ("instructions", "messages", "prompt", "input", "state", "query", *_QUERIES, *_CANDIDATES)


def whole_row(results: Results, index: int) -> dict[str, Any] | None:
    for reading, marks in marked_readings(results, [(index, 0)]):
        row = results.parsed(reading.entry)
        has_stages = results.job.spec.kind == "stages"
        body = {} if has_stages else dict(row.body)
        scored = _take_scored(body, reading)
        prompts = _prompts_of_stages(results, row, reading) if has_stages else None
        answers = []
        for place, (answer, (title, won)) in enumerate(
            islice(zip(reading.answers, reading.titles(), strict=True), MAX_ANSWERS)
        ):
            blocks = [*blocks_of("text", scored[answer.get("choice", place)])] if scored else []
            for name, cell in answer.items():
                blocks += blocks_of(name, cell)
            asked = (
                [{"output": name, "blocks": _listed(turns)} for name, turns in next(prompts)]
                if prompts
                else []
            )
            answers.append({"title": title, "won": won, "blocks": _listed(blocks), "prompts": asked})
        assert reading.entry.row
        unread = row.error is not None and not reading.columns
        settings = {name: value for name, value in body.items() if name not in PROMPT_FIELDS}
        return reading.heading(marks) | {
            "prompt": _listed(_blocks({name: body[name] for name in PROMPT_FIELDS if name in body})),
            "settings": json_text(settings) if settings else None,
            "answers": answers,
            "columns": [
                {"name": name, "blocks": _listed(blocks_of("", value))}
                for name, value in reading.columns.items()
            ],
            "unread": reading.entry.row.data.decode(errors="replace") if unread else None,
        }
    return None


def _take_scored(body: dict[str, Any], reading: Reading) -> list[Any]:
    """The texts that a reward model was given, so that each can stand beside its score."""
    if reading.entry.job.spec.kind != "reward" or not reading.answers:
        return []
    for name in (*_CANDIDATES, "messages", "input"):
        match body.get(name):
            case [dict(), *_] if name == "messages":
                pass  # one conversation
            case [str() | list() | dict(), *_]:
                return list(body.pop(name))
    return []


def _prompts_of_stages(
    results: Results, row: ParsedRow, reading: Reading
) -> Iterator[list[tuple[str, Iterable[Block]]]]:
    """For each record, what every generate stage asked on the way to it."""
    added, cells = results.flow().columns.added, unlimited_cells(row)
    for record in reading.reply["added"]:
        yield [
            (name, blocks_of("", column.conversation(cells, record)[:-1]))
            for name, column in added.items()
            if column.conversation and name in record
        ]


def _blocks(values: Mapping[str, Any]) -> Iterator[Block]:
    for name, value in values.items():
        several = isinstance(value, list) and all(isinstance(item, str | list) for item in value)
        for item in value if several else [value]:
            yield from blocks_of(name, item)


def _listed(blocks: Iterable[Block]) -> list[dict[str, Any]]:
    return [block._asdict() for block in blocks]
