"""The flags that several commands share. Most are made from the fields that declare the options."""

import json
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, Literal, TypeVar, get_args, get_origin

import click
from pydantic import BaseModel

from ..client.options import (
    FLAG_VARIABLES,
    INPUT_FIELDS,
    SERVICE_ONLY,
    ClientOptions,
    ModelFlags,
    plain_type,
)
from ..protocol.exports import ExportQuery, OutputOptions
from ..protocol.jobs import FILE_OPTIONS, JobFilter, JobRequest, RetryRequest
from .help import Flag
from .terminal import warn

Function = TypeVar("Function", bound=Callable[..., Any])
FlagDecorator = Callable[[Any], Any]


def flags(*groups: Iterable[FlagDecorator]) -> Callable[[Function], Function]:
    """Gives a command these flags. Each arrives as a keyword, which is None if the flag was left out."""

    def decorate(function: Function) -> Function:
        for flag in reversed([flag for group in groups for flag in group]):
            function = flag(function)
        return function

    return decorate


def take(given: dict[str, Any], names: Iterable[str]) -> dict[str, Any]:
    """Moves these out of a command's keywords."""
    return {name: given.pop(name) for name in names if name in given}


def _params(_: object, __: object, texts: Iterable[str]) -> dict[str, object]:
    params: dict[str, object] = {}
    for text in texts:
        name, equals, spelled = text.partition("=")
        if not name or not equals:
            raise click.BadParameter(f"write NAME=VALUE, such as max_tokens=64, not {text!r}.")
        try:
            value = json.loads(spelled, parse_constant=str)
        except ValueError:
            value = spelled
        if params.get(name, value) != value:
            warn(f"--param {name} is given more than once; only the last, {json.dumps(value)}, counts.")
        params[name] = value
    return params


def _aliases(_: object, flag: click.Parameter, texts: Iterable[str]) -> dict[str, str] | None:
    parts = [text.partition("=") for text in texts]
    if not all(name and model for name, _, model in parts):
        example = "sql=./sql-adapter" if flag.name == "lora" else "chat=Qwen/Qwen3-0.6B"
        raise click.BadParameter(f"write {flag.metavar}, such as {example}.")
    named = {name: model for name, _, model in parts}
    if twice := [name for name, _, model in parts if named[name] != model]:
        raise click.BadParameter(f"the name {twice[0]} is given twice.")
    return named or None


def _column_names(_: object, __: object, text: str | None) -> list[str] | None:
    names = [name.strip() for name in text.split(",")] if text else []
    if "" in names:
        raise click.BadParameter("give each column a name of its own.")
    return names or None


def _unset_if_empty(_: object, __: object, value: object) -> object:
    return value or None


_TUNING = ("memory_fraction", "eager", "max_sequences", "max_step_tokens", "cache_tokens")
_SECTIONS = dict.fromkeys(FILE_OPTIONS, "File") | dict.fromkeys(_TUNING, "Tuning")
_SECTIONS |= dict.fromkeys(OutputOptions.model_fields, "Output")
# Where a flag is more than its field says: its spellings, and click's own arguments.
_SPELLINGS = {"model": ["--model", "-m"], "params": ["--param", "-p"], "output": ["--output", "-o"]}
_DETAILS: dict[str, dict[str, Any]] = {
    "params": {
        "metavar": "NAME=VALUE",
        "multiple": True,
        "callback": _params,
        "help": "A request field for every row, as JSON or text.",
    },
    "output_column": {"metavar": "NAME"},
    "stages": {"metavar": "FILE"},
    "models": {"metavar": "NAME=MODEL", "multiple": True, "callback": _aliases},
    "lora": {"metavar": "NAME=PATH", "multiple": True, "callback": _aliases},
    "template_file": {"metavar": "FILE"},
    "system_file": {"metavar": "FILE"},
    "schema": {"metavar": "FILE"},
    "questions": {"metavar": "FILE"},
    "endpoint": {"metavar": "PATH"},
    "output": {"metavar": "FILE"},
    "input_url": {"metavar": "URL"},
    "output_url": {"metavar": "URL"},
    "column_names": {"callback": _column_names},
    "skip_lines": {"callback": _unset_if_empty},
    "sheet": {"callback": _unset_if_empty},
    "chat_template": {"metavar": "FILE"},
    "stop_token_ids": {"metavar": "ID,ID"},
    "ignore_weights": {"metavar": "PATTERN", "multiple": True},
}


def flags_of(
    model: type[BaseModel], section: str, only: Iterable[str] | None = None, but: Iterable[str] = ()
) -> list[FlagDecorator]:
    """A flag for each of the model's fields. The client checks their values, as it does Python's."""
    names = [name for name in model.model_fields if name in {*(only or model.model_fields)} - {*but}]
    return [_flag_of(model, name, _SECTIONS.get(name, section)) for name in names]


def _flag_of(model: type[BaseModel], name: str, section: str) -> FlagDecorator:
    field, dashed = model.model_fields[name], name.replace("_", "-")
    kind, spellings = plain_type(field.annotation), _SPELLINGS.get(name, [f"--{dashed}"])
    details: dict[str, Any] = {"help": (field.description or "").replace("`", "")}
    if field.is_required():
        details["required"] = True
    if name in FLAG_VARIABLES:
        details |= {"envvar": FLAG_VARIABLES[name], "show_envvar": True}
    if kind is bool:
        details |= {"is_flag": True, "default": None}
        spellings = spellings if field.default is False else [f"--{dashed}/--no-{dashed}"]
    elif kind in (int, float):
        details["type"] = kind
    elif get_origin(kind) is Literal:
        details["metavar"] = "|".join(get_args(kind))
    elif get_origin(kind) is list:
        details["metavar"] = "A,B"
    return click.option(name, *spellings, cls=Flag, section=section, **details | _DETAILS.get(name, {}))


def _setting(name: str, help: str, **details: Any) -> FlagDecorator:
    flag, variable = f"--{name.replace('_', '-')}", f"BATCHYARD_{name.upper()}"
    return click.option(
        flag, cls=Flag, section="Settings", help=help, envvar=variable, show_envvar=True, **details
    )


_NO_FLAG = {*INPUT_FIELDS, "metadata", "output_expires_after"}
JOB = flags_of(JobRequest, "Job", but={*_NO_FLAG, *SERVICE_ONLY})
SERVED_JOB = flags_of(JobRequest, "Job", but=_NO_FLAG)
FILE = flags_of(JobRequest, "File", only=FILE_OPTIONS)
OUTPUT = flags_of(ClientOptions, "Output", only=["output"])
EXPORT = flags_of(ExportQuery, "Output")
# Those that stand beside a new job's flags.
JOB_EXPORT = flags_of(ExportQuery, "Output", but={*JobRequest.model_fields, "merged"})
JOB_FILTER = flags_of(JobFilter, "Filter")
RETRY = [*flags_of(RetryRequest, "Changes"), *flags_of(ClientOptions, "Changes", only=["template_file"])]
OWN = flags_of(ClientOptions, "Job", but=["output", "restart"])
RESTART = flags_of(ClientOptions, "Job", only=["restart"])
MODEL = flags_of(ModelFlags, "Model")
JOB_MODEL = flags_of(ModelFlags, "Model", but=JobRequest.model_fields)

FOLDER = [_setting("data_dir", "The folder of the embedded database and queues.", type=Path, metavar="PATH")]
DATABASE = [*FOLDER, _setting("database_url", "postgresql://... Unset: embedded SQLite.")]
SERVICE = [
    *DATABASE,
    _setting("broker_url", "redis://... Unset: embedded queues."),
    _setting("lease_seconds", "How long a silent worker keeps its rows.", type=float),
    _setting("webhook_allow", "Private hosts or networks that webhooks may call, with commas."),
    _setting("webhook_secret", "Signs webhook_url calls. Unset: one for each owner."),
]
API = [
    *SERVICE,
    _setting("host", "The address to listen on. Unset: 127.0.0.1."),
    _setting("port", "Unset: 8000.", type=int),
    _setting("allow_no_key", "Listen beyond loopback although no API key exists.", is_flag=True),
]
CLIENT = [
    _setting("url", "The service. Unset: http://127.0.0.1:8000."),
    _setting("api_key", "Needed once the service has keys."),
]
AS_JSON = [click.option("--json", "as_json", is_flag=True, help="Print JSON, for scripts.")]


def spelled_as_flags(message: str, flag_of: Mapping[str, str]) -> str:
    """The client names an option as `input_column`, which here is --input-column."""
    for name, flag in flag_of.items():
        message = message.replace(f"`{name}`", flag)
    return message
