"""/v1/score, vLLM's route for pairs of texts, as rankings in another shape."""

from collections.abc import Sequence
from itertools import islice

from ..engine.requests import Pooled
from ..protocol.bodies.pooling import PoolingBody, RerankBody, ScoreBody
from ..protocol.bodies.replies import Score, ScoreList
from . import rewards
from .batching import Tokenizing, each
from .probabilities import sigmoid
from .records import Origin, Prepared, Reply, ServedModel, Usage


def prepare(model: ServedModel, body: ScoreBody, origin: Origin) -> Tokenizing[Prepared]:
    common = body.model_dump(include=set(PoolingBody.model_fields))
    rankings = yield from each(
        rewards.prepare_rerank(
            model, RerankBody.model_validate(common | {"query": query, "documents": documents}), origin
        )
        for query, documents in body.groups
    )

    def build_reply(results: Sequence[Pooled]) -> Reply:
        left = iter(results)
        replies = [ranking.build_reply(list(islice(left, len(ranking.requests)))) for ranking in rankings]
        return _as_scores(model, body, origin, origin.reply_id("score-", requests), replies)

    requests = tuple(request for ranking in rankings for request in ranking.requests)
    return Prepared(
        requests, build_reply, tuple(remark for ranking in rankings for remark in ranking.remarks)
    )


def _as_scores(
    model: ServedModel, body: ScoreBody, origin: Origin, reply_id: str, rankings: Sequence[Reply]
) -> Reply:
    scores: list[Score] = []
    for ranking in rankings:
        for entry in sorted(ranking.body["results"], key=lambda entry: entry["index"]):
            logit = entry["relevance_score"]
            value = sigmoid(logit) if body.use_activation else logit
            scores.append({"index": len(scores), "object": "score", "score": value})
            if "truncated_tokens" in entry:
                scores[-1]["truncated_tokens"] = entry["truncated_tokens"]
    usage = Usage(
        prompt_tokens=sum(ranking.usage.prompt_tokens for ranking in rankings),
        cached_tokens=sum(ranking.usage.cached_tokens for ranking in rankings),
    )
    reply: ScoreList = {
        "id": reply_id,
        "object": "list",
        "created": origin.created,
        "model": model.name,
        "data": scores,
        "usage": usage.of_input(),
    }
    return Reply(dict(reply), usage)
