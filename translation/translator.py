"""Checks a body, hands it to its route, and checks what the engine gives back."""

import copy
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from ..engine.model_info import ModelInfo
from ..engine.requests import Failed, Generated, Pooled, Request, Result
from ..protocol.bodies import ENDPOINT_KINDS, Endpoint, parse_body
from ..protocol.bodies.generation import GenerationBody
from ..protocol.errors import RequestError
from ..settings import Settings
from . import chat, completions, decisions, embeddings, framing, remarks, responses, rewards, scores
from .batching import Tokenizing, each, run
from .encoding import check_unicode
from .images import ImageReader
from .records import Order, Origin, Prepared, Reply, ServedModel
from .tokenizer import TextError, Tokenizer

_ROUTES: Mapping[Endpoint, Callable[[ServedModel, Any, Origin], Tokenizing[Prepared]]] = {
    "/v1/chat/completions": chat.prepare,
    "/v1/completions": completions.prepare,
    "/v1/responses": responses.prepare,
    "/v1/systemone": decisions.prepare,
    "/v1/embeddings": embeddings.prepare,
    "/v1/rewards": rewards.prepare,
    "/v1/rerank": rewards.prepare_rerank,
    "/v1/score": scores.prepare,
}


class Translator:
    """Translates for one model. One thread may prepare while another replies.

    A row that must fail gives a `RequestError`.
    """

    def __init__(
        self,
        model_name: str,
        info: ModelInfo,
        tokenizer_files: Mapping[str, bytes],
        *,
        max_n: int,
        trust_remote_code: bool = False,
        settings: Settings | None = None,
    ) -> None:
        """`settings` has the limits on images. Unset, they are the defaults, and no URL is fetched."""
        self._image_reader = ImageReader(info, tokenizer_files, settings or Settings.model_construct())
        tokenizer = Tokenizer(tokenizer_files, trust_remote_code=trust_remote_code)
        self._max_n = max_n
        self._serve(model_name, info, tokenizer)

    def for_model(self, model_name: str, info: ModelInfo) -> "Translator":
        """For another model with the same tokenizer, which is then in memory only once."""
        other = copy.copy(self)
        vars(other).pop("framing_tokens", None)
        other._serve(model_name, info, self._model.tokenizer)
        return other

    def _serve(self, model_name: str, info: ModelInfo, tokenizer: Tokenizer) -> None:
        self._model = ServedModel(model_name, info, tokenizer, info.fingerprint, self._image_reader)
        self._lacking = remarks.on_model(info)
        self._model_within = functools.lru_cache(maxsize=16)(self._with_length)

    def prepare_all(self, orders: Sequence[Order]) -> list[Prepared | Exception]:
        """A row that fails has its exception in its place. The rows' texts are tokenized in batches."""
        try:
            return run(each(map(self._attempt, orders)), self._model.tokenizer.ids)
        except Exception as error:  # the tokenizer failed on a batch, and does not say on which text
            return [error] if len(orders) == 1 else [self.prepare_all([order])[0] for order in orders]

    def prepare(
        self,
        endpoint: Endpoint,
        body: Mapping[str, Any],
        seed: int,
        scope: str,
        max_length: int | None = None,
    ) -> Prepared:
        """One `Order`, whose exception is raised."""
        return run(self._prepare(Order(endpoint, body, seed, scope, max_length)), self._model.tokenizer.ids)

    def reply(self, prepared: Prepared, results: Sequence[Result]) -> Reply:
        for result in results:
            if isinstance(result, Failed):
                raise RequestError(result.message, code=result.code)
        requests = prepared.requests
        if len(results) != len(requests) or not all(map(self._answers, requests, results)):
            message = "the engine's results do not match the request in number or type"
            raise RequestError(message, status_code=500, code="engine_error")
        reply, sampling = prepared.build_reply(results), requests[0].sampling
        noticed = remarks.on_answers(sampling, reply.body) if sampling else ()
        everything = (*prepared.remarks, *reply.remarks, *noticed, *self._lacking)
        return reply if everything == reply.remarks else replace(reply, remarks=everything)

    def token_spans(self, text: str) -> list[tuple[int, int]]:
        try:
            check_unicode(text)
            return self._model.tokenizer.spans(text)
        except TextError as error:
            raise RequestError(str(error), code="invalid_value") from None

    @functools.cached_property
    def framing_tokens(self) -> int:
        """The most that an embedder puts around a text: its special tokens, and a prefix or a template."""
        info = self._model.info
        if info.kind != "embedding":
            return 0
        bodies = ({"input": "a", "prompt_name": name} for name in (None, *info.prompts))
        framed = max(self.prepare("/v1/embeddings", body, 0, "").prompt_tokens for body in bodies)
        joins = any(info.prompts.values()) or framing.takes_messages(self._model)
        return framed - len(self.token_spans("a")) + 2 * joins  # a text's ends may then be spelled otherwise

    def _attempt(self, order: Order) -> Tokenizing[Prepared | Exception]:
        try:
            return (yield from self._prepare(order))
        except RequestError as error:
            error.__context__ = None
            return error.with_traceback(None)  # whose frames hold the row's rendered text and its tokens
        except Exception as error:  # one row's fault must not reach the others
            return error

    def _prepare(self, order: Order) -> Tokenizing[Prepared]:
        endpoint, body = order.endpoint, order.body
        model = self._model_within(order.max_length) if order.max_length else self._model
        check_kind(endpoint, model.name, model.info)
        parsed = parse_body(endpoint, {**body, "model": body.get("model") or model.name}, self._max_n)
        if parsed.model != model.name:
            message = f'"model" is "{parsed.model}", but this job runs on "{model.name}"'
            raise RequestError(message, param="model")
        if isinstance(parsed, GenerationBody) and parsed.stream:
            raise RequestError('"stream" is not supported in a job or a batch', param="stream")
        try:
            origin = Origin(order.seed, order.scope, int(order.created_at))
            return (yield from _ROUTES[endpoint](model, parsed, origin))
        except TextError as error:
            raise RequestError(str(error), code="invalid_value") from None

    def _with_length(self, max_length: int) -> ServedModel:
        return replace(self._model, info=replace(self._model.info, max_length=max_length))

    def _answers(self, request: Request, result: Result) -> bool:
        sampling = request.sampling
        if sampling is None:
            size = len(request.labels) or self._model.info.output_size
            return isinstance(result, Pooled) and result.values.shape == (size,)
        if not isinstance(result, Generated) or len(result.choices) != sampling.n:
            return False
        if sampling.prompt_logprobs and len(result.prompt_logprobs or ()) != len(request.token_ids) - 1:
            return False
        return sampling.logprobs is None or all(
            len(choice.logprobs or ()) == len(choice.token_ids) for choice in result.choices
        )


def check_kind(endpoint: Endpoint, model_name: str, info: ModelInfo) -> None:
    if ENDPOINT_KINDS[endpoint] != info.kind:
        routes = ", ".join(route for route, kind in ENDPOINT_KINDS.items() if kind == info.kind)
        message = f'"{model_name}" is served for {info.kind}, so it answers {routes}, not {endpoint}'
        raise RequestError(message, param="model")
