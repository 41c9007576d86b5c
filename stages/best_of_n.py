"""Best-of-n's own operations: score a reply's choices on a reward model, and put the best first."""

from collections.abc import Mapping, Sequence
from typing import Any

from ..protocol.errors import RequestError
from ..protocol.warnings import Remark
from ..rows.parsing import ParsedRow
from ..translation import Reply
from .records import Applied, Ask, Operation, Records


def _ask_for_scores(row: ParsedRow, records: Records) -> list[Ask]:
    body = row.body
    prompt = body.get("messages") or body.get("prompt")
    if not body.get("messages") and not isinstance(prompt, str):
        raise RequestError('best-of-n needs "messages", or one text as "prompt"', param="prompt")
    if body.get("echo"):
        raise RequestError('"echo" is not supported in best-of-n', param="echo")
    messages = [_message(choice) for choice in records[0]["reply"]["choices"]]
    # The reward model judges the answer, not the reasoning behind it.
    responses = [
        [{**message, "reasoning_content": None}] if "tool_calls" in message else message["content"]
        for message in messages
    ]
    return [Ask("/v1/rewards", {"prompt": prompt, "responses": responses, "truncate": body.get("truncate")})]


def _add_scores(row: ParsedRow, records: Records, replies: Sequence[Reply]) -> Applied:
    [reply] = replies
    if any(reward["score"] is None for reward in reply.body["data"]):
        message = f'best-of-n needs a reward model with one label, and "{reply.body["model"]}" has several'
        raise RequestError(message, param="reward_model")
    # Their codes are their own, since the first stage may have counted the row already.
    remarks = [
        Remark(f"scoring_{each.code}", f"for the reward model, {each.message}") for each in reply.remarks
    ]
    return Applied([records[0] | {"rewards": reply.body["data"]}], remarks)


def _rank(row: ParsedRow, records: Records, replies: Sequence[Reply]) -> Applied:
    """A chat completion with the best choice first. Equal scores keep the order of sampling."""
    reply, rewards = records[0]["reply"], records[0]["rewards"]
    pairs = sorted(zip(reply["choices"], rewards, strict=True), key=lambda pair: -pair[1]["score"])
    choices = [_scored(rank, choice, reward) for rank, (choice, reward) in enumerate(pairs)]
    ranked = [{"reply": {**reply, "object": "chat.completion", "choices": choices}}]
    if choices[0]["score"] != choices[-1]["score"]:
        return Applied(ranked)
    message = "all answers have the same score, so the row has no pair; raise `n` or `temperature`"
    return Applied(ranked, [Remark("answers_tied", message)])


def _message(choice: Mapping[str, Any]) -> Any:
    return choice.get("message") or {"role": "assistant", "content": choice["text"], "refusal": None}


def _scored(rank: int, choice: Mapping[str, Any], reward: Mapping[str, Any]) -> dict[str, Any]:
    scored = {name: value for name, value in choice.items() if name != "text"}
    scored |= {"index": rank, "message": _message(choice), "score": reward["score"]}
    if "truncated_tokens" in reward:
        scored["score_truncated_tokens"] = reward["truncated_tokens"]
    return scored


SCORE_CHOICES = Operation(_add_scores, _ask_for_scores)
RANK_CHOICES = Operation(_rank)
