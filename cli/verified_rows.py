"""The texts or conversations of a user's file that `verify` compares on."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..client.checks import first_rows
from ..client.errors import InputError
from ..client.sources import InputFile
from ..protocol.warnings import Warnings
from ..rows.parsing import parse_row
from ..rows.spec import JobSpec
from ..settings import Settings

VERIFIED_ROWS = 32


def first_inputs(
    path: Path, input_column: str | None, file_options: Mapping[str, Any], settings: Settings
) -> list[Any]:
    opened, rows = first_rows(InputFile.at(path), VERIFIED_ROWS, file_options, settings, Warnings())
    spec = opened.described_in(
        JobSpec("generation", "any", "/v1/chat/completions", input_column=input_column, takes_images=True)
    )
    inputs: list[Any] = []
    for row in rows:
        parsed = parse_row(row, spec, settings)
        if parsed.error:
            raise InputError(f"{path}, line {row.line}: {parsed.error.message}")
        match parsed.body:
            case {"messages": [{"role": "user", "content": str(text)}]} | {"prompt": str(text)}:
                inputs.append(text)
            case {"messages": list(conversation)}:
                inputs.append(conversation)
            case _:
                raise InputError(f"{path}, line {row.line}: `verify` takes a text or a list of messages.")
    return inputs
