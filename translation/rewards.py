"""/v1/rewards and /v1/rerank: a classifier's or a reranker's raw logits."""

from collections.abc import Sequence
from functools import partial

from ..engine.model_info import ModelInfo
from ..engine.requests import Pooled, Request
from ..protocol.bodies.decisions import MAX_OPTIONS
from ..protocol.bodies.fields import as_list
from ..protocol.bodies.messages import Message
from ..protocol.bodies.pooling import PoolingBody, RerankBody, RewardBody
from ..protocol.bodies.replies import Labelled, RankedDocument, Ranking, RewardList
from ..protocol.errors import RequestError
from . import conversations, framing, prompts, remarks
from .batching import Tokenizing, each
from .images import no_images
from .probabilities import sigmoid, softmax
from .records import Origin, Prepared, Prompt, Reply, ServedModel, Usage

Speech = str | Sequence[Message]  # a prompt or a response


def prepare(model: ServedModel, body: RewardBody, origin: Origin) -> Tokenizing[Prepared]:
    if body.input is not None:
        framing.refuse_prefix(body, "input that is already rendered")
        inputs = yield from each(prompts.from_input(model, body, source) for source in as_list(body.input))
    elif body.messages is not None:
        several = [item for item in body.messages if isinstance(item, list)]
        one = [item for item in body.messages if isinstance(item, Message)]
        inputs = yield from each(_exchange(model, body, [], messages) for messages in several or [one])
    else:
        assert body.prompt is not None and body.responses
        inputs = yield from each(_exchange(model, body, body.prompt, response) for response in body.responses)
    return Prepared(_requests(inputs, origin), partial(_reply, model, inputs), remarks.on_inputs(inputs))


def prepare_rerank(model: ServedModel, body: RerankBody, origin: Origin) -> Tokenizing[Prepared]:
    if model.info.output_size != 1:
        message = (
            f'"{model.name}" has {model.info.output_size} labels, but ranking needs one; use /v1/rewards'
        )
        raise RequestError(message, param="model")
    documents = [document if isinstance(document, str) else document.text for document in body.documents]
    inputs = yield from each(_exchange(model, body, body.query, document) for document in documents)
    return Prepared(
        _requests(inputs, origin),
        partial(_ranking, model, body, documents, inputs),
        remarks.on_inputs(inputs),
    )


def _requests(inputs: Sequence[Prompt], origin: Origin) -> tuple[Request, ...]:
    return tuple(
        Request(prompt.token_ids, token_type_ids=prompt.token_type_ids, scope=origin.scope)
        for prompt in inputs
    )


def _conversation(model: ServedModel, body: PoolingBody, messages: Sequence[Message]) -> Tokenizing[Prompt]:
    framing.refuse_prefix(body, "a conversation")
    tools = (body.tools or ()) if isinstance(body, RewardBody) else ()
    given = body.chat_template_kwargs if isinstance(body, RewardBody) else None
    variables = conversations.checked_variables(given, conversations.chat_template(model, tools=bool(tools)))
    rendered = yield from conversations.render(
        model,
        messages,
        tools,
        variables,
        reach=prompts.reach(model, body),
        add_special_tokens=body.add_special_tokens,
    )
    return prompts.from_ids(model, body, rendered.encoded)


def _exchange(model: ServedModel, body: PoolingBody, prompt: Speech, response: Speech) -> Tokenizing[Prompt]:
    asked, answered = _as_messages(prompt, "user"), _as_messages(response, "assistant")
    # Preference data often repeats the prompt in each response, at times behind a system message.
    start = next((at for at in (0, 1) if answered[at : at + len(asked)] == asked), None)
    if start is not None and (start == 0 or answered[0].role == "system") and answered[start + len(asked) :]:
        asked, answered = answered[: start + len(asked)], answered[start + len(asked) :]
    if not asked and answered[-1].role == "assistant":
        asked, answered = answered[:-1], answered[-1:]
    takes_pairs = model.tokenizer.chat_template is None or model.info.input_format
    if not (asked and takes_pairs):
        return (yield from _conversation(model, body, asked + answered))
    if any(message.images for message in asked + answered):
        raise no_images(model.name)
    beyond_text = isinstance(body, RewardBody) and (body.tools or body.chat_template_kwargs)
    if beyond_text or any(message.tool_calls for message in asked + answered):
        raise RequestError(
            f'"{model.name}" scores a pair of texts, which has no place for tools, calls or '
            '"chat_template_kwargs"',
            param="tools",
        )
    first, second = ("\n\n".join(message.text for message in side) for side in (asked, answered))
    return (yield from framing.frame(model, body, first, second))


def _as_messages(speech: Speech, role: str) -> list[Message]:
    return (
        [Message.model_validate({"role": role, "content": speech})] if isinstance(speech, str) else [*speech]
    )


def _reply(model: ServedModel, inputs: Sequence[Prompt], results: Sequence[Pooled]) -> Reply:
    usage = Usage.of(inputs, results)
    reply: RewardList = {"object": "list", "model": model.name, "data": [], "usage": usage.of_input()}
    for index, (prompt, result) in enumerate(zip(inputs, results, strict=True)):
        logits = result.values.tolist()
        score = logits[0] if len(logits) == 1 else None
        reply["data"].append(
            {
                "index": index,
                "score": score,
                "logits": logits,
                **_labelled(model.info, logits),
                **prompt.truncation,
            }
        )
    return Reply(dict(reply), usage)


def _labelled(info: ModelInfo, logits: list[float]) -> Labelled:
    if not info.labels:
        return {}
    labelled: Labelled = {"label": info.labels[logits.index(max(logits))]}
    if len(logits) <= MAX_OPTIONS:
        shares = softmax(logits) if info.label_function == "softmax" else map(sigmoid, logits)
        labelled["probabilities"] = dict(zip(info.labels, shares, strict=True))
    return labelled


def _ranking(
    model: ServedModel,
    body: RerankBody,
    documents: Sequence[str],
    inputs: Sequence[Prompt],
    results: Sequence[Pooled],
) -> Reply:
    ranked: list[RankedDocument] = [
        {"index": index, "relevance_score": float(result.values[0])} for index, result in enumerate(results)
    ]
    ranked = sorted(ranked, key=lambda entry: -entry["relevance_score"])[: body.top_n]
    for entry in ranked:
        if cut := inputs[entry["index"]].truncated_tokens:
            entry["truncated_tokens"] = cut
        if body.return_documents:
            entry["document"] = {"text": documents[entry["index"]]}
    usage = Usage.of(inputs, results)
    reply: Ranking = {"model": model.name, "results": ranked, "usage": usage.of_input()}
    return Reply(dict(reply), usage)
