"""A job's stages as operations that are ready to run."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from pydantic import BaseModel

from ..engine.model_info import ModelInfo
from ..protocol.bodies import Endpoint
from ..protocol.errors import RequestError
from ..protocol.exports import OutputOptions
from ..protocol.jobs import JobKind
from ..protocol.limits import past_limit
from ..protocol.stages import STAGE_TYPES, stage_name
from ..rows.parsing import ParsedRow
from ..rows.spec import Stage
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


def _parsed(stage: Stage) -> BaseModel | None:
    if stage.op not in STAGE_TYPES:
        return None
    return STAGE_TYPES[stage.op].model_validate({"op": stage.op, "model": stage.model, **stage.fields})
