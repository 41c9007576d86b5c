"""Puts a prompt together with the columns that belong to it: a system message, earlier turns and tools."""

from typing import Any

from ...protocol.errors import RequestError
from ..spec import JobSpec
from . import table, turns
from .cells import Cells, ambiguous
from .prompts import Prompt
from .turns import as_openai, is_conversation, turn

_COMPANIONS = frozenset((*table.CONTEXT_COLUMNS, *table.MEDIA_COLUMNS))
_FAULTS = dict.fromkeys(table.MEDIA_COLUMNS, "input is text and images only") | dict.fromkeys(
    table.IMAGE_COLUMNS, "the model takes no images, or they are paths, which need `image_column`"
)


def before_answer(cells: Cells, prompt: Prompt, spec: JobSpec) -> Any:
    """The prompt that a new answer follows."""
    value = prompt.value
    if not turns.ends_with_answer(value) or (
        spec.params.get("continue_final_message") and not spec.drop_last_answer
    ):
        return value
    by_custom = prompt.layout is not None and prompt.layout.holds_answer
    if not (by_custom if spec.drop_last_answer is None else spec.drop_last_answer):
        if spec.drop_last_answer is None:
            cells.remark(
                "ends_with_answer",
                "the conversation ends with an answer, so another one follows it; "
                "`drop_last_answer` (--drop-last-answer) takes it away first",
            )
        return value
    if spec.drop_last_answer is None:
        message = "the conversation's last answer is left out; --no-drop-last-answer keeps it"
        cells.remark("last_answer_dropped", message)
    if len(value) == 1:
        raise RequestError("the conversation has nothing before its last answer", code="invalid_input")
    return value[:-1]


def in_context(cells: Cells, prompt: Prompt, value: Any) -> tuple[Any, dict[str, Any]]:
    """`value` after the row's system message and history, and the request's fields that the row holds."""
    if prompt.named or (prompt.layout and prompt.layout.whole and not is_conversation(value)):
        return value, {}
    if _COMPANIONS.isdisjoint(cells.names):
        return value, {}
    fields = _fields(cells)
    is_chat = is_conversation(value)
    if isinstance(value, str) and (earlier := _history(cells)):
        value = [*earlier, turn("user", value)]
    for name in table.SYSTEM_COLUMNS:
        if isinstance(cells.get(name), str):
            value = _after_system(cells, name, turns.as_messages(value))
    if is_chat:  # beside a plain text, such a name may be the row's own data, so it is only warned of
        for name in (*table.SYSTEM_COLUMNS, *table.TOOL_COLUMNS, *table.MEDIA_COLUMNS):
            if name not in cells.used and cells.get(name) is not None:
                fault = _FAULTS.get(name, "it has the wrong shape")
                raise RequestError(
                    f"the column {cells.quoted(name)} belongs with the conversation, but {fault}; "
                    "`input_column` (--input-column) sends the conversation without it",
                    code="invalid_input",
                    param="input_column",
                )
    return value, fields


def _fields(cells: Cells) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for name in table.TOOL_COLUMNS:
        if "tools" not in fields and is_conversation(cells.get(name)):
            fields["tools"] = turns.as_tools(cells.take(name))
    if isinstance(cells.get("chat_template_kwargs"), dict):
        variables = cells.take("chat_template_kwargs")
        fields["chat_template_kwargs"] = {
            name: value for name, value in variables.items() if value is not None
        }
    for name in ("tool_choice", "parallel_tool_calls") if "tools" in fields else ():
        if (value := cells.take(name)) is not None:
            fields[name] = value
    return fields


def _history(cells: Cells) -> list[Any]:
    history = cells.get("history")
    if is_conversation(history):
        return list(as_openai(cells.take("history")))
    if not isinstance(history, list) or not all(
        isinstance(pair, list) and len(pair) == 2 for pair in history
    ):
        return []
    return [each for pair in cells.take("history") for each in map(turn, ("user", "assistant"), pair)]


def _after_system(cells: Cells, name: str, messages: list[Any]) -> list[Any]:
    system = cells.take(name)
    if messages[0].get("role") not in ("system", "developer"):
        return [turn("system", system), *messages]
    if any(system.strip() in text for text in turns.texts_in(messages[0])):
        return messages
    raise ambiguous(
        f"the column {cells.quoted(name)} differs from the conversation's own system message; "
        "`input_column` (--input-column) sends the conversation without it",
        "input_column",
    )
