"""API keys. Only a digest is kept: a key is 256 random bits, so a plain hash cannot be searched."""

import hashlib
import secrets
from dataclasses import dataclass

from sqlalchemy import insert, or_, select, update

from ..protocol.ids import new_id
from .columns import NOW
from .database import Database
from .errors import Invalid, NotFound
from .tables import keys

KEYLESS_OWNER = "default"


@dataclass(frozen=True, slots=True)
class Key:
    id: str
    name: str  # the owner of whatever is made with it
    hint: str
    created_at: float
    revoked_at: float | None
    outranks: bool  # the priorities of its jobs count against other owners' jobs too


_KEYS = select(*keys.c["id", "name", "hint", "created_at", "revoked_at", "outranks"])


def create(database: Database, name: str, *, outranks: bool = False) -> str:
    if not name.strip() or not name.isprintable() or len(name) > 100:
        raise Invalid("a key's name must be 1 to 100 printable characters", param="name")
    key = f"sk-by-{secrets.token_urlsafe(32)}"
    with database.write() as connection:
        values = {"name": name, "digest": _digest(key), "hint": f"sk-by-...{key[-4:]}"}
        connection.execute(insert(keys).values(id=new_id("key_"), outranks=outranks, **values))
    return key


def list_all(database: Database) -> list[Key]:
    with database.read() as connection:
        return [Key(**row._mapping) for row in connection.execute(_KEYS.order_by(keys.c.id))]


def revoke(database: Database, id_or_name: str) -> int:
    named = or_(keys.c.id == id_or_name, keys.c.name == id_or_name)
    with database.write() as connection:
        live = update(keys).where(named, keys.c.revoked_at.is_(None))
        count = connection.execute(live.values(revoked_at=NOW)).rowcount
    if not count:
        raise NotFound(f"no live key has the id or name {id_or_name!r}; see `batchyard keys list`")
    return count


def any_exist(database: Database) -> bool:
    """Revoked keys count, so that revoking the last one does not open the service."""
    with database.read() as connection:
        return connection.scalar(select(keys.c.id).limit(1)) is not None


def find_live(database: Database, key: str) -> Key | None:
    query = _KEYS.where(keys.c.digest == _digest(key), keys.c.revoked_at.is_(None))
    with database.read() as connection:
        row = connection.execute(query).first()
    return Key(**row._mapping) if row else None


def _digest(key: str) -> str:
    return hashlib.sha256(key.encode()).hexdigest()
