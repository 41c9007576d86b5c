"""A look at a file's first rows, which finds the commonest mistakes before an upload or a model's load."""

from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from ..formats.errors import FileError
from ..formats.reading import OpenFile, open_file
from ..formats.streams import BLOCK_BYTES
from ..protocol.jobs import FILE_OPTIONS
from ..protocol.warnings import Warnings
from ..rows.lines import Row
from ..rows.parsing import parse_row
from ..rows.spec import ENDPOINTS, FileOptions, JobSpec, format_of
from ..settings import Settings
from .destinations import Output
from ..cli.terminal import CommandError

SAMPLE_ROWS = 1000
VERIFIED_ROWS = 32


def check(file: Path, request: dict[str, Any], output: Output, settings: Settings) -> None:
    if not file.is_file():
        raise CommandError(f"{file} is not a regular file. Save the rows in one first.")
    if output.path and output.path.exists() and output.path.samefile(file):
        raise CommandError(f"The results would overwrite the input, {file}. Give --output another name.")
    if output.pairs and request["kind"] != "best_of_n":
        raise CommandError("--pairs needs --kind best_of_n.")
    _check_columns(file, request, settings)


def _check_columns(file: Path, request: dict[str, Any], settings: Settings) -> None:
    """Refuses rows that all lack their input, whatever kind the model turns out to be."""
    warnings = Warnings()
    opened, rows = _first_rows(file, SAMPLE_ROWS, request, settings, warnings)
    columns = {
        name: request[name] for name in request.keys() & {"input_column", "template", "response_columns"}
    }
    specs = [
        opened.described_in(JobSpec(kind, request["model"], endpoint, **columns))
        for kind in ([request["kind"]] if request["kind"] else ENDPOINTS)
        for endpoint in ([request["endpoint"]] if request["endpoint"] else ENDPOINTS[kind][:1])
    ]
    errors = [parse_row(row, spec, settings).error for spec in specs for row in rows]
    if errors[0] and all(error and error.code == "missing_column" for error in errors):
        causes = [f"- line {warning.first_line}: {warning.message}" for warning in warnings]
        raise CommandError("\n".join([f"{file}: {errors[0].message}", *causes]))


def first_inputs(
    file: Path, input_column: str | None, file_options: dict[str, Any], settings: Settings
) -> list[Any]:
    """The texts or conversations that `verify` compares on."""
    opened, rows = _first_rows(file, VERIFIED_ROWS, file_options, settings, Warnings())
    spec = opened.described_in(
        JobSpec("generation", "any", "/v1/chat/completions", input_column=input_column)
    )
    inputs: list[Any] = []
    for row in rows:
        parsed = parse_row(row, spec, settings)
        if parsed.error:
            raise CommandError(f"{file}, line {row.line}: {parsed.error.message}")
        match parsed.body:
            case {"messages": [{"role": "user", "content": str(text)}]} | {"prompt": str(text)}:
                inputs.append(text)
            case {"messages": list(conversation)}:
                inputs.append(conversation)
            case _:
                raise CommandError(f"{file}, line {row.line}: `verify` takes a text or a list of messages.")
    return inputs


def _first_rows(
    file: Path, count: int, given: dict[str, Any], settings: Settings, warnings: Warnings
) -> tuple[OpenFile, list[Row]]:
    options = FileOptions(
        format_of(file.name), **{name: given[name] for name in FILE_OPTIONS if name in given}
    )
    try:
        with file.open("rb") as data:
            chunks = iter(partial(data.read, BLOCK_BYTES), b"")
            with open_file(chunks, options, settings, warnings) as opened:
                return opened, list(islice(opened.rows, count))
    except FileError as error:
        raise CommandError(f"{file}: {error.message}") from None
