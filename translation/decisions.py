"""/v1/systemone: each option's probability, from the logits of the options' labels."""

import json
from collections.abc import Sequence
from functools import partial
from itertools import accumulate
from typing import Any

from ..engine.pictures import Picture
from ..engine.requests import Pooled, Request
from ..protocol.bodies.decisions import DecisionBody
from ..protocol.bodies.replies import Decision
from ..protocol.errors import RequestError
from ..protocol.warnings import Remark
from . import encoding, images, prompts, remarks
from .assets import Assets, url_of
from .batching import Tokenizing
from .decision_prompts import Asked, Question
from .excerpts import affordable_characters
from .probabilities import softmax
from .records import Origin, Prepared, Prompt, Reply, ServedModel, Usage


def prepare(model: ServedModel, body: DecisionBody, origin: Origin) -> Tokenizing[Prepared]:
    """Each question is a request. They begin alike, so the engine computes the state once."""
    writer = model.decision_prompts
    given = body.model_dump(include={"questions"})["questions"]
    for question in given.values():
        _check_characters(model, question, "a question", "shorten it")
    seen = yield from model.see([*map(url_of, body.assets.values())], origin.scope)
    named = dict(zip(body.assets, seen.pictures, strict=True))
    assets = Assets(named, model.image_reader) if named and model.image_reader else None
    asked, cut = yield from _fitted(model, body, writer.questions(given), assets)
    requests = tuple(
        Request(
            prompt.token_ids[:mark],
            scope=origin.scope,
            labels=writer.labels(question),
            images=_pictures_before(model, prompt, mark),
        )
        for prompt in asked
        for question, mark in prompt.marks
    )
    whole = Prompt((), truncated_tokens=cut)
    noticed = [*remarks.on_inputs([whole]), *seen.remarks]
    for name in assets.unused if assets else ():
        noticed.append(
            Remark("unused_asset", f"no text has {name!r:.80}, so the model does not see that image")
        )
    return Prepared(requests, partial(_reply, model, asked, whole), tuple(noticed))


def _pictures_before(model: ServedModel, prompt: Asked, mark: int) -> tuple[Picture, ...]:
    if not prompt.pictures:
        return ()
    tokens = prompt.token_ids[:mark].count(model.info.image_token_id)
    ends = accumulate(picture.tokens for picture in prompt.pictures)
    return tuple(picture for picture, end in zip(prompt.pictures, ends, strict=True) if end <= tokens)


def _fitted(
    model: ServedModel, body: DecisionBody, questions: Sequence[Question], assets: Assets | None
) -> Tokenizing[tuple[list[Asked], int]]:
    """Also how many tokens `truncate` cut. They are the state's, since a question must stay whole."""
    tokenizer, limit = model.tokenizer, model.info.max_length
    if not (body.truncate and isinstance(body.state, str)):
        remedy = 'shorten "state", or set "truncate"' + " and give it as a text" * (
            type(body.state) is not str
        )
        _check_characters(model, body.state, '"state"', remedy)
        asked = []
        for prompt in model.decision_prompts.write(body.state, questions, assets):
            if len(prompt.token_ids) > limit:
                raise _too_long(
                    model, f"with its question, the input has {len(prompt.token_ids):,} tokens", remedy
                )
            asked.append(prompt)
        return asked, 0
    whole = yield from encoding.encode(tokenizer, body.state, None, prompts.reach(model, body), False)
    kept = min(whole.count, limit)
    while True:
        ids = whole.token_ids[-kept:] if body.truncate == "left" else whole.token_ids[:kept]
        state = body.state if kept == whole.count else tokenizer.decode(ids)
        if assets and assets.count_in(state) < assets.count_in(body.state):
            raise images.would_cut()
        asked = list(model.decision_prompts.write(state, questions, assets))
        if (excess := max(len(prompt.token_ids) for prompt in asked) - limit) <= 0:
            return asked, whole.count - kept
        if (kept := kept - excess) <= 0:
            raise _too_long(model, f"a question alone has {limit - kept:,} tokens", "shorten it")


def _check_characters(model: ServedModel, value: Any, subject: str, remedy: str) -> None:
    """What is far too long is not worth tokenizing."""
    size = len(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))
    if size > affordable_characters(model.info.max_length):
        raise _too_long(model, f"{subject} has {size:,} characters", remedy)


def _too_long(model: ServedModel, fact: str, remedy: str) -> RequestError:
    message = f"{fact}, but the model takes {model.info.max_length:,} tokens; {remedy}"
    return RequestError(message, code="context_length_exceeded")


def _reply(model: ServedModel, asked: Sequence[Asked], whole: Prompt, results: Sequence[Pooled]) -> Reply:
    marks = [mark for prompt in asked for mark in prompt.marks]
    temperature = model.decision_prompts.temperature
    answers = {
        question.name: question.answer(softmax(result.values / temperature(question)))
        for (question, _), result in zip(marks, results, strict=True)
    }
    # A prompt counts once, however many questions it holds.
    tokens = sum(len(prompt.token_ids) for prompt in asked)
    computed = sum(mark for _, mark in marks) - sum(result.cached_tokens for result in results)
    reply: Decision = {
        "model": model.name,
        "answers": answers,
        "usage": {"input_tokens": tokens, "output_tokens": 0},
        **whole.truncation,
    }
    return Reply(dict(reply), Usage(tokens, cached_tokens=max(tokens - computed, 0)))
