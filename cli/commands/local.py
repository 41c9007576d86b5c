"""Commands that load a model on this machine, do one thing with it, and end."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Exit, Option, Typer

from ...engine.model_info import EngineOptions
from ..flags import (
    InputFile,
    ModelKind,
    engine_flags,
    file_flags,
    folder_flags,
    output_flags,
    request_flags,
    with_flags,
)
from ...client.destinations import Output
from ..terminal import print_table, say

if TYPE_CHECKING:
    from ...settings import Settings

app = Typer()


@app.command(rich_help_panel="On this machine")
@with_flags(request=request_flags, output=output_flags, options=engine_flags, settings=folder_flags)
def run(
    file: InputFile,
    request: dict[str, Any],
    output: Output,
    options: EngineOptions,
    settings: "Settings",
    restart: Annotated[bool, Option("--restart", help="Drop an interrupted run's results.")] = False,
) -> None:
    """Run one job from a file to a file, with no service to set up.

    After Ctrl-C or a crash, the same command resumes it. Exits with 0 if every row succeeded.

    \b
    batchyard run questions.jsonl -m Qwen/Qwen3-0.6B -p max_tokens=256 -o answers.jsonl
    batchyard run news.csv -m Qwen/Qwen3-0.6B --template 'Translate: {text}' -o news.out.csv
    batchyard run corpus.parquet -m intfloat/e5-small-v2 -o vectors.parquet
    """
    from ...client import checks as input_file, local as local_job
    from .. import report

    input_file.check(file, request, output, settings)
    job = local_job.run(file, request, options, output, settings, restart)
    raise Exit(0 if report.succeeded(job) else 1)


@app.command(rich_help_panel="On this machine")
@with_flags(options=engine_flags, file_options=file_flags, settings=folder_flags)
def verify(
    model: Annotated[str, Argument(help="A hub name or a folder.")],
    options: EngineOptions,
    file_options: dict[str, Any],
    settings: "Settings",
    rows: Annotated[
        Path | None,
        Option(exists=True, dir_okay=False, help="A file whose first rows run beside the built-in ones."),
    ] = None,
    input_column: Annotated[str | None, Option(help="The column of --rows to read.")] = None,
    kind: ModelKind = None,
) -> None:
    """Check that the engine gives the answers that plain transformers gives.

    Exits with 1 if they differ by more than rounding.

    \b
    batchyard verify Qwen/Qwen3-0.6B --dtype bfloat16 --rows questions.jsonl
    """
    from ...client import checks as input_file

    inputs = input_file.first_inputs(rows, input_column, file_options, settings) if rows else []

    from .. import verification  # loads torch, so it comes after the quick check

    report = verification.verify(replace(options, model=model, kind=kind), inputs)
    print_table(["check", "value", "verdict"], [(c.name, c.value, c.verdict) for c in report.checks])
    say(report.reach)
    if not report.passed:
        say(f"The engine and transformers disagree on {model}. Try --backend padded.", "red")
        raise Exit(1)
    say(f"The engine agrees with transformers on {model}.", "green")
