"""Commands that run the service, whole or one part at a time."""

import signal
from contextlib import suppress
from pathlib import Path
from typing import Any

import click

from ...client.environment import read_settings
from ...client.errors import OptionError
from ...client.options import ModelFlags, engine_options, with_model
from ...engine.model_info import EngineOptions
from ..flags import API, DATABASE, MODEL, SERVICE, flags, take
from ..help import Command
from ..progress import CommandProgress
from ..terminal import say


@click.command(cls=Command, section="On this machine")
@click.argument("models", metavar="MODEL...", nargs=-1, required=True)
@flags(MODEL, API)
def serve(models: tuple[str, ...], **given: Any) -> None:
    """Run the whole service: the API, the dashboard, and a worker for each model.

    MODEL is a hub name or a folder, and ALIAS=MODEL serves it under another name. The model flags apply to
    every model, and they share the memory.

    \b
    batchyard serve Qwen/Qwen3-0.6B
    batchyard serve chat=Qwen/Qwen3-0.6B embed=intfloat/e5-small-v2 --port 9000
    """
    from ...client.embedded import parts
    from ...client.embedded.stack import embedded_stack

    options = engine_options(take(given, ModelFlags.model_fields))
    named = dict(_named(model, options) for model in models)
    if len(named) < len(models):
        raise OptionError("Two models have the same name. Tell them apart with ALIAS=MODEL.")
    # The API runs the tokenizer's code.
    settings = read_settings(**given, trust_remote_code=options.trust_remote_code or None)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with (
        suppress(KeyboardInterrupt),
        parts.listen(settings) as listener,
        embedded_stack(settings, listener, CommandProgress()) as stack,
    ):
        url = parts.url_of(listener)
        stack.load(named)
        say(f"Ready. Dashboard: {url}  OpenAI base URL: {url}/v1  Ctrl-C stops it.", "bold green")
        while True:
            stack.supervisor.sleep(3600)


@click.command(cls=Command, section="Deployed parts")
@flags(API)
def api(**given: Any) -> None:
    """Serve the API and the dashboard.

    \b
    batchyard api --host 0.0.0.0 --database-url postgresql://db/yard --broker-url redis://mq
    """
    from ...client.embedded import parts

    settings = read_settings(**given)
    with parts.listen(settings) as listener:
        say(f"Listening on {parts.url_of(listener)}")
        parts.api(settings, listener.detach())


@click.command(cls=Command, section="Deployed parts")
@flags(SERVICE)
def coordinator(**given: Any) -> None:
    """Plan jobs, send webhooks, and recover lost work. Run one or more.

    \b
    batchyard coordinator --database-url postgresql://db/yard --broker-url redis://mq
    """
    from ...client.embedded import parts

    settings = read_settings(**given)
    parts.check_database(settings)
    parts.coordinator(settings)


@click.command(cls=Command, section="Deployed parts")
@click.argument("model")
@flags(MODEL, SERVICE)
def worker(model: str, **given: Any) -> None:
    """Run one model on one device. Start as many as you have devices.

    MODEL is a hub name or a folder, and ALIAS=MODEL serves it under another name.

    \b
    batchyard worker chat=Qwen/Qwen3-8B --device cuda:1
    """
    from ...client.embedded import parts

    name, options = _named(model, engine_options(take(given, ModelFlags.model_fields)))
    settings = read_settings(**given)
    parts.check_database(settings)
    parts.worker(settings, name, options)


@click.command(cls=Command, section="Deployed parts")
@flags(DATABASE)
def migrate(**given: Any) -> None:
    """Create the database's tables, or bring them up to this version.

    \b
    batchyard migrate --database-url postgresql://db/yard
    """
    from ...client.embedded.parts import open_database
    from ...store import space

    with open_database(read_settings(**given), migrate=True) as database:
        space.make_shrinkable(database, max_bytes=float("inf"))
        say("The database is up to date.")


def _named(argument: str, options: EngineOptions) -> tuple[str, EngineOptions]:
    name, equals, model = argument.partition("=")
    if not equals or Path(argument).is_dir():  # folders are often named like lr=1e-5
        name = model = argument
    if not name or not model:
        raise OptionError(f"Write MODEL or ALIAS=MODEL, not {argument!r}.")
    return name, with_model(options, model)


COMMANDS = [serve, api, coordinator, worker, migrate]
