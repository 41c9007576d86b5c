"""From a row to a request, for the engine alone, where no service is installed."""

import hashlib
from collections.abc import Callable
from functools import partial

from transformers.image_utils import load_image

from ..engine import Engine
from ..requests import Request, Sampling
from ..vision.preparing import Preparer
from .rows import NEW_TOKENS, Row

Translate = Callable[[Row], Request]
Translator = Callable[[Engine, str | None], Translate]  # for the model itself, or an adapter


def plain_translator(engine: Engine, adapter: str | None) -> Translate:
    """It knows none of sentence-transformers' prompts."""
    info, tokenizer = engine.adapters[adapter] if adapter else engine.info, engine.tokenizers[adapter]
    sampling, preparer = None, Preparer(engine.tokenizer_files(adapter), info)
    if info.kind == "generation":
        penalty, ends = info.sampling_defaults.get("repetition_penalty", 1.0), frozenset(info.stop_token_ids)
        sampling = Sampling(NEW_TOKENS, repetition_penalty=penalty, stop_token_ids=ends, model_rules=True)

    def translate(row: Row) -> Request:
        content, (messages, urls) = row.content, row.shown()
        if urls:
            digests = [hashlib.sha256(url.encode()).hexdigest() for url in urls]
            pictures = [
                preparer.prepare(d, partial(load_image, url)) for d, url in zip(digests, urls, strict=True)
            ]
            prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
            ids = tokenizer.encode(preparer.expand(prompt, pictures), add_special_tokens=False)
            return Request(tuple(ids), sampling, images=tuple(pictures))
        if not isinstance(content, list) and tokenizer.chat_template and info.kind != "embedding":
            texts = [content] if isinstance(content, str) else content
            content = [
                {"role": role, "content": text}
                for role, text in zip(("user", "assistant"), texts, strict=False)
            ]
        if isinstance(content, list):
            ids = tokenizer.apply_chat_template(
                content, add_generation_prompt=bool(sampling), return_dict=False
            )
            return Request(tuple(ids), sampling)
        encoded = tokenizer([content])
        types = encoded.get("token_type_ids")
        return Request(tuple(encoded["input_ids"][0]), sampling, tuple(types[0]) if types else None)

    return translate
