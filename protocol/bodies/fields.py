"""What every request body has in common."""

import json
from typing import Annotated, Any, Literal, TypeVar
from warnings import filterwarnings

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, StrictInt, model_validator

# pydantic keeps a deprecated method of that name, which nothing here calls.
filterwarnings("ignore", 'Field name "schema" in "(JobRequest|JobObject|GenerateStage)" shadows', UserWarning)

MAX_INPUTS = 16_384  # texts, conversations or choices in one request

Item = TypeVar("Item")
Several = Annotated[list[Item], Field(min_length=1, max_length=MAX_INPUTS)]
TokenId = Annotated[StrictInt, Field(ge=0)]
TokenIds = Annotated[list[TokenId], Field(min_length=1)]
Inputs = str | TokenIds | Several[str] | Several[TokenIds]
Side = Literal["left", "right"]


def check_text(params: dict[str, Any]) -> dict[str, Any]:
    """They are shown with the job, and pydantic cannot write a key that is not valid Unicode."""
    try:
        json.dumps(params, ensure_ascii=False).encode()
    except UnicodeEncodeError:
        raise ValueError("half of a surrogate pair is not text") from None
    return params


Name = Annotated[str, Field(min_length=1, max_length=256)]
Params = Annotated[dict[str, Any], AfterValidator(check_text)]


class Fields(BaseModel):
    """A JSON object in which an unknown field is refused and a null means unset."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, fields: Any) -> Any:
        if isinstance(fields, dict) and None in fields.values():
            return {name: value for name, value in fields.items() if value is not None}
        return fields


class Body(Fields):
    model: str
    truncate: Side | None = Field(None, description="Which end to cut from an input that is too long.")
    add_special_tokens: bool | None = Field(
        None, description="Unset: added to text that does not begin with BOS, and never to a conversation."
    )
    user: str | None = None


def as_list(inputs: Inputs) -> list[str] | list[list[int]]:
    """One input or several, as several."""
    one = isinstance(inputs, str) or isinstance(inputs[0], int)
    return [inputs] if one else inputs  # type: ignore[return-value]
