"""A row's prompt and answers as a body for /v1/rewards."""

from typing import Any

from ...protocol.bodies.pooling import MAX_REPEATED_CHARACTERS
from ...protocol.errors import RequestError
from ..spec import JobSpec
from ..templates import list_columns
from . import prompts, table, turns
from .answers import find_answers
from .cells import Cells
from .context import before_answer, in_context
from .prompts import Prompt
from .turns import is_conversation


def reward_body(cells: Cells, prompt: Prompt | None, spec: JobSpec) -> dict[str, Any]:
    answers = find_answers(cells, prompt, spec)
    if not answers:
        return _unanswered(cells, prompt or prompts.blank_prompt(cells), spec)
    if all(_is_whole_conversation(answer, prompt) for answer in answers):
        return _whole_conversations(cells, prompt or Prompt(None), answers)
    start = str(prompt.value) if prompt else ""
    if all(turns.is_transcript(answer) and answer.startswith(start) for answer in answers):
        return {"input": answers}
    if prompt is None and cells.used >= set(table.PAIR.columns) and all(isinstance(a, str) for a in answers):
        return {"input": _whole_texts(cells, answers, spec)}
    if prompt is None and prompts.names_no_prompt(cells, spec):
        return {"input": answers}
    prompt = prompt or prompts.implied_prompt(cells, as_text=False)
    value, fields = in_context(cells, prompt, before_answer(cells, prompt, spec))
    return {"prompt": value, "responses": [_after(value, each) for each in answers], **_for_reward(fields)}


def _after(prompt: Any, answer: Any) -> Any:
    """An answer may repeat all of its prompt but the system message."""
    asked = prompt[1:] if is_conversation(prompt) and prompt[0].get("role") == "system" else None
    repeats = asked and len(answer) > len(asked) and answer[: len(asked)] == asked
    return answer[len(asked) :] if asked and repeats else answer


def _unanswered(cells: Cells, prompt: Prompt, spec: JobSpec) -> dict[str, Any]:
    value = prompt.value
    if is_conversation(value):
        asks = not turns.ends_with_answer(value)
        messages, fields = in_context(cells, prompt, value)
        body = {"messages": messages, **_for_reward(fields)}
    else:
        asks = (
            not prompt.named
            and prompt.layout is not None
            and prompt.layout.column in ("prompt", "instruction")
        )
        body = {"input": value}
    if spec.drop_last_answer and not asks:
        cells.remark(
            "unused_option", "`drop_last_answer` does not apply: the row has no other answer to score"
        )
    if asks and spec.response_columns is None:
        message = "the row is scored with no answer; if it has one, name it with --response-columns"
        cells.remark("no_answer", message)
    return body


def _is_whole_conversation(answer: Any, prompt: Prompt | None) -> bool:
    """Many preference data sets repeat the prompt's turns inside `chosen` and `rejected`."""
    if not is_conversation(answer) or answer[0].get("role") not in ("system", "user"):
        return False
    return prompt is None or not is_conversation(prompt.value) or prompt.value[0] in answer


def _whole_conversations(cells: Cells, prompt: Prompt, answers: list[Any]) -> dict[str, Any]:
    context = sum(len(str(cells.raw(name))) for name in table.CONTEXT_COLUMNS if name in cells)
    if context * len(answers) > MAX_REPEATED_CHARACTERS:
        message = (
            f"the row's system message and tools, once for each of {len(answers):,} answers, are too long"
        )
        raise RequestError(f"{message}; divide the answers among several rows", code="invalid_input")
    if (
        prompt.named
        and isinstance(prompt.value, str)
        and not any(prompt.value in text for text in turns.texts_in(answers[0]))
    ):
        message = "the answers are whole conversations, so the prompt that the job names is not used"
        cells.remark("unused_option", message)
    cells.used -= {*table.PROMPT_COLUMNS, "context"}  # the answers' own turns stand in for these
    whole = [in_context(cells, prompt, answer) for answer in answers]
    return {"messages": [messages for messages, _ in whole], **_for_reward(whole[0][1])}


def _whole_texts(cells: Cells, answers: list[str], spec: JobSpec) -> list[str]:
    if not prompts.names_no_prompt(cells, spec) and (others := prompts.possible_prompts(cells)):
        raise RequestError(
            f"the prompt of {cells.quoted(*table.PAIR.columns)} may be in {list_columns(others)}. Name it "
            "with `input_column` (--input-column), or leave that option empty if they hold their prompt",
            code="missing_column",
            param="input_column",
        )
    return answers


def _for_reward(fields: dict[str, Any]) -> dict[str, Any]:
    """The others steer an answer that is yet to be written."""
    return {name: fields[name] for name in ("tools", "chat_template_kwargs") if name in fields}
