"""Makes a job's stages, as they are stored, from its request."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from pydantic import BaseModel

from ..protocol.bodies import BODY_TYPES, ENDPOINT_KINDS, with_params
from ..protocol.errors import RequestError
from ..protocol.jobs import JobRequest
from ..protocol.stages import STAGE_TYPES
from ..rows.images import column_names
from ..rows.spec import Stage
from ..rows.templates import columns_in
from .flows import Models
from .operations import OPERATIONS


def stages_of(request: JobRequest, models: Models | None = None) -> list[Stage] | None:
    """Those that the user wrote, or that `chunk` is short for. None for any other job."""
    if request.stages:
        stages = with_image_column(as_stored(request.stages), request.image_column, models or {})
        return with_defaults(stages, request.params)
    if request.chunk is None:
        return None
    sizes = {"tokens": request.chunk, "overlap": request.overlap or 0}
    stages = [
        Stage("split", request.model, None, None, {"column": "input", "output": "chunk", **sizes}),
        Stage("embed", request.model, "embedding", None, {"template": "{chunk}", "output": "embedding"}),
        Stage("pool", fields={"column": "embedding"}),
    ]
    return with_defaults(stages if request.pool else stages[:2], request.params)


def as_stored(given: Sequence[BaseModel]) -> list[Stage]:
    stages = []
    for each in given:
        fields = each.model_dump(exclude_none=True, by_alias=True)
        if "params" in fields:
            fields["params"] = {name: value for name, value in fields["params"].items() if value is not None}
        kinds = OPERATIONS[op := fields.pop("op")].kinds
        stages.append(
            Stage(op, fields.pop("model", None), kinds[0] if len(kinds) == 1 else None, None, fields)
        )
    return stages


def with_image_column(stages: list[Stage], image_column: str | None, models: Models) -> list[Stage]:
    """A job's goes to each stage that begins with a model that takes images, unless a stage names it."""
    if image_column is None:
        return stages
    names = dict.fromkeys([image_column, *column_names(image_column, {})])
    texts = (each.fields.get(name, "") for each in stages for name in ("template", "state"))
    if any(columns_in(text, names) for text in texts) or any(
        "image_column" in each.fields for each in stages
    ):
        return stages
    asking = [
        each
        for each in stages
        if "image_column" in STAGE_TYPES[each.op].model_fields and "continues" not in each.fields
    ]
    if not asking:
        raise RequestError("`image_column` needs a generate or a decide stage", param="image_column")
    blind = {name for name, info in models.items() if not info.image_placeholder}
    seeing = [each for each in asking if each.model not in blind] or asking  # which are then refused
    given = {"image_column": image_column}
    return [replace(each, fields=each.fields | given) if each in seeing else each for each in stages]


def with_defaults(stages: Sequence[Stage], params: Mapping[str, Any], *, win: bool = False) -> list[Stage]:
    """Each of a job's `params` goes to the stages that take it. A stage's own stays, unless they `win`."""
    if type(params.get("seed") or 0) is not int:
        raise RequestError("`params.seed` must be a whole number", param="params.seed")
    unused, changed = params.keys() - {"seed"}, []
    for stage in stages:
        own_route = OPERATIONS[stage.op].endpoint
        routes = [
            route
            for route, kind in ENDPOINT_KINDS.items()
            if kind == stage.kind and own_route in (route, None)
        ]
        known = {name for route in routes for name in BODY_TYPES[route].model_fields} - {"seed"}
        if "params" in STAGE_TYPES[stage.op].model_fields and (names := params.keys() & known):
            given, own = {name: params[name] for name in sorted(names)}, stage.fields.get("params", {})
            left = {name: value for name, value in own.items() if name not in names or not win}
            merged = with_params(given, left) if win else with_params(own, given)
            merged = {name: value for name, value in merged.items() if value is not None}
            merged |= {"seed": own["seed"]} if "seed" in own else {}
            stage, unused = replace(stage, fields=stage.fields | {"params": merged}), unused - names
        changed.append(stage)
    if unused:
        message = f"no stage takes `{min(unused)}`, which is among the job's `params`"
        raise RequestError(message, code="unknown_parameter", param=f"params.{min(unused)}")
    return changed
