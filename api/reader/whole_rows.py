"""One row whole: what its model was asked, each answer, and the user's columns."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from typing import Any

from ...exports.conversations import unlimited_cells
from ...exports.reading import Results
from ...protocol.bodies.pooling import SCORE_NAMES
from ...protocol.strict_json import json_text
from ...rows.parsing import ParsedRow, images_of
from .readings import Reading, marked_readings
from .values import PICTURE, Block, blocks_of

MAX_ANSWERS = 200  # or records. A row that is split may have very many
_QUERIES, _DOCUMENTS = (tuple(dict.fromkeys(side)) for side in zip(*SCORE_NAMES, strict=True))
_CANDIDATES = ("responses", *_DOCUMENTS)
PROMPT_FIELDS = ("instructions", "messages", "prompt", "input", "state", "query", *_QUERIES, *_CANDIDATES)


def whole_row(results: Results, index: int) -> dict[str, Any] | None:
    found = (
        _whole(results, reading) | reading.heading(marks)
        for reading, marks in marked_readings(results, [(index, 0)])
    )
    return next(found, None)


def _whole(results: Results, reading: Reading) -> dict[str, Any]:
    row, stored = results.parsed(reading.entry), reading.entry.row
    assert stored
    body = {} if results.job.spec.kind == "stages" else dict(row.body)
    scored = _take_scored(body, reading)
    prompt = [*_blocks({name: body[name] for name in PROMPT_FIELDS if name in body})]
    apart = () if "messages" in body or "input" in body else images_of(row)  # from its turns
    prompt += [block for url in apart for block in blocks_of("picture", url)]
    settings = {name: value for name, value in body.items() if name not in (*PROMPT_FIELDS, "assets")}
    return {
        "prompt": _listed(prompt),
        "settings": json_text(settings) if settings else None,
        "answers": [*islice(_answers(results, row, reading, scored), MAX_ANSWERS)],
        "columns": [
            {"name": name, "blocks": _listed(blocks_of("", value))} for name, value in reading.columns.items()
        ],
        "unread": stored.data.decode(errors="replace") if row.error and not reading.columns else None,
    }


def _answers(
    results: Results, row: ParsedRow, reading: Reading, scored: list[Any]
) -> Iterator[dict[str, Any]]:
    """A record of stages comes with what each generate stage asked on the way to it."""
    added = results.flow().columns.added if results.job.spec.kind == "stages" else {}
    for place, (answer, (title, won)) in enumerate(zip(reading.answers, reading.titles(), strict=True)):
        text = blocks_of("text", scored[answer.get("choice", place)]) if scored else ()
        own = (block for name, cell in answer.items() for block in blocks_of(name, cell))
        asked = {
            name: column.conversation(unlimited_cells(row), reading.reply["added"][place])[:-1]
            for name, column in added.items()
            if column.conversation and name in answer
        }
        prompts = [
            {"output": name, "blocks": _listed(_without_pictures(turns))} for name, turns in asked.items()
        ]
        yield {"title": title, "won": won, "blocks": _listed([*text, *own]), "prompts": prompts}


def _without_pictures(turns: Any) -> Iterator[Block]:
    """The row has them once, and not for each of its records."""
    return (Block(block.label, PICTURE) if block.picture else block for block in blocks_of("", turns))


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


def _blocks(values: Mapping[str, Any]) -> Iterator[Block]:
    for name, value in values.items():
        several = isinstance(value, list) and all(isinstance(item, str | list) for item in value)
        for item in value if several else [value]:
            yield from blocks_of(name, item)


def _listed(blocks: Iterable[Block]) -> list[dict[str, Any]]:
    return [block._asdict() for block in blocks]
