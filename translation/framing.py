"""A text, or a query and its document, as the prompt that sentence-transformers makes of it."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import takewhile

from ..engine.model_info import PAIR_ROLES, as_message
from ..protocol.bodies.pooling import PoolingBody
from ..protocol.errors import RequestError
from . import encoding, prompts
from .batching import Tokenizing, each
from .encoding import Encoded
from .records import Prompt, ServedModel

_FILLERS = ("0", "1 2 3 4")  # what two prompts that hold these have in common is the template's own


def takes_messages(model: ServedModel) -> bool:
    return model.info.input_format in ("flat", "structured")


def prefix(model: ServedModel, body: PoolingBody) -> str:
    prefixes = model.info.prompts
    if body.prompt_name is None:
        return prefixes.get(model.info.default_prompt_name or "", "")
    if body.prompt_name not in prefixes:
        known = ", ".join(prefixes) or "none"
        message = f'"prompt_name" is "{body.prompt_name}", but the model has these: {known}'
        raise RequestError(message, param="prompt_name")
    return prefixes[body.prompt_name]


def refuse_prefix(body: PoolingBody, given: str) -> None:
    if body.prompt_name is not None:
        raise RequestError(f'"prompt_name" applies to text, not to {given}', param="prompt_name")


def frame(
    model: ServedModel, body: PoolingBody, text: str, document: str | None = None
) -> Tokenizing[Prompt]:
    """With the model's prefix before `text`, or as a system message."""
    if not takes_messages(model):
        text = prefix(model, body) + text
        return (yield from prompts.from_text(model, _with_default(model, body), text, document))
    texts = [text] if document is None else [text, document]
    whole = yield from _render(model, body, texts)
    prompt = prompts.from_ids(model, body, whole)
    if not (prompt.truncated_tokens and model.info.keeps_template_end):
        return prompt
    # The model is read at the template's last token, and told its task by the first. So text goes instead.
    filled = yield from each(_render(model, body, [filler] * len(texts)) for filler in _FILLERS)
    first, second = (encoded.token_ids for encoded in filled)
    kept = prompt.token_ids
    if body.truncate == "left":
        start = _common_start(first, second)[: len(kept)]
        return replace(prompt, token_ids=start + kept[len(start) :])
    end = _common_start(first[::-1], second[::-1])[: len(kept)][::-1]
    return replace(prompt, token_ids=kept[: len(kept) - len(end)] + end)


def unpooled_tokens(model: ServedModel, body: PoolingBody) -> Tokenizing[int]:
    """If pooling skips the prefix: its tokens with a leading [CLS], but without a closing [SEP]."""
    text, tokenizer = prefix(model, body), model.tokenizer
    if model.info.pool_prompt or takes_messages(model) or not text:
        return 0
    reach, special = (
        encoding.counting_reach(model.info.max_length),
        _with_default(model, body).add_special_tokens,
    )
    ids = (yield from encoding.encode(tokenizer, text, None, reach, special)).token_ids
    return len(ids) - (bool(ids) and ids[-1] in tokenizer.special_tokens)


def _with_default(model: ServedModel, body: PoolingBody) -> PoolingBody:
    if body.add_special_tokens is None and not model.info.add_special_tokens:
        return body.model_copy(update={"add_special_tokens": False})
    return body


def _render(model: ServedModel, body: PoolingBody, texts: Sequence[str]) -> Tokenizing[Encoded]:
    info, instruction = model.info, prefix(model, body)
    assert info.input_format
    turns = [("system", instruction)] if instruction else []
    turns += zip(PAIR_ROLES if len(texts) == 2 else ("user",), texts, strict=True)
    variables = dict(info.template_variables)
    _, encoded = yield from encoding.encode_chat(
        model.tokenizer,
        [as_message(role, text, info.input_format) for role, text in turns],
        prompts.reach(model, body),
        add_generation_prompt=variables.pop("add_generation_prompt", False),
        continue_final_message=variables.pop("continue_final_message", False),
        add_special_tokens=bool(body.add_special_tokens),
        variables=variables,
    )
    return encoded


def _common_start(first: Sequence[int], second: Sequence[int]) -> tuple[int, ...]:
    pairs = takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False))
    return tuple(token for token, _ in pairs)
