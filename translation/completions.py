"""/v1/completions: raw prompts, as text or token ids."""

from collections.abc import Sequence
from functools import partial

from ..engine.requests import Generated, Logprobs, Request
from ..protocol.bodies.fields import MAX_INPUTS, as_list
from ..protocol.bodies.generation import CompletionBody
from ..protocol.bodies.replies import Completion, CompletionChoice
from ..protocol.errors import RequestError
from . import answers, grammars, prompts, remarks
from .batching import Tokenizing, each
from .logprobs import completion_logprobs
from .records import Origin, Prepared, Prompt, Reply, ServedModel, Usage, generation_fields
from .sampling import sampling_for


def prepare(model: ServedModel, body: CompletionBody, origin: Origin) -> Tokenizing[Prepared]:
    sources = as_list(body.prompt)
    if len(sources) * body.n > MAX_INPUTS:
        raise RequestError(f'the prompts times "n" make more than {MAX_INPUTS:,} choices', param="n")
    score_prompt = body.echo and body.logprobs is not None
    if score_prompt and model.info.encoder_decoder:
        message = '"echo" with "logprobs" is not supported: an encoder-decoder does not predict its prompt'
        raise RequestError(message, param="echo")
    hold = grammars.for_completion(body)
    inputs = yield from each(prompts.from_input(model, body, source, body.max_tokens) for source in sources)
    settings = partial(
        sampling_for, max_tokens=body.max_tokens, logprobs=body.logprobs, prompt_logprobs=score_prompt
    )
    requests = tuple(
        Request(
            prompt.token_ids,
            settings(model, body, prompt, seed=origin.seed + position, grammar=hold.grammar),
            scope=origin.scope,
        )
        for position, prompt in enumerate(inputs)
    )
    reply = partial(_reply, model, body, origin, hold, inputs, requests)
    return Prepared(requests, reply, remarks.on_inputs(inputs))


def _reply(
    model: ServedModel,
    body: CompletionBody,
    origin: Origin,
    hold: grammars.Hold,
    inputs: Sequence[Prompt],
    requests: Sequence[Request],
    results: Sequence[Generated],
) -> Reply:
    tokenizer = model.tokenizer
    choices: list[CompletionChoice] = []
    for source, prompt, request, result in zip(as_list(body.prompt), inputs, requests, results, strict=True):
        assert request.sampling
        echo, echo_ids = "", prompt.token_ids if body.echo else ()
        if body.echo:
            whole = isinstance(source, str) and not prompt.truncated_tokens
            echo = str(source) if whole else tokenizer.decode(echo_ids)
        for choice in result.choices:
            continues = not model.info.encoder_decoder
            written = answers.text_of(tokenizer, request.sampling, choice, continues=continues)
            answer, stopped = answers.cut(written, request.sampling.stop)
            if stopped or choice.finish_reason == "stop":
                hold.check(answer, stopped=stopped)
            text, logprobs = echo + answer, None
            if body.logprobs is not None:
                scores: list[Logprobs | None] = [None, *(result.prompt_logprobs or ())] if body.echo else []
                scores += choice.logprobs or ()
                logprobs = completion_logprobs(tokenizer, echo_ids + choice.token_ids, scores, text)
            choices.append(
                {
                    "index": len(choices),
                    "text": text,
                    "logprobs": logprobs,
                    "finish_reason": "stop" if stopped else choice.finish_reason,
                    **prompt.truncation,
                }
            )
    usage = Usage.of(inputs, results)
    reply: Completion = {
        "object": "text_completion",
        "choices": choices,
        **generation_fields(model, origin, origin.reply_id("cmpl-", requests), usage),
    }
    return Reply(dict(reply), usage)
