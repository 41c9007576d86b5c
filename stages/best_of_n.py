"""The bodies between a best-of-n job's two stages: sampling candidates, and scoring them."""

from collections.abc import Iterable, Mapping
from typing import Any

from ..protocol.errors import RequestError
from ..protocol.warnings import Remark


def scoring_body(body: Mapping[str, Any], candidates: Mapping[str, Any]) -> dict[str, Any]:
    """The /v1/rewards body for `candidates`, the reply to the chat or completions request `body`."""
    prompt = body.get("messages") or body.get("prompt")
    if not body.get("messages") and not isinstance(prompt, str):
        raise RequestError('best-of-n needs "messages", or one text as "prompt"', param="prompt")
    if body.get("echo"):
        raise RequestError('"echo" is not supported in best-of-n', param="echo")
    messages = [_message(choice) for choice in candidates["choices"]]
    # The reward model judges the answer, not the reasoning behind it.
    responses = [
        [{**message, "reasoning_content": None}] if "tool_calls" in message else message["content"]
        for message in messages
    ]
    return {"prompt": prompt, "responses": responses, "truncate": body.get("truncate")}


def ranked(candidates: Mapping[str, Any], scores: Mapping[str, Any]) -> dict[str, Any]:
    """A chat completion with the best choice first. Equal scores keep the order of sampling."""
    if any(reward["score"] is None for reward in scores["data"]):
        message = f'best-of-n needs a reward model with one label, and "{scores["model"]}" has several'
        raise RequestError(message, param="reward_model")
    pairs = sorted(
        zip(candidates["choices"], scores["data"], strict=True), key=lambda pair: -pair[1]["score"]
    )
    choices = [_scored(rank, choice, reward) for rank, (choice, reward) in enumerate(pairs)]
    return {**candidates, "object": "chat.completion", "choices": choices}


def scoring_remarks(ranking: Mapping[str, Any], of_scores: Iterable[Remark]) -> tuple[Remark, ...]:
    """The second stage's. Their codes are their own, since the first may have counted the row already."""
    found = [Remark(f"scoring_{each.code}", f"for the reward model, {each.message}") for each in of_scores]
    if ranking["choices"][0]["score"] == ranking["choices"][-1]["score"]:
        message = "all answers have the same score, so the row has no pair; raise `n` or `temperature`"
        found.append(Remark("answers_tied", message))
    return tuple(found)


def _message(choice: Mapping[str, Any]) -> Any:
    return choice.get("message") or {"role": "assistant", "content": choice["text"], "refusal": None}


def _scored(rank: int, choice: Mapping[str, Any], reward: Mapping[str, Any]) -> dict[str, Any]:
    scored = {name: value for name, value in choice.items() if name != "text"}
    scored |= {"index": rank, "message": _message(choice), "score": reward["score"]}
    if "truncated_tokens" in reward:
        scored["score_truncated_tokens"] = reward["truncated_tokens"]
    return scored
