"""A body's sampling fields, completed with the model's own defaults."""

from ..engine.model_info import ModelInfo
from ..engine.requests import Sampling
from ..protocol.bodies.generation import ChoicesBody
from .prompts import check_token_ids
from .records import Prompt, ServedModel

_NEUTRAL = {
    "temperature": 1.0,
    "top_p": 1.0,
    "top_k": 0,
    "min_p": 0.0,
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
    "repetition_penalty": 1.0,
}


def effective_defaults(info: ModelInfo) -> dict[str, float]:
    """What each sampling field is when a request leaves it unset."""
    return {name: info.sampling_defaults.get(name, neutral) for name, neutral in _NEUTRAL.items()}


def sampling_for(
    model: ServedModel,
    body: ChoicesBody,
    prompt: Prompt,
    *,
    seed: int,
    max_tokens: int | None,
    logprobs: int | None,
    grammar: str | None,
    prompt_logprobs: bool = False,
    asides: tuple[tuple[str, str], ...] = (),
) -> Sampling:
    info = model.info
    chosen = {
        name: default if (given := getattr(body, name)) is None else given
        for name, default in effective_defaults(info).items()
    }
    logit_bias, own_stop_ids = body.logit_bias or {}, body.stop_token_ids or []
    check_token_ids(model, list(logit_bias), '"logit_bias"')
    check_token_ids(model, own_stop_ids, '"stop_token_ids"')
    stops = [body.stop] if isinstance(body.stop, str) else list(body.stop or ())
    room = info.max_length if info.encoder_decoder else info.max_length - len(prompt.token_ids)
    return Sampling(
        max_tokens=room if max_tokens is None else min(max_tokens, room),
        n=body.n,
        seed=seed if body.seed is None else body.seed,
        temperature=chosen["temperature"] if chosen["top_p"] > 0 else 0.0,  # both keep only the best token
        top_p=chosen["top_p"] or 1.0,
        top_k=int(chosen["top_k"]) if 0 < chosen["top_k"] < info.vocab_size else 0,
        min_p=chosen["min_p"],
        presence_penalty=chosen["presence_penalty"],
        frequency_penalty=chosen["frequency_penalty"],
        repetition_penalty=chosen["repetition_penalty"],
        logit_bias=tuple(sorted(logit_bias.items())),
        stop=tuple(stops if body.ignore_eos or grammar else stops + info.stop_texts),
        stop_token_ids=frozenset(own_stop_ids if body.ignore_eos else own_stop_ids + info.stop_token_ids),
        logprobs=logprobs,
        prompt_logprobs=prompt_logprobs,
        grammar=grammar,
        asides=asides,
        model_rules=grammar is None,  # together they could leave no token
    )
