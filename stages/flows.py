"""A job's stages as operations that are ready to run, and the making of those stages from a request."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from pydantic import BaseModel

from ..engine.model_info import ModelInfo
from ..protocol.bodies import BODY_TYPES, ENDPOINT_KINDS, Endpoint, with_params
from ..protocol.errors import RequestError
from ..protocol.exports import OutputOptions
from ..protocol.jobs import JobKind, JobRequest
from ..protocol.limits import past_limit
from ..protocol.stages import STAGE_TYPES, stage_name
from ..rows.images import column_names
from ..rows.parsing import ParsedRow
from ..rows.spec import Stage
from ..rows.templates import columns_in
from ..settings import Settings
from .columns import Column, Columns
from .operations import OPERATIONS
from .recipes import RECIPES
from .records import Operation

Models = Mapping[str, ModelInfo]


class Flow:
    def __init__(self, kind: JobKind, stages: Sequence[Stage], models: Models) -> None:
        """`models` may lack those that have not loaded yet."""
        self.stages = stages
        self.recipe = RECIPES[kind]
        self.is_users = kind == "stages"  # and not a recipe's
        self.columns = Columns()
        self.operations: list[Operation[Any]] = []
        for place, stage in enumerate(stages):
            operation = OPERATIONS[stage.op](_parsed(stage), models.get(stage.model or ""))
            self.columns.stage = stage_name(place, stage.op)
            with blaming(place, stage):
                operation.declare(self.columns)
            self.operations.append(operation)

    @classmethod
    def of(
        cls, kind: JobKind, stages: Sequence[Stage], provenance: Mapping[str, Mapping[str, Any]]
    ) -> "Flow":
        return cls(kind, stages, {name: ModelInfo(**info) for name, info in provenance.items()})

    @property
    def reads(self) -> list[str]:
        """Of the input."""
        return list(dict.fromkeys([*(need.path for need in self.columns.needs), *self.columns.images]))

    @property
    def endpoint(self) -> Endpoint:
        """The first that is asked."""
        return next((each.endpoint for each in self.operations if each.endpoint), "/v1/chat/completions")

    def cells_of(self, row: ParsedRow) -> Mapping[str, Any]:
        return self.recipe.cells(row) if row.cells is None else row.cells

    def answer_of(self, options: OutputOptions) -> Column:
        """The column whose conversations the shape `messages` gives."""
        answers = {name: column for name, column in self.columns.added.items() if column.conversation}
        if not answers:
            raise RequestError("`shape` messages needs the answers of a generate stage", param="shape")
        return answers.get(options.output_column or "") or [*answers.values()][-1]

    def check_output(self, options: OutputOptions) -> None:
        name, columns = options.output_column, self.columns
        if options.shape == "messages":
            self.answer_of(options)
        elif name is not None and name != columns.main and (name in columns.added or columns.main is None):
            fault = "which a stage adds already" if name in columns.added else "as no model adds a column"
            raise RequestError(f"`output_column` cannot be {name!r}, {fault}", param="output_column")


def checked_flow(stages: Sequence[Stage], models: Models, settings: Settings) -> Flow:
    """Refuses all that can be refused without the rows, at the first stage that is at fault."""
    for place, stage in enumerate(stages):
        model, kinds = models.get(stage.model or ""), OPERATIONS[stage.op].kinds
        flow = Flow("stages", stages[: place + 1], models)
        with blaming(place, stage):
            if model and model.kind not in kinds:
                message = (
                    f"{stage.model} is a model for {model.kind}, and this needs one for {' or '.join(kinds)}"
                )
                raise RequestError(message, code="wrong_model_kind", param="model")
            flow.operations[place].check(settings.max_n)
            if type(stage.fields.get("params", {}).get("seed", 0)) is not int:
                raise RequestError("`params.seed` must be a whole number", param="params.seed")
            if (count := flow.columns.most_records) > (limit := settings.max_records):
                message = past_limit(f"a row could have {count:,} records here", "max_records", limit)
                raise RequestError(message, code="too_many_records")
    return flow


@contextmanager
def blaming(place: int, stage: Stage) -> Iterator[None]:
    try:
        yield
    except RequestError as error:
        param = f"stages[{place}]" + (f".{error.param}" if error.param else "")
        message = f"{stage_name(place, stage.op)}: {error.message}"
        raise RequestError(message, status_code=error.status_code, code=error.code, param=param) from None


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


def _parsed(stage: Stage) -> BaseModel | None:
    if stage.op not in STAGE_TYPES:
        return None
    return STAGE_TYPES[stage.op].model_validate({"op": stage.op, "model": stage.model, **stage.fields})
