"""OpenAI's routes for one request, with decisions, rewards and rerank beside them."""

from collections.abc import Iterable
from typing import Any

from fastapi import APIRouter, Response

from ...protocol.bodies import Endpoint, replies
from ...protocol.bodies.decisions import DecisionBody
from ...protocol.bodies.generation import ChatBody, CompletionBody, GenerationBody
from ...protocol.bodies.pooling import EmbeddingBody, RerankBody, RewardBody, ScoreBody
from ...protocol.bodies.responses import ResponsesBody
from ..replies import JsonReply
from . import events
from .calls import Call

router = APIRouter(tags=["requests"])

_MAY_STREAM: dict[int | str, dict[str, Any]] = {
    200: {"content": {"text/event-stream": {"schema": {"type": "string"}}}}
}


@router.post("/v1/chat/completions", response_model=replies.ChatCompletion, responses=_MAY_STREAM)
async def create_chat_completion(body: ChatBody, call: Call) -> Response:
    """Answer a conversation through the model's chat template."""
    reply = await _answer(call, "/v1/chat/completions")
    return _stream(events.for_chat(reply, _wants_usage(body))) if body.stream else JsonReply(reply)


@router.post("/v1/completions", response_model=replies.Completion, responses=_MAY_STREAM)
async def create_completion(body: CompletionBody, call: Call) -> Response:
    """Continue or score raw prompts, given as text or token ids."""
    reply = await _answer(call, "/v1/completions")
    return _stream(events.for_completion(reply, _wants_usage(body))) if body.stream else JsonReply(reply)


@router.post("/v1/responses", response_model=replies.ModelResponse, responses=_MAY_STREAM)
async def create_response(body: ResponsesBody, call: Call) -> Response:
    """Answer with text or function calls. Nothing is stored."""
    reply = await _answer(call, "/v1/responses")
    return _stream(events.for_response(reply)) if body.stream else JsonReply(reply)


@router.post("/v1/systemone", response_model=replies.Decision)
async def decide(body: DecisionBody, call: Call) -> Response:
    """Answer typed questions about a state, with a probability for each option."""
    return JsonReply(await _answer(call, "/v1/systemone"))


@router.post("/v1/embeddings", response_model=replies.EmbeddingList)
async def create_embeddings(body: EmbeddingBody, call: Call) -> Response:
    """Embed texts or token ids."""
    return JsonReply(await _answer(call, "/v1/embeddings"))


@router.post("/v1/rewards", response_model=replies.RewardList)
async def create_rewards(body: RewardBody, call: Call) -> Response:
    """Score conversations, responses to a prompt, or rendered text."""
    return JsonReply(await _answer(call, "/v1/rewards"))


@router.post("/v1/rerank", response_model=replies.Ranking)
async def rerank(body: RerankBody, call: Call) -> Response:
    """Order documents by their relevance to a query."""
    return JsonReply(await _answer(call, "/v1/rerank"))


@router.post("/v1/score", response_model=replies.ScoreList)
async def score(body: ScoreBody, call: Call) -> Response:
    """Score pairs of texts, in the order given."""
    return JsonReply(await _answer(call, "/v1/score"))


async def _answer(call: Call, endpoint: Endpoint) -> dict[str, Any]:
    """The worker gets the body as it was sent, like a batch's line. Streaming is this process's business."""
    sent = await call.request.json()
    return await call(endpoint, {name: value for name, value in sent.items() if name != "stream"})


def _wants_usage(body: GenerationBody) -> bool:
    return body.stream_options is not None and body.stream_options.include_usage


def _stream(lines: Iterable[str]) -> Response:
    return Response("".join(lines), media_type="text/event-stream", headers={"Cache-Control": "no-store"})
