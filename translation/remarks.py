"""What a job's owner should hear of a row that succeeded: its input was cut, or its answer was."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ..engine.model_info import ModelInfo
from ..engine.requests import Sampling
from ..protocol.warnings import Remark
from .records import Prompt


def on_inputs(prompts: Sequence[Prompt]) -> tuple[Remark, ...]:
    cut = sum(prompt.truncated_tokens for prompt in prompts)
    return (Remark("input_truncated", f"`truncate` cut {cut:,} of the input's tokens"),) if cut else ()


def on_model(info: ModelInfo) -> tuple[Remark, ...]:
    names = ", ".join(info.unapplied)
    message = f"the model's generation settings ask for {names}; the answer was made without"
    return (Remark("setting_not_applied", message),) if names else ()


def on_answers(sampling: Sampling, reply: Mapping[str, Any]) -> Iterator[Remark]:
    if sampling.max_tokens <= (1 if sampling.prompt_logprobs else 0):
        return  # the caller wants the prompt scored, and some clients cannot ask for less than one token
    for cut, empty in _answers(reply):
        if cut:
            limit = f"at {sampling.max_tokens:,} tokens, by `max_tokens` or the end of the model's context"
            broken = ", so its JSON or its call may be incomplete" * (sampling.grammar is not None)
            yield Remark("answer_cut", f"the answer was cut off {limit}{broken}")
        if empty:
            yield Remark("empty_answer", "the answer is empty" + cut * ": it was cut off before it began")


def _answers(reply: Mapping[str, Any]) -> Iterator[tuple[bool, bool]]:
    """Whether each is cut off, and whether it is empty, as the reply shows it."""
    if "output" in reply:
        items = [item for item in reply["output"] if item["type"] != "reasoning"]
        said = any(item["type"] != "message" or item["content"][0]["text"].strip() for item in items)
        yield reply["status"] == "incomplete", not said
    for choice in reply.get("choices", ()):
        message = choice.get("message") or {"content": choice["text"]}
        said = bool(message.get("tool_calls") or (message["content"] or "").strip())
        yield choice["finish_reason"] == "length", not said
