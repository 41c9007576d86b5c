"""A best-of-n job's results as preference pairs, in the forms that TRL's trainers read."""

from collections.abc import Mapping
from typing import Any

from ..rows.answers import choice_text
from ..rows.parsing import ParsedRow
from .conversations import PROMPT_FIELDS


def pair_of(row: ParsedRow, reply: Mapping[str, Any]) -> dict[str, Any] | None:
    """The best answer against the worst. A row whose answers all score the same has no pair."""
    best, worst = reply["choices"][0], reply["choices"][-1]
    if best["score"] == worst["score"]:
        return None
    prompt = _prompt(row.body)
    pair = {"prompt": prompt, "chosen": _answer(best, prompt), "rejected": _answer(worst, prompt)}
    pair |= {"chosen_score": best["score"], "rejected_score": worst["score"], "index": row.index}
    return pair | {name: row.body[name] for name in PROMPT_FIELDS if row.body.get(name)}


def _prompt(body: dict[str, Any]) -> Any:
    match body:
        case {"messages": [{"role": "user", "content": str(text)}]}:
            return text
    return body.get("messages", body.get("prompt"))


def _answer(choice: dict[str, Any], prompt: Any) -> Any:
    text = choice_text(choice)
    return (
        text
        if isinstance(prompt, str) or "message" not in choice
        else [{"role": "assistant", "content": text}]
    )
