"""The routes that answer one request, and how their bodies are checked."""

from collections.abc import Mapping
from typing import Any, Literal

from pydantic import ValidationError

from ..errors import RequestError
from .decisions import DecisionBody
from .fields import Body
from .generation import ChatBody, CompletionBody
from .pooling import EmbeddingBody, RerankBody, RewardBody, ScoreBody
from .responses import ResponsesBody

Endpoint = Literal[
    "/v1/chat/completions",
    "/v1/completions",
    "/v1/responses",
    "/v1/systemone",
    "/v1/embeddings",
    "/v1/rewards",
    "/v1/rerank",
    "/v1/score",
]

ENDPOINT_KINDS: Mapping[Endpoint, Literal["generation", "embedding", "reward"]] = {
    "/v1/chat/completions": "generation",
    "/v1/completions": "generation",
    "/v1/responses": "generation",
    "/v1/systemone": "generation",
    "/v1/embeddings": "embedding",
    "/v1/rewards": "reward",
    "/v1/rerank": "reward",
    "/v1/score": "reward",
}

BODY_TYPES: Mapping[Endpoint, type[Body]] = {
    "/v1/chat/completions": ChatBody,
    "/v1/completions": CompletionBody,
    "/v1/responses": ResponsesBody,
    "/v1/systemone": DecisionBody,
    "/v1/embeddings": EmbeddingBody,
    "/v1/rewards": RewardBody,
    "/v1/rerank": RerankBody,
    "/v1/score": ScoreBody,
}

_LENGTH_SYNONYMS = frozenset({"max_tokens", "max_completion_tokens"})


def parse_body(endpoint: Endpoint, body: object, max_n: int) -> Body:
    try:
        return BODY_TYPES[endpoint].model_validate(body, context={"max_n": max_n})
    except ValidationError as error:
        raise RequestError.from_pydantic(error.errors()) from None


def check_params(endpoint: Endpoint, params: Mapping[str, Any], max_n: int) -> None:
    """Refuse a job's `params` unless each is a valid field of the route. The rows supply what is missing."""
    for name in ("model", "stream"):
        if params.get(name):
            raise RequestError(f'"params.{name}" is not a supported field', param=f"params.{name}")
    try:
        BODY_TYPES[endpoint].model_validate(params, context={"max_n": max_n})
    except ValidationError as error:
        problems = [e for e in error.errors() if e["type"] != "missing" or len(e["loc"]) > 1]
        if problems:
            refusal = RequestError.from_pydantic(problems)
            raise RequestError(
                f"params for {endpoint}: {refusal.message}", code=refusal.code, param=refusal.param
            ) from None


def with_params(body: Mapping[str, Any], params: Mapping[str, Any]) -> dict[str, Any]:
    """A row's body, with the job's params for what it lacks. Their seed is the job's, so it stays out."""
    own = {name: value for name, value in body.items() if value is not None}
    left_out = {"seed"} if _LENGTH_SYNONYMS.isdisjoint(own) else {"seed", *_LENGTH_SYNONYMS}
    return {name: value for name, value in params.items() if name not in left_out} | own


def full_path(url: str) -> str:
    """Azure's batch files leave out the `/v1`."""
    return "/v1/" + url.strip("/").removeprefix("v1/")
