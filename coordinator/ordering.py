"""Puts rows with a common prefix together, so that an engine computes the prefix once."""

import sqlite3
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

BLOCK_BYTES = 64  # about one page of the KV cache
_HEAD_BLOCKS = 2  # rows that differ this early have too little in common to be worth moving
_PROMPT_FIELDS = ("tools", "instructions", "messages", "prompt", "query", "queries", "text_1", "input")


class PrefixOrder:
    """Sorts in a temporary file, so memory stays flat. Rows that share nothing keep their input order."""

    def __init__(self) -> None:
        self._file = sqlite3.connect("")
        self._file.execute("CREATE TABLE rows (position INTEGER PRIMARY KEY, head BLOB, tail BLOB)")
        self.total = 0

    def add(self, index: int, body: Mapping[str, Any]) -> None:
        text = ascii([body[name] for name in _PROMPT_FIELDS if name in body]).encode()
        # A checksum for each block: rows that begin with the same blocks sort side by side.
        key = b"".join(
            [
                zlib.crc32(text[start : start + BLOCK_BYTES]).to_bytes(4)
                for start in range(0, len(text), BLOCK_BYTES)
            ]
        )
        split = 4 * _HEAD_BLOCKS
        self._file.execute("INSERT INTO rows VALUES (?, ?, ?)", (index, key[:split], key[split:]))
        self.total += 1

    def shards(self, shard_rows: int) -> Iterator[list[int]]:
        """Each shard's row indices. The sort happens now, before the caller opens a transaction."""
        cursor = self._file.execute(
            "SELECT position FROM rows ORDER BY min(position) OVER (PARTITION BY head), tail, position"
        )
        return iter(lambda: [index for (index,) in cursor.fetchmany(shard_rows)], [])

    def close(self) -> None:
        self._file.close()
