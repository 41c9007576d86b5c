"""Puts rows with a common prefix together, so that an engine computes the prefix once."""

import sqlite3
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

from ..protocol.images import abridged
from ..rows.images import urls_in
from ..store.shards import Piece

BLOCK_BYTES = 64  # about one page of the KV cache
_MOST_BLOCKS = 8192  # half a megabyte, which is past any context
_HEAD_BLOCKS = 2  # rows that differ this early have too little in common to be worth moving
_PROMPT_FIELDS = (
    "tools",
    "instructions",
    "messages",
    "prompt",
    "query",
    "queries",
    "text_1",
    "input",
    "state",
)


class PrefixOrder:
    """Sorts in a temporary file, so memory stays flat. Rows that share nothing keep their input order."""

    def __init__(self) -> None:
        self._file = sqlite3.connect("")
        self._file.execute(
            "CREATE TABLE rows (stage, position INTEGER PRIMARY KEY, sequences, bytes, head, tail)"
        )
        self.rows = self.bytes = 0

    def add(self, piece: Piece, body: Mapping[str, Any]) -> None:
        text = ascii([body[name] for name in _PROMPT_FIELDS if name in body]).encode()
        if urls := [*urls_in(body)]:  # an image is encoded once for the rows that run together
            marks = (b"%*d" % (_HEAD_BLOCKS * BLOCK_BYTES, zlib.crc32(ascii(url).encode())) for url in urls)
            text = b"".join([*marks, abridged(text)])
        # A checksum for each block: rows that begin with the same blocks sort side by side.
        starts = range(0, len(text), BLOCK_BYTES)[:_MOST_BLOCKS]
        key = b"".join([zlib.crc32(text[start : start + BLOCK_BYTES]).to_bytes(4) for start in starts])
        split = 4 * _HEAD_BLOCKS
        self._file.execute("INSERT INTO rows VALUES (?, ?, ?, ?, ?, ?)", (*piece, key[:split], key[split:]))
        self.rows += 1
        self.bytes += piece.bytes

    def pieces(self) -> Iterator[Piece]:
        """The sort happens now, before the caller opens a transaction."""
        cursor = self._file.execute(
            "SELECT stage, position, sequences, bytes FROM rows "
            "ORDER BY stage, min(position) OVER (PARTITION BY head), tail, position"
        )
        return map(Piece._make, cursor)

    def clear(self) -> None:
        self._file.execute("DELETE FROM rows")
        self.rows = self.bytes = 0

    def close(self) -> None:
        self._file.close()
