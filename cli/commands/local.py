"""Commands that load a model on this machine, do one thing with it, and end."""

import signal
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from ...client.environment import read_settings
from ...client.options import ModelFlags, engine_options
from ...engine.slow_imports import slow_imports
from ..flags import FILE, FOLDER, JOB, JOB_EXPORT, JOB_MODEL, MODEL, OUTPUT, OWN, RESTART, flags, take
from ..help import Command
from ..terminal import print_table, say


@click.command(cls=Command, section="On this machine")
@click.argument("files", metavar="FILE...", nargs=-1)
@flags(JOB, OWN, RESTART, OUTPUT, JOB_EXPORT, JOB_MODEL, FOLDER)
def run(files: tuple[str, ...], data_dir: Path | None, output: str | None, **given: Any) -> int:
    """Run one job from a file to a file, with no service to set up.

    FILE is JSONL, JSON, CSV, TSV, xlsx, Parquet or Arrow, perhaps .gz or .zst; or a folder, a glob, -, s3://
    or hf://. After Ctrl-C or a crash, the same command resumes the job. Exits with 0 if every row succeeded.

    \b
    batchyard run questions.jsonl -m Qwen/Qwen3-0.6B -p max_tokens=256 -o answers.jsonl
    batchyard run news.csv -m Qwen/Qwen3-0.6B --template 'Translate: {text}' -o news.out.csv
    batchyard run corpus.parquet -m intfloat/e5-small-v2 -o vectors.parquet
    batchyard run s3://team/shards/ -m intfloat/e5-small-v2 -o s3://team/vectors/
    """
    from ...client.choosing import Names
    from ...client.local import running
    from ...client.orders import order_of
    from .. import report
    from ..progress import CommandProgress

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    model_flags = engine_options(take(given, ModelFlags.model_fields.keys() - {"kind"}))
    output = output or (None if given["output_url"] else "-")
    settings, progress = read_settings(data_dir=data_dir), CommandProgress()
    with (
        order_of(Names(files) or None, given | {"output": output}) as order,
        running(order, model_flags, settings, progress) as job,
    ):
        try:
            report.finish(job.wait(), order.destination)
        except KeyboardInterrupt:
            say("Stopping. The same command resumes the job.", "yellow")
            raise
    return report.exit_code(job)


@click.command(cls=Command, section="On this machine")
@click.argument("model")
@click.option("--rows", metavar="FILE", help="A file whose first rows run beside the built-in ones.")
@click.option("--input-column", help="The column of --rows to read.")
@flags(MODEL, FILE, FOLDER)
def verify(
    model: str, rows: str | None, input_column: str | None, data_dir: Path | None, **given: Any
) -> int:
    """Check that the engine gives the answers that plain transformers gives.

    MODEL is a hub name or a folder. Exits with 1 if they differ by more than rounding.

    \b
    batchyard verify Qwen/Qwen3-0.6B --dtype bfloat16 --rows questions.jsonl
    """
    from ..verified_rows import first_inputs

    options = replace(engine_options(given), model=model)
    inputs = first_inputs(Path(rows), input_column, given, read_settings(data_dir=data_dir)) if rows else []

    with slow_imports():
        from .. import verification  # loads torch, so it comes after the quick check

    report = verification.verify(options, inputs)
    print_table(["check", "value", "verdict"], [(c.name, c.value, c.verdict) for c in report.checks])
    say(report.reach)
    if not report.passed:
        say(f"The engine and transformers disagree on {model}. Try --backend padded.", "red")
        return 1
    until = ", until its weights are rounded" if options.quantize else ""
    say(f"The engine agrees with transformers on {model}{until}.", "green")
    return 0


COMMANDS = [run, verify]
