"""Groups of flags that several commands share. Each function turns its flags into one value."""

import inspect
import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Argument, BadParameter, Option

from ..engine.model_info import Backend, Dtype, EngineOptions, Kind
from ..client.destinations import ExportFormat, Output
from .terminal import CommandError, warn

if TYPE_CHECKING:
    from ..settings import Settings
    from ..client.client import Client

Command = Callable[..., Any]
JobKind = Literal["generation", "embedding", "reward", "best_of_n"]
InputFile = Annotated[
    Path,
    Argument(
        exists=True,
        dir_okay=False,
        help="JSONL, JSON, CSV, TSV, xlsx, Parquet or Arrow, perhaps .gz or .zst.",
    ),
]
ModelKind = Annotated[Kind | None, Option(help="Default: what the model's files say.")]
AsJson = Annotated[bool, Option("--json", help="Print JSON, for scripts.")]


def with_flags(**groups: Callable[..., object]) -> Callable[[Command], Command]:
    """Replaces each named parameter of a command by the flags of the function that builds its value."""

    def decorate(command: Command) -> Command:
        flags = {name: inspect.signature(group).parameters for name, group in groups.items()}

        def wrapper(**given: Any) -> Any:
            for name, group in groups.items():
                given[name] = group(**{flag: given.pop(flag) for flag in flags[name]})
            return command(**given)

        parameters = [
            flag.replace(kind=flag.KEYWORD_ONLY)
            for name, parameter in inspect.signature(command).parameters.items()
            for flag in (flags[name].values() if name in flags else [parameter])
        ]
        wrapper.__name__, wrapper.__doc__ = command.__name__, command.__doc__
        wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return wrapper

    return decorate


_model = partial(Option, rich_help_panel="Model", show_default=False)
_tuning = partial(Option, rich_help_panel="Tuning", show_default=False)


def engine_flags(
    revision: Annotated[str | None, _model(help="A branch, tag or commit on the hub.")] = None,
    device: Annotated[
        str | None,
        _model(envvar="BATCHYARD_DEVICE", help="cpu, cuda or cuda:N. Default: a GPU if there is one."),
    ] = None,
    dtype: Annotated[
        Dtype | None,
        _model(
            envvar="BATCHYARD_DTYPE",
            help="Default: the checkpoint's, or float32 on a CPU that lacks that type.",
        ),
    ] = None,
    backend: Annotated[Backend | None, _model(help="Default: packed where the model allows it.")] = None,
    max_model_len: Annotated[
        int | None, _model(min=1, help="The most tokens in a prompt and its answer. Default: the model's.")
    ] = None,
    chat_template: Annotated[
        Path | None,
        _model(exists=True, dir_okay=False, help="A Jinja file, in place of the model's template."),
    ] = None,
    stop_token_ids: Annotated[
        str, _model(metavar="ID,ID", help="Token ids that end an answer, beside the model's own.")
    ] = "",
    trust_remote_code: Annotated[
        bool, _model("--trust-remote-code", help="Run the Python code in the model's repository.")
    ] = False,
    route: Annotated[
        str | None,
        _model(help="Serve an embedder's way with a query, a document or another task."),
    ] = None,
    ignore_weights: Annotated[
        list[str] | None,
        _model(metavar="PATTERN", help="Stored weights that may stay unused, such as 'draft.*'. Repeatable."),
    ] = None,
    memory_fraction: Annotated[
        float,
        _tuning(
            envvar="BATCHYARD_MEMORY_FRACTION",
            min=0.01,
            max=1,
            show_default=True,
            help="The share of a GPU's memory to use. On a CPU it scales the KV cache.",
        ),
    ] = EngineOptions("").memory_fraction,
    eager: Annotated[bool, _tuning("--eager", help="Do without CUDA graphs.")] = False,
    max_sequences: Annotated[int | None, _tuning(min=1, help="The most sequences in a batch.")] = None,
    max_step_tokens: Annotated[int | None, _tuning(min=1, help="The most tokens in one step.")] = None,
    cache_tokens: Annotated[
        int | None, _tuning(min=1, help="The KV cache's size. Default: from memory.")
    ] = None,
) -> EngineOptions:
    """The command fills in `model` and `kind`."""
    token_ids = stop_token_ids.replace(",", " ").split()
    if not all(token_id.isdecimal() for token_id in token_ids):
        raise BadParameter("give whole numbers, such as 2,11.", param_hint="'--stop-token-ids'")
    return EngineOptions(
        model="",
        revision=revision,
        device=device,
        dtype=dtype,
        backend=backend,
        max_model_len=max_model_len,
        chat_template=chat_template.read_text(encoding="utf-8-sig") if chat_template else None,
        stop_token_ids=tuple(map(int, token_ids)),
        trust_remote_code=trust_remote_code,
        route=route,
        ignore_weights=tuple(ignore_weights or ()),
        memory_fraction=memory_fraction,
        eager=eager,
        max_sequences=max_sequences,
        max_step_tokens=max_step_tokens,
        cache_tokens=cache_tokens,
    )


_file = partial(Option, rich_help_panel="File", show_default=False)


def file_flags(
    column_names: Annotated[
        str, _file(metavar="A,B", help="Names the columns of a CSV or xlsx file that has no header.")
    ] = "",
    skip_lines: Annotated[int, _file(min=0, help="Lines to pass over at its top, such as a title.")] = 0,
    sheet: Annotated[str, _file(help="The sheet of an xlsx file. Default: the first.")] = "",
) -> dict[str, Any]:
    """Only those that are given, since a run's folder is named for its whole request."""
    names = [name.strip() for name in column_names.split(",")] if column_names else []
    if "" in names or len(set(names)) < len(names):
        raise BadParameter("give each column a name of its own.", param_hint="'--column-names'")
    given = {"column_names": names, "skip_lines": skip_lines, "sheet": sheet}
    return {name: value for name, value in given.items() if value}


_job = partial(Option, rich_help_panel="Job", show_default=False)


def job_flags(
    model: Annotated[str, _job("--model", "-m", help="The model that answers the rows.")],
    kind: Annotated[JobKind | None, _job(help="Default: the model's own kind.")] = None,
    param: Annotated[
        list[str] | None,
        _job("--param", "-p", metavar="NAME=VALUE", help="A request field for every row, as JSON or text."),
    ] = None,
    input_column: Annotated[
        str | None, _job(help="The one column to read. Default: by the row's layout.")
    ] = None,
    template: Annotated[str | None, _job(help="A prompt made of columns: 'Translate: {text}'.")] = None,
    system: Annotated[str | None, _job(help="A system message for rows that have none.")] = None,
    response_columns: Annotated[
        str | None,
        _job(metavar="A,B", help="The answers that a reward job scores. '' scores the input alone."),
    ] = None,
    drop_last_answer: Annotated[
        bool | None,
        _job(
            "--drop-last-answer/--no-drop-last-answer", help="Take away the answer that ends a conversation."
        ),
    ] = None,
    endpoint: Annotated[str | None, _job(help="The rows' route. /v1/completions sends raw prompts.")] = None,
    dry_run: Annotated[
        bool, _job("--dry-run", help="Report bad rows and count tokens, without running the model.")
    ] = False,
) -> dict[str, Any]:
    """The body of POST /v1/jobs, less its input. The API checks it."""
    # Left out unless they are set: a run's folder is named for this body, and has to be found again.
    optional = {"response_columns": _parse_names(response_columns), "drop_last_answer": drop_last_answer}
    return {name: value for name, value in optional.items() if value is not None} | {
        "model": model,
        "kind": kind,
        "params": _parse_params(param or []),
        "input_column": input_column,
        "template": template,
        "system": system,
        "endpoint": endpoint,
        "dry_run": dry_run,
    }


def _parse_names(text: str | None) -> list[str] | None:
    return None if text is None else [name.strip() for name in text.split(",") if name.strip()]


@with_flags(job=job_flags, file_options=file_flags)
def request_flags(job: dict[str, Any], file_options: dict[str, Any]) -> dict[str, Any]:
    return job | file_options


def _parse_params(texts: list[str]) -> dict[str, object]:
    params: dict[str, object] = {}
    for name, value in map(_parse_param, texts):
        if params.get(name, value) != value:
            warn(f"--param {name} is given more than once; only the last, {json.dumps(value)}, counts.")
        params[name] = value
    return params


def _parse_param(text: str) -> tuple[str, object]:
    name, equals, value = text.partition("=")
    if not name or not equals:
        raise BadParameter(f"write NAME=VALUE, such as max_tokens=64, not {text!r}.", param_hint="'--param'")
    try:
        return name, json.loads(value, parse_constant=str)
    except ValueError:
        return name, value


def _setting(flag: str, help: str) -> Any:
    variable = "BATCHYARD_" + flag.removeprefix("--").replace("-", "_").upper()
    return Option(flag, envvar=variable, help=help, rich_help_panel="Settings", show_default=False)


DataDir = Annotated[Path | None, _setting("--data-dir", "The folder of the embedded database and queues.")]
DatabaseUrl = Annotated[str | None, _setting("--database-url", "postgresql://... Default: embedded SQLite.")]


def folder_flags(data_dir: DataDir = None) -> "Settings":
    return read_settings(data_dir=data_dir)


def database_flags(data_dir: DataDir = None, database_url: DatabaseUrl = None) -> "Settings":
    return read_settings(data_dir=data_dir, database_url=database_url)


def service_flags(
    data_dir: DataDir = None,
    database_url: DatabaseUrl = None,
    broker_url: Annotated[
        str | None, _setting("--broker-url", "redis://... Default: embedded queues.")
    ] = None,
    lease_seconds: Annotated[
        float | None, _setting("--lease-seconds", "How long a silent worker keeps its rows.")
    ] = None,
    webhook_allow: Annotated[
        str | None,
        _setting("--webhook-allow", "Private hosts or networks that webhooks may call, with commas."),
    ] = None,
    webhook_secret: Annotated[
        str | None, _setting("--webhook-secret", "Signs webhook_url calls. Default: one for each owner.")
    ] = None,
) -> "Settings":
    return read_settings(**locals())


@with_flags(settings=service_flags)
def api_flags(
    settings: "Settings",
    host: Annotated[str | None, _setting("--host", "The address to listen on. Default: 127.0.0.1.")] = None,
    port: Annotated[int | None, _setting("--port", "Default: 8000.")] = None,
    allow_no_key: Annotated[
        bool, _setting("--allow-no-key", "Listen beyond loopback although no API key exists.")
    ] = False,
) -> "Settings":
    given = settings.model_dump(exclude_unset=True)
    return read_settings(**given | {"host": host, "port": port, "allow_no_key": allow_no_key})


def read_settings(**flags: Any) -> "Settings":
    from pydantic import ValidationError

    from ..settings import Settings

    try:
        return Settings(**{name: value for name, value in flags.items() if value is not None})
    except ValidationError as error:
        problem = error.errors()[0]
        raise CommandError(f"BATCHYARD_{str(problem['loc'][0]).upper()}: {problem['msg']}") from None


def client_flags(
    url: Annotated[
        str, _setting("--url", "The service. Default: http://127.0.0.1:8000.")
    ] = "http://127.0.0.1:8000",
    api_key: Annotated[str | None, _setting("--api-key", "Needed once the service has keys.")] = None,
) -> "Client":
    from ..client.client import Client

    return Client(url, api_key)


def output_flags(
    output: Annotated[
        Path | None,
        Option("--output", "-o", dir_okay=False, help="A .jsonl, .csv or .parquet file for the results."),
    ] = None,
    format: Annotated[ExportFormat | None, Option(help="Default: by the file's name.")] = None,
    pairs: Annotated[bool, Option("--pairs", help="Write best-of-n as prompt, chosen, rejected.")] = False,
) -> Output:
    return Output.checked(output, format, pairs)
