"""Commands that run the service, whole or one part at a time."""

import signal
from contextlib import suppress
from dataclasses import replace
from typing import Any

import click

from ...client.embedded.own_flags import own_flags, refuse_others
from ...client.environment import read_settings
from ...client.errors import OptionError
from ...client.options import ModelFlags, engine_options
from ..flags import API, DATABASE, MODEL, SERVICE, flags, take
from ..help import Command
from ..models import named_models
from ..progress import CommandProgress
from ..terminal import say


@click.command(cls=Command, section="On this machine")
@click.argument("models", metavar="MODEL...", nargs=-1)
@click.option("--on-demand", is_flag=True, help="List the models, and load whichever listed one has work.")
@flags(MODEL, API)
def serve(models: tuple[str, ...], on_demand: bool, **given: Any) -> None:
    """Run the whole service: the API, the dashboard, and a worker for each model.

    MODEL is a hub name or a folder, and ALIAS=MODEL serves it under another name. The model flags apply to
    every model, and they share the memory. With --on-demand they take turns in it, with those that
    `models add` has listed, and MODEL may be left out.

    \b
    batchyard serve Qwen/Qwen3-0.6B
    batchyard serve chat=Qwen/Qwen3-0.6B embed=intfloat/e5-small-v2 --port 9000
    batchyard serve base=Qwen/Qwen3-0.6B --lora sql=./sql-adapter
    """
    from ...client.embedded import roles
    from ...client.embedded.stack import embedded_stack

    options = engine_options(model_flags := take(given, ModelFlags.model_fields))
    if not (models or on_demand):
        raise OptionError("Give a MODEL, or `on_demand` for those that are listed.")
    if not models:
        refuse_others(replace(options, trust_remote_code=False), {})
    named = named_models(models, options)
    # The API runs the tokenizer's code.
    settings = read_settings(**given, trust_remote_code=options.trust_remote_code or None)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with (
        suppress(KeyboardInterrupt),
        roles.listen(settings) as listener,
        embedded_stack(settings, listener, CommandProgress()) as stack,
    ):
        url = roles.url_of(listener)
        stack.load_on_demand(named, own_flags(options, model_flags)) if on_demand else stack.load(named)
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
    from ...client.embedded import roles

    settings = read_settings(**given)
    with roles.listen(settings) as listener:
        say(f"Listening on {roles.url_of(listener)}")
        roles.api(settings, listener.detach())


@click.command(cls=Command, section="Deployed parts")
@flags(SERVICE)
def coordinator(**given: Any) -> None:
    """Plan jobs, send webhooks, and recover lost work. Run one or more.

    \b
    batchyard coordinator --database-url postgresql://db/yard --broker-url redis://mq
    """
    from ...client.embedded import roles

    settings = read_settings(**given)
    roles.check_database(settings)
    roles.coordinator(settings)


@click.command(cls=Command, section="Deployed parts")
@click.argument("model", required=False)
@click.option(
    "--any", "any_listed", is_flag=True, help="In place of MODEL: load whichever listed one has work."
)
@click.option(
    "--exit-after-idle",
    type=click.FloatRange(min=0),
    metavar="SECONDS",
    help="Exit with 0 once it has had no rows for this long.",
)
@flags(MODEL, SERVICE)
def worker(model: str | None, any_listed: bool, exit_after_idle: float | None, **given: Any) -> None:
    """Run one model on one device. Start as many as you have devices.

    MODEL is a hub name or a folder, and ALIAS=MODEL serves it under another name.

    \b
    batchyard worker chat=Qwen/Qwen3-8B --device cuda:1
    batchyard worker --any --exit-after-idle 600
    """
    from ...client.embedded import roles

    if any_listed == (model is not None):
        raise OptionError("Give either a MODEL, or --any for the models that `models add` has listed.")
    options = engine_options(model_flags := take(given, ModelFlags.model_fields))
    settings = read_settings(**given)
    if model is None:
        refuse_others(options, model_flags)
        roles.check_database(settings)
        return roles.any_worker(settings, own_flags(options, model_flags), exit_after_idle)
    [(name, options)] = named_models([model], options).items()
    roles.check_database(settings)
    return roles.worker(settings, name, options, exit_after_idle)


@click.command(cls=Command, section="Deployed parts")
@flags(DATABASE)
def migrate(**given: Any) -> None:
    """Create the database's tables, or bring them up to this version.

    \b
    batchyard migrate --database-url postgresql://db/yard
    """
    from ...client.embedded.roles import open_database
    from ...store import space

    with open_database(read_settings(**given), migrate=True) as database:
        space.make_shrinkable(database, max_bytes=float("inf"))
        say("The database is up to date.")


COMMANDS = [serve, api, coordinator, worker, migrate]
