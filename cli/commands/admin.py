"""Commands that manage models and API keys. They work on the database, so they need no key."""

from contextlib import AbstractContextManager
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import click

from ...client.environment import read_settings
from ...client.options import ModelFlags, engine_options
from ..flags import AS_JSON, DATABASE, MODEL, flags, take
from ..help import Group
from ..models import named_models
from ..terminal import local_time, print_json, print_table, say, warn

if TYPE_CHECKING:
    from ...store.database import Database


@click.group("models", cls=Group, section="Deployed parts")
def models_app() -> None:
    """Add, list and remove the models that jobs may name."""


@click.group("keys", cls=Group, section="Deployed parts")
def keys_app() -> None:
    """Create, list and revoke API keys."""


@models_app.command("add")
@click.argument("models", metavar="NAME=MODEL...", nargs=-1, required=True)
@flags(MODEL, DATABASE)
def add_models(models: tuple[str, ...], **given: Any) -> None:
    """List a model, with no weights loaded. Its jobs wait for a `worker --any` or `serve --on-demand`.

    MODEL is a hub name, or a folder that those workers can read. Adding a NAME again replaces its flags and
    its adapters.

    \b
    batchyard models add chat=Qwen/Qwen3-8B --max-model-len 8192 --lora sql=./sql-adapter
    """
    from ...client.embedded import roles

    named = named_models(models, engine_options(take(given, ModelFlags.model_fields)))
    roles.list_models(read_settings(**given), named, for_this_host=False)
    for name, options in named.items():
        say(f"Listed {', '.join([name, *dict(options.lora)])}.")


@models_app.command("list")
@flags(DATABASE, AS_JSON)
def list_models(as_json: bool, **given: Any) -> None:
    """Show the models that are listed, or that workers have registered."""
    from ...store import models

    with _database(given) as database:
        found = models.list_all(database)
    if as_json:
        return print_json([asdict(model) for model in found])
    print_table(
        ["name", "kind", "revision", "dtype", "back end", "length", "workers", "on demand"],
        [
            (
                m.name,
                m.kind,
                m.info.revision[:8],
                m.info.dtype,
                m.info.backend,
                m.info.max_length,
                m.live_workers,
                f"{m.source}, on {m.base}" if m.base else m.source,
            )
            for m in found
        ],
    )
    errors = {model.name: model.load_error for model in found}
    for model in found:
        if model.load_error and model.load_error != errors.get(model.base or ""):  # its base's is said once
            warn(f"{model.name} could not be loaded: {model.load_error}")
    return None


@models_app.command("remove")
@click.argument("name")
@flags(DATABASE)
def remove_model(name: str, **given: Any) -> None:
    """Stop accepting jobs for a model with no unfinished job, and no worker that was started for it.

    The adapters that are listed with it go too.
    """
    from ...store import models

    with _database(given) as database:
        adapters = models.remove(database, name)
    say(f"Removed {', '.join([name, *adapters])}.")


@keys_app.command("create")
@click.argument("name")
@click.option(
    "--outrank", is_flag=True, help="Let its jobs' priorities count against other owners' jobs too."
)
@flags(DATABASE)
def create_key(name: str, outrank: bool, **given: Any) -> None:
    """Print a new key, this once. From the first key on, the API needs one.

    NAME is the owner. Keys with one name see the same jobs and files.

    \b
    export BATCHYARD_API_KEY=$(batchyard keys create research)
    """
    from ...store import keys

    with _database(given) as database:
        print(keys.create(database, name, outranks=outrank))


@keys_app.command("list")
@flags(DATABASE, AS_JSON)
def list_keys(as_json: bool, **given: Any) -> None:
    """List the keys, without their secrets."""
    from ...store import keys

    with _database(given) as database:
        found = keys.list_all(database)
    if as_json:
        return print_json([asdict(key) for key in found])
    return print_table(
        ["id", "name", "key", "created", "revoked", "outranks"],
        [
            (
                k.id,
                k.name,
                k.hint,
                local_time(k.created_at),
                k.revoked_at and local_time(k.revoked_at),
                "yes" if k.outranks else None,
            )
            for k in found
        ],
    )


@keys_app.command("revoke")
@click.argument("key", metavar="ID_OR_NAME")
@flags(DATABASE)
def revoke_key(key: str, **given: Any) -> None:
    """Revoke one key by its id, or all of a name. Their owner's jobs and files stay."""
    from ...store import keys

    with _database(given) as database:
        count = keys.revoke(database, key)
    say(f"Revoked {count} key{'s' * (count != 1)}.")


def _database(given: dict[str, Any]) -> AbstractContextManager["Database"]:
    from ...client.embedded.roles import open_database

    return open_database(read_settings(**given))


COMMANDS = [models_app, keys_app]
