"""The body of /v1/systemone, as transformers has it: typed questions about a state."""

from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, field_validator

from .fields import Body, Fields, Name, check_text

DECISIONS: Literal["/v1/systemone"] = "/v1/systemone"
LABEL = "label"  # the one question that a list of labels stands for
MAX_QUESTIONS = 64
MAX_OPTIONS = 1000  # a model reads as many as it has labels for, which as a rule is 26

Content = str | dict[str, Any] | list[Any]


class ChoiceQuestion(Fields):
    type: Literal["choice"]
    instructions: Content | None = None
    criteria: dict[str, Content | None] = Field(
        min_length=1, max_length=MAX_OPTIONS, description="Each option, with its description or null."
    )

    @property
    def options(self) -> list[str]:
        return list(self.criteria)


class ScoreQuestion(Fields):
    type: Literal["score"]
    instructions: Content | None = None
    criteria: list[Content] = Field(
        min_length=1, max_length=MAX_OPTIONS, description="The levels, lowest first. They count from 0."
    )

    @property
    def options(self) -> list[str]:
        return [str(level) for level in range(len(self.criteria))]


class NoulQuestion(Fields):
    type: Literal["noul"]
    instructions: Content | None = None
    criteria: dict[Literal["true", "false"], Content | None] | None = Field(
        None, description="What yes and no mean."
    )

    @property
    def options(self) -> list[str]:
        """Its answer is itself the one probability."""
        return []


Question = Annotated[ChoiceQuestion | ScoreQuestion | NoulQuestion, Field(discriminator="type")]


def probability_column(name: str, option: str) -> str:
    return f"{name}_p_{option}"


def columns_for(questions: Mapping[str, Question]) -> dict[str, Literal["str", "float"]]:
    """The columns that their answers fill, each with its type."""
    columns: dict[str, Literal["str", "float"]] = {}
    for name, question in questions.items():
        for column in (name, *(probability_column(name, option) for option in question.options)):
            if column in columns:
                raise ValueError(f"two questions would fill the column {column!r:.100}; rename one")
            columns[column] = "str" if column == name and question.type == "choice" else "float"
    return columns


def _check_columns(questions: dict[str, Question]) -> dict[str, Question]:
    columns_for(questions)
    return questions


Questions = Annotated[
    dict[str, Question],
    Field(min_length=1, max_length=MAX_QUESTIONS),
    AfterValidator(_check_columns),
    BeforeValidator(check_text),
]


def one_choice(labels: Iterable[str]) -> dict[str, Any]:
    """The questions that a list of labels stands for, as JSON."""
    return {LABEL: {"type": "choice", "criteria": dict.fromkeys(labels)}}


class Asset(Fields):
    type: Literal["image"] = "image"
    format: str | None = Field(None, description="The image's own bytes outrank it.")
    data_base64: str


class DecisionBody(Body):
    state: Content = Field(description="What the questions are about: a text, or any JSON object or list.")
    questions: Questions
    assets: dict[Name, Asset | str] = Field(
        {}, description="Images, or their URLs. The model sees each where a text has its key."
    )

    @field_validator("add_special_tokens")
    @classmethod
    def _adds_nothing(cls, add: bool) -> bool:
        if add:
            raise ValueError("a decision's template writes its own; leave it out")
        return add
