"""Every option, sorted by whom it is for. Each is declared once, as a field of one of four models:

`JobRequest` for the service, `ExportQuery` for the results, `ClientOptions` for this side, and `ModelFlags`
for a model that is loaded here. A field is a keyword in Python and a flag of the commands, by the same name.
"""

import json
import os
import reprlib
from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass, replace
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any, Self, TypeVar, get_args, get_origin

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, FilePath, PositiveInt, ValidationError
from pydantic_core import PydanticSerializationError, to_jsonable_python

from ..engine.model_info import Backend, Dtype, EngineOptions, Kind, Quantization
from ..protocol.bodies import BODY_TYPES
from ..protocol.errors import RequestError
from ..protocol.exports import ExportQuery
from ..protocol.jobs import JobFilter, JobRequest, RetryRequest
from .errors import OptionError
from .option_files import with_contents

Checked = TypeVar("Checked", bound=BaseModel)
PathText = Annotated[
    str, BeforeValidator(lambda path: os.fspath(path) if isinstance(path, os.PathLike) else path)
]


class ClientOptions(BaseModel):
    """What the client acts on by itself. None of it is sent."""

    model_config = ConfigDict(frozen=True)

    output: PathText | None = Field(
        None, description="A .jsonl, .csv or .parquet file, or a folder/ for Parquet parts; also in s3://."
    )
    template_file: PathText | None = Field(None, description="A file that holds the `template`.")
    system_file: PathText | None = Field(None, description="A file that holds the `system_template`.")
    models: dict[str, PathText] | None = Field(
        None, description="The model that a name in `stages` stands for. Repeatable."
    )
    update: bool = Field(
        False, description="Run only the rows that are new, changed or failed since the output was written."
    )
    restart: bool = Field(False, description="Drop an interrupted run's results.")


def _token_ids(given: object) -> object:
    words = given.replace(",", " ").split() if isinstance(given, str) else given
    if isinstance(given, str) and not all(word.isdecimal() for word in words):  # type: ignore[attr-defined]
        raise ValueError("give whole numbers, such as 2,11")
    return words


class ModelFlags(BaseModel):
    """`EngineOptions` as people give them."""

    model_config = ConfigDict(frozen=True)

    kind: Kind | None = Field(None, description="Unset: what the model's files say.")
    revision: str | None = Field(None, description="A branch, tag or commit on the hub.")
    device: str | None = Field(None, description="cpu, cuda or cuda:N. Unset: a GPU if there is one.")
    tensor_parallel: PositiveInt = Field(
        1, description="Split the model over this many GPUs, from --device on; on a CPU, processes. Unset: 1."
    )
    dtype: Dtype | None = Field(
        None, description="Unset: the checkpoint's, or float32 on a CPU that lacks that type."
    )
    quantize: Quantization | None = Field(
        None, description="Round the weights while loading, which changes answers. int8 is for a CPU."
    )
    reproducible: bool | None = Field(
        None, description="Give the same bits whatever the batch. Unset: on for a packed model on an x86 CPU."
    )
    backend: Backend | None = Field(None, description="Unset: packed where the model allows it.")
    max_model_len: PositiveInt | None = Field(
        None, description="The most tokens in a prompt and its answer. Unset: the model's."
    )
    chat_template: FilePath | None = Field(
        None, description="A Jinja file, in place of the model's template."
    )
    stop_token_ids: Annotated[tuple[int, ...], BeforeValidator(_token_ids)] = Field(
        (), description="Token ids that end an answer, beside the model's own."
    )
    trust_remote_code: bool = Field(False, description="Run the Python code in the model's repository.")
    route: str | None = Field(
        None, description="Serve an embedder's way with a query, a document or another task."
    )
    lora: dict[Annotated[str, Field(min_length=1)], PathText] = Field(
        {}, description="Serve a peft adapter as the model NAME, on its base's worker. Repeatable."
    )
    ignore_weights: list[str] = Field(
        [], description="Stored weights that may stay unused, such as 'draft.*'. Repeatable."
    )
    memory_fraction: float = Field(
        EngineOptions("").memory_fraction,
        ge=0.01,
        le=1,
        description="The share of a GPU's memory to use. On a CPU it scales the KV cache. Unset: 0.9.",
    )
    eager: bool = Field(False, description="Do without CUDA graphs.")
    max_sequences: PositiveInt | None = Field(None, description="The most sequences in a batch.")
    max_step_tokens: PositiveInt | None = Field(None, description="The most tokens in one step.")
    cache_tokens: PositiveInt | None = Field(None, description="The KV cache's size. Unset: from memory.")


FLAG_VARIABLES = {name: f"BATCHYARD_{name.upper()}" for name in ("device", "dtype", "memory_fraction")}
INPUT_FIELDS = frozenset({"memo_file_id", "inputs", "input_file_id", "input_file_ids"})  # an `Order` has them
JOB_OPTIONS = JobRequest.model_fields.keys() - INPUT_FIELDS
REQUEST_FIELDS = {name for body in BODY_TYPES.values() for name in body.model_fields} | {"reward_model"}
SERVICE_ONLY = frozenset({"priority", "completion_window", "webhook_url", "output_expires_after"})
RUN_ONLY = frozenset({"restart", *ModelFlags.model_fields}) - JOB_OPTIONS - REQUEST_FIELDS


@dataclass(frozen=True, slots=True)
class Options:
    """A job's options, checked. `request` and `export` hold, as JSON, only what differs from the default."""

    request: dict[str, Any]  # the body of POST /v1/jobs, less its input
    export: dict[str, Any]
    own: ClientOptions

    @classmethod
    def of(cls, keywords: Mapping[str, Any]) -> Self:
        named = {*JOB_OPTIONS, *ExportQuery.model_fields, *ClientOptions.model_fields}
        refuse_unknown(keywords, named | REQUEST_FIELDS)
        given = with_contents({name: value for name, value in keywords.items() if value is not None})
        request = _with_fields(_as_json(JobRequest, given), given, named)
        job_request(request)
        return cls(request, export_query(given), _checked(ClientOptions, given))


def job_request(request: Mapping[str, Any]) -> JobRequest:
    """Checked, as if its rows had been uploaded."""
    return _checked(JobRequest, request if "input_url" in request else {"input_file_id": "", **request})


def retry_request(keywords: Mapping[str, Any]) -> dict[str, Any]:
    named = {*RetryRequest.model_fields, "template_file"}
    refuse_unknown(keywords, named | REQUEST_FIELDS - JOB_OPTIONS)
    given = with_contents({name: value for name, value in keywords.items() if value is not None})
    request = _with_fields(_as_json(RetryRequest, given), given, named)
    _checked(RetryRequest, request)
    return request


def job_filter(keywords: Mapping[str, Any]) -> dict[str, Any]:
    _checked(JobFilter, query := _as_json(JobFilter, keywords))
    return query


def export_query(given: Mapping[str, Any]) -> dict[str, Any]:
    """Those of the options that are the export's."""
    query = _as_json(ExportQuery, given)
    _checked(ExportQuery, query)
    return query


def engine_options(given: Mapping[str, Any]) -> EngineOptions:
    """From those of the options that are model flags, and from the variables. The caller sets `model`."""
    variables = {name: os.environ.get(variable) or None for name, variable in FLAG_VARIABLES.items()}
    flags = _checked(ModelFlags, _as_json(ModelFlags, variables) | _as_json(ModelFlags, given))
    template = flags.chat_template.read_text(encoding="utf-8-sig") if flags.chat_template else None
    converted: dict[str, Any] = {"chat_template": template, "ignore_weights": tuple(flags.ignore_weights)}
    converted["lora"] = tuple((name, _expanded(path)) for name, path in flags.lora.items())
    return EngineOptions(model="", **dict(flags) | converted)


def with_model(flags: EngineOptions, model: str) -> EngineOptions:
    return replace(flags, model=_expanded(model))


def _expanded(model: str) -> str:
    return str(Path(model).expanduser()) if model.startswith("~") else model


def refuse_unknown(keywords: Iterable[str], known: Iterable[str]) -> None:
    known = set(known)
    for name in keywords:
        if name not in known:
            close = get_close_matches(name, known | RUN_ONLY, n=1)
            hint = f" Did you mean `{close[0]}`?" if close and close != [name] else ""
            raise OptionError(f"`{name}` is not an option here.{hint}")


def refuse_misplaced(keywords: Mapping[str, Any], names: Iterable[str], reason: str) -> None:
    for name in sorted(names):
        if keywords.get(name) is not None:
            raise OptionError(f"`{name}` {reason}.")


def plain_type(annotation: Any) -> Any:
    """A field's type, without its constraints and its `| None`."""
    members = [member for member in get_args(annotation) if member is not type(None)]
    if get_origin(annotation) is Annotated or (len(members) == 1 and len(get_args(annotation)) == 2):
        return plain_type(members[0])
    return annotation


def _as_json(model: type[BaseModel], given: Mapping[str, Any]) -> dict[str, Any]:
    """The model's own among the options. Several names may be given as one text, with commas."""
    values = {}
    for name, field in model.model_fields.items():
        if (value := given.get(name)) is None:
            continue
        kind = plain_type(field.annotation)
        if isinstance(value, str) and get_origin(kind) is list and plain_type(get_args(kind)[0]) is str:
            value = [word.strip() for word in value.split(",") if word.strip()]
        if (value := _json(name, value)) != field.default:
            values[name] = value
    return values


def _json(name: str, value: object) -> Any:
    if isinstance(value, str):  # as it is, even with the half of a surrogate pair that a terminal can give
        return value
    try:
        plain = to_jsonable_python(value, fallback=lambda number: number.tolist())  # numpy's
        json.dumps(plain, allow_nan=False)
    except (PydanticSerializationError, AttributeError, ValueError):
        raise OptionError(f"`{name}` cannot be sent as JSON: {reprlib.repr(value)}.") from None
    return plain


def _with_fields(request: dict[str, Any], given: Mapping[str, Any], named: Container[str]) -> dict[str, Any]:
    """A keyword that is not among the `named` options is a request field, which goes into `params`."""
    fields = {name: _json(name, value) for name, value in given.items() if name not in named}
    params = request.get("params", {})
    if not fields or not isinstance(params, dict):  # which is refused next
        return request
    if twice := sorted(params.keys() & fields.keys()):
        raise OptionError(f"`{twice[0]}` is given both as a keyword and in `params`.")
    return request | {"params": params | fields}


def _checked(model: type[Checked], values: Mapping[str, Any]) -> Checked:
    try:
        return model.model_validate(values)
    except ValidationError as error:
        problem = error.errors()[0]
        if len(problem["loc"]) > 2:  # deep within an option, such as one of `questions`
            raise OptionError(RequestError.from_pydantic(error.errors()).message) from None
        place = f"`{problem['loc'][0]}`: " if problem["loc"] else ""
        raise OptionError(place + problem["msg"].removeprefix("Value error, ")) from None
