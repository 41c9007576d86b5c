"""SGLang's and OpenRLHF's reward routes, translated to /v1/rewards."""

from typing import Any

from fastapi import APIRouter
from fastapi.concurrency import run_in_threadpool

from ...protocol.bodies.other_clients import Classification, ClassifyBody, GetRewardBody, Rewards, ScoringBody
from ...protocol.bodies.replies import Reward
from ...protocol.errors import RequestError
from ...store.models import Model
from ..dependencies import Db
from .calls import Call
from .choosing import choose_model

router = APIRouter(tags=["other clients"])


@router.post("/classify", response_model_exclude_none=True, operation_id="classify")
@router.post("/judge", response_model_exclude_none=True, operation_id="judge")
async def classify(body: ClassifyBody, call: Call, database: Db) -> Classification | list[Classification]:
    """SGLang's route: the head's logits for one input, or for each of a list."""
    model = await run_in_threadpool(choose_model, database, body.model, "reward model", _scores)
    sent = body.model_dump(exclude_none=True)
    inputs = {"messages": sent.get("conv"), "input": sent.get("text", sent.get("input_ids"))}
    answers = [
        Classification(embedding=reward["logits"], truncated_tokens=reward.get("truncated_tokens"))
        for reward in await _score(call, model, body, inputs)
    ]
    return answers if body.is_list else answers[0]


@router.post("/get_reward", response_model_exclude_none=True)
async def get_reward(body: GetRewardBody, call: Call, database: Db) -> Rewards:
    """OpenRLHF's route: one score for each rendered text."""
    model = await run_in_threadpool(
        choose_model, database, body.model, "one-label reward model", _has_one_label
    )
    if _scores(model) and not _has_one_label(model):
        message = f'"{model.name}" has {model.info.output_size} labels, but a reward is one; use /classify'
        raise RequestError(message, param="model")
    rewards = await _score(call, model, body, {"input": body.query})
    cuts = [reward.get("truncated_tokens", 0) for reward in rewards]
    return Rewards(
        rewards=[reward["logits"][0] for reward in rewards], truncated_tokens=cuts if any(cuts) else None
    )


async def _score(call: Call, model: Model, body: ScoringBody, inputs: dict[str, Any]) -> list[Reward]:
    options = {"model": model.name, "truncate": body.truncate, "add_special_tokens": body.add_special_tokens}
    return list((await call("/v1/rewards", inputs | options))["data"])


def _scores(model: Model) -> bool:
    return model.kind == "reward"


def _has_one_label(model: Model) -> bool:
    return _scores(model) and model.info.output_size == 1
