"""Commands that manage models and API keys. They work on the database, so they need no key."""

from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option, Typer

from ..flags import AsJson, database_flags, with_flags
from ..terminal import local_time, print_json, print_table, say

if TYPE_CHECKING:
    from ...settings import Settings

models_app = Typer(help="List and remove the models that workers have registered.")
keys_app = Typer(help="Create, list and revoke API keys.")


@models_app.command("list")
@with_flags(settings=database_flags)
def list_models(settings: "Settings", as_json: AsJson = False) -> None:
    """List the registered models."""
    from ...store import models
    from ...client.embedded.parts import open_database

    with open_database(settings) as database:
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
@with_flags(settings=database_flags)
def remove_model(name: str, settings: "Settings") -> None:
    """Stop accepting jobs for a model that has no live worker and no unfinished job."""
    from ...store import models
    from ...client.embedded.parts import open_database

    with open_database(settings) as database:
        models.remove(database, name)
    say(f"Removed {name}.")


@keys_app.command("create")
@with_flags(settings=database_flags)
def create_key(
    name: Annotated[str, Argument(help="The owner. Keys with one name see the same jobs and files.")],
    settings: "Settings",
    outrank: Annotated[
        bool, Option("--outrank", help="Let its jobs' priorities count against other owners' jobs too.")
    ] = False,
) -> None:
    """Print a new key, this once. From the first key on, the API needs one.

    \b
    export BATCHYARD_API_KEY=$(batchyard keys create research)
    """
    from ...store import keys
    from ...client.embedded.parts import open_database

    with open_database(settings) as database:
        print(keys.create(database, name, outranks=outrank))


@keys_app.command("list")
@with_flags(settings=database_flags)
def list_keys(settings: "Settings", as_json: AsJson = False) -> None:
    """List the keys, without their secrets."""
    from ...store import keys
    from ...client.embedded.parts import open_database

    with open_database(settings) as database:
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
@with_flags(settings=database_flags)
def revoke_key(
    key: Annotated[str, Argument(metavar="ID_OR_NAME", help="One key's id, or a name for all its keys.")],
    settings: "Settings",
) -> None:
    """Revoke keys. Their owner's jobs and files stay."""
    from ...store import keys
    from ...client.embedded.parts import open_database

    with open_database(settings) as database:
        count = keys.revoke(database, key)
    say(f"Revoked {count} key{'s' * (count != 1)}.")
