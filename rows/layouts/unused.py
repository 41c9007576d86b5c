"""Warns of columns that look like part of the request, but that the model does not get."""

from typing import Any

from ...protocol.bodies import ENDPOINT_KINDS
from ...protocol.bodies.decisions import DECISIONS
from ..spec import JobSpec
from . import table
from .cells import Cells, is_blank
from .turns import texts_in

_INPUT = frozenset((*table.PROMPT_COLUMNS, *table.CONTEXT_COLUMNS, "context"))
_GENERATION = _INPUT.union(table.MEDIA_COLUMNS, table.SETTING_COLUMNS, ["documents"])
_POOLING = _INPUT.union(table.ANSWER_COLUMNS)


def remark_on_unused(cells: Cells, spec: JobSpec, body: dict[str, Any]) -> None:
    parts = _parts(spec)
    left = [name for name in cells.names if name in parts and name not in cells.used]
    if not left:
        return
    sent = list(texts_in([body.get(name) for name in ("messages", "prompt", "input", "responses", "state")]))
    if missed := [name for name in left if _is_missed(name, cells.raw(name), sent)]:
        remedy = "`template`, `input_column` and `response_columns` choose what it gets"
        if missed[0] in table.SETTING_COLUMNS:
            remedy = "a row's own settings go in an envelope's `body`"
        elif missed[0] in table.IMAGE_COLUMNS:
            remedy = (
                "paths need `image_column` (--image-column)" if spec.takes_images else "it takes no images"
            )
        cells.remark("unused_column", f"the model does not get {cells.quoted(*missed)}; {remedy}")


def _parts(spec: JobSpec) -> frozenset[str]:
    """What the user chose among is not missed."""
    if spec.template is not None or (spec.input_column and spec.kind == "embedding"):
        return frozenset()
    if spec.input_column:
        return frozenset(table.CONTEXT_COLUMNS)
    if spec.endpoint == DECISIONS:
        return _POOLING.union(table.MEDIA_COLUMNS, ["state"])
    if ENDPOINT_KINDS[spec.endpoint] == "generation":
        return _GENERATION
    return _POOLING if spec.response_columns is None else _INPUT


def _is_missed(name: str, value: Any, sent: list[str]) -> bool:
    """Data sets often hold a part of the row once more, or all of it rendered or tokenized."""
    said = next(texts_in(value), None)
    if is_blank(value) or said is None:
        return not is_blank(value) and name != "input_ids"
    if any(said.strip() in text for text in sent):
        return False
    first_line = "".join(sent[:1]).strip().partition("\n")[0]
    return not (name in ("text", "prompt") and first_line and first_line in said)
