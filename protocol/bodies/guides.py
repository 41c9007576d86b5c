"""vLLM's ways to hold an answer to a choice, a pattern or a schema."""

import functools
import json
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from .fields import Fields, Several
from .messages import Schema

MAX_PATTERN_CHARACTERS = 10_000


def pattern_terminal(pattern: str) -> str:
    """In llguidance's Lark dialect. `\\d` is an ASCII digit."""
    from llguidance import regex_to_lark

    return f"/{regex_to_lark(pattern, 'd')}/"


@functools.lru_cache(maxsize=64)
def _check_pattern(pattern: str) -> str:
    from llguidance import LLMatcher

    if fault := LLMatcher.validate_grammar(f"start: {pattern_terminal(pattern)}"):
        lines = fault.splitlines()
        reason = next((line for line in lines if line.startswith("error: ")), lines[0])
        raise ValueError(f"no answer can be held to this pattern: {reason.removeprefix('error: '):.300}")
    return pattern


def _decoded(schema: Any) -> Any:
    try:
        return json.loads(schema) if isinstance(schema, str) else schema
    except RecursionError:
        raise ValueError("the schema is nested too deeply") from None


Choices = Several[Annotated[str, Field(min_length=1, max_length=MAX_PATTERN_CHARACTERS)]]
Pattern = Annotated[
    str, Field(min_length=1, max_length=MAX_PATTERN_CHARACTERS), AfterValidator(_check_pattern)
]


class StructuredOutputs(Fields):
    choice: Choices | None = None
    regex: Pattern | None = None
    definition: Annotated[Schema, BeforeValidator(_decoded)] | None = Field(None, alias="json")
    json_object: Literal[True] | None = None

    @model_validator(mode="after")
    def _has_one_form(self) -> Self:
        if [self.choice, self.regex, self.definition, self.json_object].count(None) != 3:
            raise ValueError('give exactly one of "choice", "regex", "json" and "json_object"')
        return self

    @property
    def answer_schema(self) -> Schema | None:
        return {"type": "object"} if self.json_object else self.definition
