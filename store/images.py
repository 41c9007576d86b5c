"""The images inside rows. Each of an owner's is kept once, as bytes, for as long as a source's rows have it.

A row is stored with their base64 cut out, and is read as it came.
"""

import base64
import hashlib
from collections.abc import Collection, Mapping
from typing import NamedTuple

from sqlalchemy import Connection, delete, exists, select

from ..protocol.images import spans_in
from .database import Database, insert_new
from .tables import image_uses, images

_PAGE_IMAGES = 32
_STATEMENT_DIGESTS = 1000


class Gap(NamedTuple):
    """Where an image was cut out."""

    at: int  # in what is left of the row
    digest: str
    escaped: bool  # its slashes were


def cut_out(line: bytes, owner: str, found: dict[str, bytes]) -> tuple[bytes, list[Gap]]:
    """Adds the images to `found`. Any that would not come back letter for letter stays in its place."""
    left, gaps, done = bytearray(), [], 0
    for start, end in spans_in(line):
        text = line[start:end]
        try:
            data, escaped = base64.b64decode(text), b"\\" in text
        except ValueError:
            continue
        if _written(data, escaped) == text:
            left += line[done:start]
            gaps.append(Gap(len(left), hashlib.sha256(b"%a " % owner + data).hexdigest(), escaped))
            found[gaps[-1].digest], done = data, end
    return bytes(left + line[done:]) if gaps else line, gaps


def put_back(left: bytes, gaps: Collection[Gap], found: Mapping[str, bytes]) -> bytes:
    pieces, done = [], 0
    for at, digest, escaped in gaps:
        pieces += [left[done:at], _written(found[digest], escaped)]
        done = at
    return b"".join([*pieces, left[done:]])


def _written(data: bytes, escaped: bool) -> bytes:
    text = base64.b64encode(data)
    return text.replace(b"/", b"\\/") if escaped else text


def keep(connection: Connection, source: int, found: Mapping[str, bytes]) -> None:
    """In the order of their digests, so that two planners cannot wait for each other."""
    for some in _in_order(found, _STATEMENT_DIGESTS):
        # Once it is locked, no `release` takes it away. One that came first is made good by the next round.
        held = select(images.c.digest).where(images.c.digest.in_(some)).order_by(images.c.digest)
        held = held.with_for_update(read=True, key_share=True)
        while missing := sorted({*some}.difference(connection.scalars(held))):
            new = [{"digest": digest, "data": found[digest]} for digest in missing]
            connection.execute(insert_new(connection, images), new)
        uses = [{"source": source, "digest": digest} for digest in some]
        connection.execute(insert_new(connection, image_uses), uses)


def load(connection: Connection, digests: Collection[str]) -> dict[str, bytes]:
    queries = (
        select(images).where(images.c.digest.in_(some)) for some in _in_order(digests, _STATEMENT_DIGESTS)
    )
    return {digest: data for query in queries for digest, data in connection.execute(query)}


def release(database: Database, source: int) -> None:
    """After the source's rows have gone."""
    while True:
        with database.write() as connection:
            if not release_some(connection, source):
                return


def release_some(connection: Connection, source: int) -> bool:
    """Whether there were any. Those that no other source has are deleted."""
    own = select(image_uses.c.digest).where(image_uses.c.source == source).order_by(image_uses.c.digest)
    if not (digests := connection.scalars(own.limit(_PAGE_IMAGES)).all()):
        return False
    these = images.c.digest.in_(digests)
    # Whoever else adds or drops a use has then committed, so the last statement sees it.
    connection.execute(select(images.c.digest).where(these).order_by(images.c.digest).with_for_update())
    connection.execute(
        delete(image_uses).where(image_uses.c.source == source, image_uses.c.digest.in_(digests))
    )
    connection.execute(delete(images).where(these, ~exists().where(image_uses.c.digest == images.c.digest)))
    return True


def _in_order(digests: Collection[str], count: int) -> list[list[str]]:
    ordered = sorted(digests)
    return [ordered[start : start + count] for start in range(0, len(ordered), count)]
