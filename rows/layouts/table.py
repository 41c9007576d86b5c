"""The one table of layouts: where a row keeps its prompt, its answers, and what belongs with them."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from .cells import Cells, ambiguous
from .turns import as_openai, is_conversation


@dataclass(frozen=True, slots=True)
class PromptLayout:
    column: str
    read: Callable[[Cells, str], Any]  # None if the row turns out not to have this layout
    whole: bool = False  # a finished text, which takes no system message, and may hold its own answer
    holds_answer: bool = False  # a last turn of the assistant's is the data set's answer, and no question


class Claim(Enum):
    """How sure a column's name makes it that a reward job is to score the column."""

    SURE = auto()
    LIKELY = auto()  # beside another answer, only the user can tell
    REFERENCE = auto()  # beside another answer, it is what that one is checked against


@dataclass(frozen=True, slots=True)
class AnswerLayout:
    columns: tuple[str, ...]
    claim: Claim
    steps_beside: str | None = None  # with this column, its list is the steps of one answer


def _plain(cells: Cells, column: str) -> Any:
    return as_openai(cells.take(column))


def _turns(cells: Cells, column: str) -> Any:
    return _plain(cells, column) if is_conversation(cells.get(column)) else None


def _prompt(cells: Cells, column: str) -> Any:
    prompt, instruction = cells.get(column), cells.get("instruction")
    if isinstance(prompt, str) and isinstance(instruction, str) and instruction.strip() not in prompt:
        raise ambiguous(
            f"the columns {cells.quoted('instruction', column)} differ, and either or both could be the "
            "input; name one with `input_column` (--input-column), or join them with `template`",
            "input_column",
        )
    return _plain(cells, column)


def _instruction(cells: Cells, column: str) -> Any:
    """Alpaca's `input`, or Dolly's `context`, is what the instruction is about."""
    instruction, text = cells.get(column), cells.get("text")
    if not isinstance(instruction, str) or isinstance(cells.get("input"), list | dict):
        return None
    subjects = [name for name in ("context", "input") if name in cells]
    if not subjects and text is not None:
        if not isinstance(text, str) or instruction.strip() in text:
            return None  # `text` is the row, already rendered
        subjects = ["text"]
    return "\n\n".join(filter(None, map(cells.text, [column, *subjects])))


def _input(cells: Cells, column: str) -> Any:
    """OpenAI's preference files keep a whole request in it."""
    request = cells.get(column)
    if not (isinstance(request, dict) and "messages" in request):
        return _plain(cells, column)
    cells.open(column)
    return _plain(cells, "messages")


# In order: a row's prompt is the first of these that it has.
PROMPTS = (
    PromptLayout("messages", _plain),  # OpenAI's fine-tuning files; TRL's conversational language modelling
    PromptLayout("prompt", _prompt),  # TRL's other types, standard and conversational
    PromptLayout("instruction", _instruction),  # Alpaca, Dolly
    PromptLayout("input", _input),
    PromptLayout("text", _plain, whole=True),  # TRL's standard language modelling
    PromptLayout("input_ids", _plain, whole=True),
    PromptLayout("conversations", _turns, holds_answer=True),  # ShareGPT
    PromptLayout("conversation", _turns, holds_answer=True),
)

PAIR = AnswerLayout(("chosen", "rejected"), Claim.SURE)  # TRL, HH-RLHF, our pairs; the prompt may be in them
PAIRS = (PAIR, AnswerLayout(("preferred_output", "non_preferred_output"), Claim.SURE))  # and OpenAI's
ANSWERS = (
    *PAIRS,
    AnswerLayout(("responses",), Claim.SURE),
    AnswerLayout(("response",), Claim.SURE),
    AnswerLayout(("output",), Claim.LIKELY),  # Alpaca, our exports
    AnswerLayout(("completion",), Claim.LIKELY),  # TRL's prompt-completion and unpaired preference
    AnswerLayout(("completions",), Claim.LIKELY, steps_beside="labels"),  # TRL's stepwise supervision
    AnswerLayout(("answer",), Claim.REFERENCE),
)

SYSTEM_COLUMNS = ("system", "system_prompt")
TOOL_COLUMNS = ("tools", "functions")
IMAGE_COLUMNS = ("image", "images")
MEDIA_COLUMNS = (*IMAGE_COLUMNS, "videos", "audios")
# These could be the row's data as well as settings, so they are only warned of.
SETTING_COLUMNS = ("max_tokens", "max_completion_tokens", "temperature", "top_p", "stop", "response_format")

PROMPT_COLUMNS = tuple(layout.column for layout in PROMPTS)
CONTEXT_COLUMNS = (*SYSTEM_COLUMNS, *TOOL_COLUMNS, "history", "chat_template_kwargs")
ANSWER_COLUMNS = tuple(column for layout in ANSWERS for column in layout.columns)
