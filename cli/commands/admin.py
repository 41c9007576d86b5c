"""Commands that manage models and API keys. They work on the database, so they need no key."""

from dataclasses import asdict
from typing import Any

import click

from ...client.environment import read_settings
from ..flags import AS_JSON, DATABASE, flags
from ..help import Group
from ..terminal import local_time, print_json, print_table, say


@click.group("models", cls=Group, section="Deployed parts")
def models_app() -> None:
    """List and remove the models that workers have registered."""


@click.group("keys", cls=Group, section="Deployed parts")
def keys_app() -> None:
    """Create, list and revoke API keys."""


@models_app.command("list")
@flags(DATABASE, AS_JSON)
def list_models(as_json: bool, **given: Any) -> None:
    """List the registered models."""
    from ...client.embedded.parts import open_database
    from ...store import models

    with open_database(read_settings(**given)) as database:
        found = models.list_all(database)
    if as_json:
        return print_json([asdict(model) for model in found])
    return print_table(
        ["name", "kind", "revision", "dtype", "back end", "length", "workers"],
        [
            (
                m.name,
                m.kind,
                m.info.revision[:8],
                m.info.dtype,
                m.info.backend,
                m.info.max_length,
                m.live_workers,
            )
            for m in found
        ],
    )


@models_app.command("remove")
@click.argument("name")
@flags(DATABASE)
def remove_model(name: str, **given: Any) -> None:
    """Stop accepting jobs for a model that has no live worker and no unfinished job."""
    from ...client.embedded.parts import open_database
    from ...store import models

    with open_database(read_settings(**given)) as database:
        models.remove(database, name)
    say(f"Removed {name}.")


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
    from ...client.embedded.parts import open_database
    from ...store import keys

    with open_database(read_settings(**given)) as database:
        print(keys.create(database, name, outranks=outrank))


@keys_app.command("list")
@flags(DATABASE, AS_JSON)
def list_keys(as_json: bool, **given: Any) -> None:
    """List the keys, without their secrets."""
    from ...client.embedded.parts import open_database
    from ...store import keys

    with open_database(read_settings(**given)) as database:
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
    from ...client.embedded.parts import open_database
    from ...store import keys

    with open_database(read_settings(**given)) as database:
        count = keys.revoke(database, key)
    say(f"Revoked {count} key{'s' * (count != 1)}.")


COMMANDS = [models_app, keys_app]
