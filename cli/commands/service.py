"""Commands that run the service, whole or one part at a time."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Typer

from ...engine.model_info import EngineOptions, Kind
from ..flags import ModelKind, api_flags, database_flags, engine_flags, service_flags, with_flags
from ..terminal import CommandError, say

if TYPE_CHECKING:
    from ...settings import Settings

app = Typer()
MODEL_HELP = "A hub name or a folder. ALIAS=MODEL serves it under another name."


@app.command(rich_help_panel="On this machine")
@with_flags(options=engine_flags, settings=api_flags)
def serve(
    models: Annotated[list[str], Argument(metavar="MODEL...", help=MODEL_HELP)],
    options: EngineOptions,
    settings: "Settings",
    kind: ModelKind = None,
) -> None:
    """Run the whole service: the API, the dashboard, and a worker for each model.

    The model flags apply to every model, and they share the memory.

    \b
    batchyard serve Qwen/Qwen3-0.6B
    batchyard serve chat=Qwen/Qwen3-0.6B embed=intfloat/e5-small-v2 --port 9000
    """
    from ...client.embedded import parts

    named = dict(_named(model, options, kind) for model in models)
    if len(named) < len(models):
        raise CommandError("Two models have the same name. Tell them apart with ALIAS=MODEL.")
    if options.trust_remote_code:  # the API runs the tokenizer's code
        settings = settings.model_copy(update={"trust_remote_code": True})
    with (
        suppress(KeyboardInterrupt),
        parts.listen(settings) as listener,
        parts.embedded_stack(settings, listener, named) as supervisor,
    ):
        url = parts.url_of(listener)
        say(f"Ready. Dashboard: {url}  OpenAI base URL: {url}/v1  Ctrl-C stops it.", "bold green")
        while True:
            supervisor.sleep(3600)


@app.command(rich_help_panel="Deployed parts")
@with_flags(settings=api_flags)
def api(settings: "Settings") -> None:
    """Serve the API and the dashboard.

    \b
    batchyard api --host 0.0.0.0 --database-url postgresql://db/yard --broker-url redis://mq
    """
    from ...client.embedded import parts

    with parts.listen(settings) as listener:
        say(f"Listening on {parts.url_of(listener)}")
        parts.api(settings, listener)


@app.command(rich_help_panel="Deployed parts")
@with_flags(settings=service_flags)
def coordinator(settings: "Settings") -> None:
    """Plan jobs, send webhooks, and recover lost work. Run one or more.

    \b
    batchyard coordinator --database-url postgresql://db/yard --broker-url redis://mq
    """
    from ...client.embedded import parts

    parts.check_database(settings)
    parts.coordinator(settings)


@app.command(rich_help_panel="Deployed parts")
@with_flags(options=engine_flags, settings=service_flags)
def worker(
    model: Annotated[str, Argument(help=MODEL_HELP)],
    options: EngineOptions,
    settings: "Settings",
    kind: ModelKind = None,
) -> None:
    """Run one model on one device. Start as many as you have devices.

    \b
    batchyard worker chat=Qwen/Qwen3-8B --device cuda:1
    """
    from ...client.embedded import parts

    parts.check_database(settings)
    parts.worker(settings, *_named(model, options, kind))


@app.command(rich_help_panel="Deployed parts")
@with_flags(settings=database_flags)
def migrate(settings: "Settings") -> None:
    """Create the database's tables, or bring them up to this version.

    \b
    batchyard migrate --database-url postgresql://db/yard
    """
    from ...client.embedded.parts import open_database

    with open_database(settings, migrate=True):
        say("The database is up to date.")


def _named(argument: str, options: EngineOptions, kind: Kind | None) -> tuple[str, EngineOptions]:
    name, equals, model = argument.partition("=")
    if not equals or Path(argument).is_dir():  # folders are often named like lr=1e-5
        name = model = argument
    if not name or not model:
        raise CommandError(f"Write MODEL or ALIAS=MODEL, not {argument!r}.")
    return name, replace(
        options, model=str(Path(model).expanduser()) if model[0] == "~" else model, kind=kind
    )
