"""Makes a request body of a data set's row. `layouts/table.py` says which columns mean what."""

from collections.abc import Mapping
from typing import Any

from ..protocol.bodies import Endpoint
from ..protocol.bodies.decisions import DECISIONS
from ..protocol.bodies.pooling import SCORE_NAMES
from ..protocol.errors import RequestError
from ..protocol.warnings import Remark
from .images import ATTACHED
from .layouts import pictures, prompts, table, turns
from .layouts.cells import Cells, ambiguous
from .layouts.context import before_answer, in_context
from .layouts.prompts import Prompt
from .layouts.rewards import reward_body
from .layouts.turns import as_messages, is_conversation
from .layouts.unused import remark_on_unused
from .spec import JobSpec
from .templates import Parts, column, columns_in, list_columns
from .values import json_in_cell


def bare_request(
    columns: Mapping[str, Any], spec: JobSpec, max_length: int, remarks: list[Remark]
) -> tuple[Endpoint, dict[str, Any]]:
    cells, endpoint = Cells(columns, remarks), spec.endpoint
    if endpoint in ("/v1/rerank", "/v1/score"):
        return endpoint, _ranking_body(cells, spec, max_length)
    if spec.system_template is not None:
        named = {name.lower() for name in columns_in(spec.system_template, cells.columns)}
        cells.used |= named - {*table.SYSTEM_COLUMNS}
        for name in named.intersection(table.SYSTEM_COLUMNS):  # which would otherwise replace the template
            del cells.names[name]
    prompt = prompts.find_prompt(cells, spec, max_length)
    if endpoint == "/v1/rewards":
        body = reward_body(cells, prompt, spec)
    elif endpoint == DECISIONS:
        body = _decision_body(cells, prompt, spec)
    elif endpoint == "/v1/embeddings":
        body = _embedding_body(cells, prompt or prompts.blank_prompt(cells))
    else:
        endpoint, body = _generation_request(cells, prompt, spec)
    remark_on_unused(cells, spec, body)
    return endpoint, body


def _generation_request(cells: Cells, found: Prompt | None, spec: JobSpec) -> tuple[Endpoint, dict[str, Any]]:
    raw = spec.endpoint == "/v1/completions"
    urls = pictures.images_of_row(cells, spec, named=bool(found and found.named))
    prompt = found or (
        Prompt("") if urls and _has_no_text(cells) else prompts.implied_prompt(cells, as_text=raw)
    )
    value = before_answer(cells, prompt, spec)
    if raw and (urls or isinstance(value, Parts)):
        raise RequestError("images need a conversation, and the row is sent as raw text", param="endpoint")
    # A conversation for a model with no chat template goes to chat all the same: that error names the remedy.
    if raw and (spec.endpoint_fixed or not is_conversation(value)):
        return spec.endpoint, {"prompt": _plain_text(cells, prompt, value)}
    is_text = isinstance(value, str)
    value, fields = in_context(cells, prompt, value)
    value = pictures.with_pictures(value, urls, last=is_text)
    has_system = spec.system is not None or spec.system_template is not None
    if has_system and not cells.used.isdisjoint(table.SYSTEM_COLUMNS) and not prompt.named:
        cells.remark(
            "own_system", "the row has a system column, which is used in place of the job's `system`"
        )
    if spec.endpoint == "/v1/responses":
        fields |= {name: _flat_tools(fields[name]) for name in fields.keys() & {"tools", "tool_choice"}}
        return spec.endpoint, {"input": pictures.as_input_items(value), **fields}
    return "/v1/chat/completions", {"messages": as_messages(value), **fields}


def _has_no_text(cells: Cells) -> bool:
    """Then its images are the whole prompt. Any other text may be a question under a name of its own."""
    others = [name for name in prompts.possible_prompts(cells) if not name.startswith(ATTACHED)]
    return not others and not any(name in cells for name in table.PROMPT_COLUMNS)


def _plain_text(cells: Cells, prompt: Prompt, value: Any) -> Any:
    """A raw prompt has no place for what belongs to a conversation, unless it is rendered and shows it."""
    if not isinstance(value, str):
        return value
    whole, fields = in_context(cells, prompt, value)
    if fields or not all(text.strip() in value for text in turns.texts_in(whole)):
        names = cells.quoted(*(name for name in table.CONTEXT_COLUMNS if name in cells.used))
        raise ambiguous(
            f"the row is sent as raw text, which has no place for {names}; put the prompt together with "
            "`template`, or send one column alone with `input_column` (--input-column)",
            "template",
        )
    return value


def _flat_tools(value: Any) -> Any:
    """/v1/responses has a function's fields beside its type."""
    match value:
        case list(tools):
            return [_flat_tools(tool) for tool in tools]
        case {"function": dict(function)}:
            return {"type": "function", **function}
    return value


def _embedding_body(cells: Cells, prompt: Prompt) -> dict[str, Any]:
    match prompt.value:
        case [{"role": "user", "content": str(text)}]:
            return {"input": text}
        case value if is_conversation(value):
            raise ambiguous(
                f"the input is a conversation, but a vector is made of one text; the row has "
                f"{list_columns(cells.columns)}. Name a text with `input_column` (--input-column), or make "
                "one with `template`",
                "input_column",
            )
    return {"input": prompt.value}


def _decision_body(cells: Cells, prompt: Prompt | None, spec: JobSpec) -> dict[str, Any]:
    """A `state` beside a text may be part of an address, so it counts first only beside `questions`."""
    own = None if "questions" in spec.params else cells.take("questions")
    if "state" in cells and not (prompt and (prompt.named or own is None)):
        prompt = Prompt(cells.raw("state"))
        cells.used.add("state")
    assets = cells.take("assets") if isinstance(cells.get("assets"), dict) else {}
    urls = pictures.images_of_row(cells, spec, named=bool(prompt and prompt.named))
    state = (prompt or (Prompt("") if urls else prompts.blank_prompt(cells))).value
    body = pictures.as_state(state, urls)
    if assets:
        body["assets"] = assets | body.get("assets", {})
    if own is None and "questions" not in spec.params:
        message = "the row has no `questions`, nor has its job; give `questions` (--questions) or `labels`"
        raise RequestError(message, code="missing_column", param="questions")
    return body | {"questions": json_in_cell(own) if isinstance(own, str) else own}


def _ranking_body(cells: Cells, spec: JobSpec, max_length: int) -> dict[str, Any]:
    known = (("query", "documents"), *(SCORE_NAMES if spec.endpoint == "/v1/score" else ()))
    first, second = next((pair for pair in known if all(name in cells for name in pair)), known[0])

    def cell(name: str) -> Any:
        return cells.decoded(name, column(cells.columns, cells.names.get(name, name), spec.endpoint))

    is_named = spec.template is not None or spec.input_column is not None
    named = prompts.find_prompt(cells, spec, max_length) if is_named else None
    query = named.value if named else cell(first)
    return {"query" if spec.endpoint == "/v1/rerank" else "queries": query, "documents": cell(second)}
