"""A job's `stages`, as the user writes them. Each operation has one class here."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import (
    BaseModel,
    BeforeValidator,
    Field,
    StrictBool,
    StrictFloat,
    StrictInt,
    StrictStr,
    ValidationError,
    model_validator,
)

from .bodies.decisions import Questions
from .bodies.fields import Fields, Name, Params
from .errors import RequestError

MAX_STAGES = 32
MAX_PATTERN_CHARACTERS = 1000

ModelName = Annotated[str, Field(min_length=1)]
Template = Annotated[str, Field(min_length=1)]
Scalar = StrictBool | StrictInt | StrictFloat | Annotated[StrictStr, Field(max_length=2**20)]
Tokens = Annotated[int, Field(ge=1, le=2**30)]
Overlap = Annotated[int, Field(ge=0, le=2**30)]


class GenerateStage(Fields):
    """A record for each of `n` answers."""

    op: Literal["generate"]
    model: ModelName
    template: Template
    output: Name = "output"
    system: Template | None = Field(None, description="Sent as it is.")
    system_template: Template | None = Field(None, description="The same, with columns filled in.")
    params: Params = {}  # noqa: RUF012
    schema: Params | None = Field(None, description="Each of its fields gets a column.")  # type: ignore[assignment]
    continues: Name | None = Field(None, description="An earlier `output`, whose conversation goes on.")
    image_column: Name | None = Field(None, description="Its images come before the text.")

    @model_validator(mode="after")
    def _has_one_system(self) -> Self:
        if [self.system, self.system_template, self.continues].count(None) < 2:
            raise ValueError("give only one of `system`, `system_template` and `continues`")
        return self


class EmbedStage(Fields):
    """Adds a vector."""

    op: Literal["embed"]
    model: ModelName
    template: Template
    output: Name = "embedding"
    params: Params = {}  # noqa: RUF012


class ScoreStage(Fields):
    """Adds a reward."""

    op: Literal["score"]
    model: ModelName
    prompt: Template
    response: Template
    output: Name = "score"
    params: Params = {}  # noqa: RUF012


class DecideStage(Fields):
    """Adds `NAME` for each question, and `NAME_p_OPTION` for each of its options."""

    op: Literal["decide"]
    model: ModelName
    state: Template
    questions: Questions
    image_column: Name | None = Field(None, description="Its images come before the text.")
    params: Params = {}  # noqa: RUF012


class SplitStage(Fields):
    """A record for each chunk, with `OUTPUT_start` and `OUTPUT_end` in characters."""

    op: Literal["split"]
    column: Name
    model: ModelName = Field(description="Whose tokens are counted.")
    tokens: Tokens
    overlap: Overlap = 0
    output: Name = "chunk"

    @model_validator(mode="after")
    def _moves_on(self) -> Self:
        if self.overlap >= self.tokens:
            raise ValueError("`overlap` must be less than a chunk's tokens")
        return self


class ExtractStage(Fields):
    """Adds a pattern's last match (its first group, if it has one), or null."""

    op: Literal["extract"]
    column: Name
    pattern: str = Field(min_length=1, max_length=MAX_PATTERN_CHARACTERS, description="In RE2's syntax.")
    output: Name = "match"


class KeepStage(Fields):
    """Drops the records that fail any of the conditions."""

    op: Literal["keep"]
    column: Name
    equals: Scalar | None = None
    one_of: list[Scalar | None] | None = Field(None, min_length=1, max_length=10_000)
    at_least: float | None = None
    at_most: float | None = None
    is_null: bool | None = None

    @model_validator(mode="after")
    def _has_a_condition(self) -> Self:
        if [self.equals, self.one_of, self.at_least, self.at_most, self.is_null].count(None) == 5:
            raise ValueError("give `equals`, `one_of`, `at_least`, `at_most` or `is_null`")
        if self.at_least is not None and self.at_most is not None and self.at_least > self.at_most:
            raise ValueError("`at_least` is more than `at_most`, so nothing would be kept")
        return self


class BestStage(Fields):
    """Keeps the highest, best first."""

    op: Literal["best"]
    by: Name
    count: int = Field(1, ge=1)


class VoteStage(Fields):
    """Keeps the first record with the commonest value, and adds that value's share."""

    op: Literal["vote"]
    column: Name
    output: Name = "share"


class PoolStage(Fields):
    """One record, with the mean of the vectors, at unit length if they were."""

    op: Literal["pool"]
    column: Name


AnyStage = (
    GenerateStage
    | EmbedStage
    | ScoreStage
    | DecideStage
    | SplitStage
    | ExtractStage
    | KeepStage
    | BestStage
    | VoteStage
    | PoolStage
)
STAGE_TYPES: Mapping[str, type[BaseModel]] = {
    get_args(each.model_fields["op"].annotation)[0]: each for each in get_args(AnyStage)
}


def stage_name(place: int, op: str) -> str:
    """Users count from 1."""
    return f"stage {place + 1} ({op})"


def _parsed(place: int, given: Any) -> Any:
    if isinstance(given, BaseModel):
        return given
    op = given.get("op") if isinstance(given, dict) else None
    if not isinstance(op, str) or op not in STAGE_TYPES:
        fault = "needs an `op`" if op is None else f"has the unknown operation {op!r:.60}"
        raise ValueError(f"stage {place + 1} {fault}; the operations are {', '.join(STAGE_TYPES)}")
    try:
        return STAGE_TYPES[op].model_validate(given)
    except ValidationError as error:
        bare = any(each["type"] == "string_type" and type(each["input"]) is dict for each in error.errors())
        hint = "; in YAML, put quotes around a text that starts with a brace" * bare
        message = RequestError.from_pydantic(error.errors()).message
        raise ValueError(f"{stage_name(place, op)}: {message}{hint}") from None


def _each_by_its_number(given: Any) -> Any:
    if not isinstance(given, list):
        return given
    if len(given) > MAX_STAGES:
        raise ValueError(f"there are {len(given):,} stages, and the limit is {MAX_STAGES}")
    return [_parsed(place, stage) for place, stage in enumerate(given)]


Stages = Annotated[
    list[Annotated[AnyStage, Field(discriminator="op")]],
    Field(min_length=1, max_length=MAX_STAGES),
    BeforeValidator(_each_by_its_number),
]
