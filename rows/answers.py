"""The answers in a reply, whichever endpoint gave it, under the names of a flat export's columns."""

from typing import Any

from ..protocol.strict_json import json_text
from .decisions import cells_of, label_cells


def choice_text(choice: dict[str, Any]) -> str:
    """An answer that only calls tools is shown as those calls."""
    if "message" not in choice:
        return str(choice["text"])
    message = choice["message"]
    calls = message.get("tool_calls")
    return message["content"] or (json_text(calls) if calls else "")


def answers_in(body: dict[str, Any]) -> list[dict[str, Any]]:
    """What an answer lacks is missing or None. It has a `choice` only if its place does not give that.

    `decided` holds the cells of a decision or of a classifier's labels, whose names are the user's.
    """
    if "choices" in body:
        return [*map(_choice_answer, body["choices"])]
    if "results" in body:  # a ranking, put back in the order of its documents, of which `top_n` drops some
        ranked = sorted(body["results"], key=lambda item: item["index"])
        return [item | {"choice": item["index"], "score": item["relevance_score"]} for item in ranked]
    if "output" in body:
        return [_response_answer(body)]
    if "answers" in body:
        return [{"decided": cells_of(body["answers"]), "truncated_tokens": body.get("truncated_tokens")}]
    items: list[dict[str, Any]] = body["data"]
    return [item | {"decided": label_cells(item)} if "label" in item else item for item in items]


def _choice_answer(choice: dict[str, Any]) -> dict[str, Any]:
    message, logprobs = choice.get("message", {}), choice.get("logprobs")
    return choice | {
        "output": choice_text(choice),
        "reasoning": message.get("reasoning_content"),
        "tool_calls": message.get("tool_calls") if message.get("content") else None,
        "logprobs": logprobs and (logprobs["content"] if message else _in_chat_form(logprobs)),
    }


def _in_chat_form(logprobs: dict[str, Any]) -> list[dict[str, Any]]:
    """A completion's parallel lists, as an entry for each token, so that the column has one type."""

    def entry(token: str, logprob: float | None) -> dict[str, Any]:
        return {"token": token, "bytes": None, "logprob": logprob}

    tokens = zip(logprobs["tokens"], logprobs["token_logprobs"], logprobs["top_logprobs"], strict=True)
    return [
        entry(token, logprob) | {"top_logprobs": [entry(*rival) for rival in (rivals or {}).items()]}
        for token, logprob, rivals in tokens
    ]


def _response_answer(body: dict[str, Any]) -> dict[str, Any]:
    def parts(kind: str) -> list[dict[str, Any]]:
        return [part for item in body["output"] if item["type"] == kind for part in item["content"]]

    text = "".join(part["text"] for part in parts("message"))
    calls = [item for item in body["output"] if item["type"] == "function_call"]
    return {
        "output": text or (json_text(calls) if calls else ""),
        "finish_reason": "length" if body["status"] == "incomplete" else "tool_calls" if calls else "stop",
        "reasoning": "".join(part["text"] for part in parts("reasoning")) or None,
        "tool_calls": calls if calls and text else None,
        "logprobs": [entry for part in parts("message") for entry in part.get("logprobs", ())] or None,
        "truncated_tokens": body.get("truncated_tokens"),
    }
