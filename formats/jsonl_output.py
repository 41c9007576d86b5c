"""Lines, or a table, as JSONL."""

from collections.abc import Iterable, Iterator

import numpy as np

from ..protocol.strict_json import dumps
from .streams import BLOCK_BYTES
from .tables import Table


def table_lines(table: Table) -> Iterator[bytes]:
    header = table.header
    for batch in table.batches:
        for line in batch:
            cells = (cell.tolist() if isinstance(cell, np.ndarray) else cell for cell in line)
            yield dumps(dict(zip(header, cells, strict=True)))


def jsonl_chunks(lines: Iterable[bytes]) -> Iterator[bytes]:
    chunk = bytearray()
    for line in lines:
        chunk += line
        chunk += b"\n"
        if len(chunk) >= BLOCK_BYTES:
            yield bytes(chunk)
            chunk.clear()
    yield bytes(chunk)
