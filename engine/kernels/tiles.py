"""Cuts a step's attention into the tiles that the kernels run in parallel. `StepTokens` describes a tile."""

from array import array
from bisect import bisect_left
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .interface import MAX_PARTS, Tiling

Integers = NDArray[np.int32]

_MAX_SHARED_PARTS = 4
_SPLIT_UNIT = 256  # a range of keys is split only at multiples of this


class SharedPrefix(NamedTuple):
    first: int  # the first of the decoded tokens that share it
    rows: int
    length: int


def find_shared_prefixes(pages: list["array[int]"], page_size: int, least_tokens: int) -> list[SharedPrefix]:
    """Runs of neighbours that start with the same pages. A run grows for as long as that saves reading."""
    least = -(-least_tokens // page_size)
    found = []
    first = shared = 0
    for row in range(1, len(pages) + 1):
        common = _common_pages(pages[first], pages[row], least, shared) if row < len(pages) else 0
        if common and (row - first) * common >= (row - first - 1) * shared:
            shared = common
            continue
        if shared:
            found.append(SharedPrefix(first, row - first, shared * page_size))
        first, shared = row, 0
    return found


def _common_pages(ours: "array[int]", theirs: "array[int]", least: int, most: int) -> int:
    """One equal page means that all before it hold equal tokens. The pages being written never count."""
    limit = min(len(ours) - 1, len(theirs) - 1, most or len(ours))
    if limit < least or ours[least - 1] != theirs[least - 1]:
        return 0
    if ours[limit - 1] == theirs[limit - 1]:
        return limit
    return bisect_left(range(limit), True, lo=least, key=lambda index: ours[index] != theirs[index])


def prompt_tiles(spans: Integers, tiling: Tiling) -> Integers:
    first, count, base, length = spans.T
    span, _, start, end = _cut(first, first + count, np.full_like(count, tiling.tile_tokens))
    tiles = [start, end - start, base[span], np.zeros_like(start), length[span], np.full_like(start, -1)]
    return np.stack(tiles, axis=1)[::-1]  # a prompt's last tiles read the most, so they start first


def decode_tiles(
    spans: Integers, prefixes: list[SharedPrefix], window: int, tiling: Tiling
) -> tuple[Integers, Integers, Integers]:
    """Wide tiles for the shared prefixes, narrow tiles for the rest of each row, and each row's parts."""
    token, _, base, length = spans.T
    shared_length, parts = np.zeros_like(length), np.zeros_like(length)
    wide = np.empty((0, 6), np.int32)
    if prefixes:
        first, rows, prefix_length = np.array(prefixes, np.int32).T
        prefix, _, start, end = _cut(first, first + rows, np.full_like(rows, tiling.tile_tokens))
        tile, part, low, high = _split_keys(
            np.zeros_like(start), prefix_length[prefix], _MAX_SHARED_PARTS, tiling
        )
        wide = np.stack([start[tile], (end - start)[tile], base[start[tile]], low, high, part], axis=1)
        owner, _, sharers, _ = _cut(start, end, np.ones_like(start))
        shared_length[sharers], parts[sharers] = prefix_length[prefix[owner]], np.bincount(tile)[owner]

    own_start = np.maximum(shared_length, length - window) if window else shared_length
    if tiling.split_keys:  # a row goes on within the last shared part, and the kernel applies the window
        piece_start = _piece_of(own_start, tiling) * tiling.split_keys
        parts -= piece_start < shared_length
        own_start = np.maximum(shared_length, piece_start)
    row, part, low, high = _split_keys(own_start, length, MAX_PARTS - _MAX_SHARED_PARTS, tiling)
    part += parts[row]
    parts += np.bincount(row, minlength=len(parts)).astype(np.int32)
    parts[(parts == 1) & (shared_length == 0)] = 0
    narrow = np.stack(
        [token[row], np.ones_like(row), base[row], low, high, np.where(parts[row], part, -1)], axis=1
    )
    return wide, narrow[np.argsort(low - high, kind="stable")], parts


def _split_keys(
    start: Integers, end: Integers, most: int, tiling: Tiling
) -> tuple[Integers, Integers, Integers, Integers]:
    """At the tiling's fixed places, or else evenly and as far as it takes to keep the whole device busy."""
    if size := tiling.split_keys:
        last = _piece_of(end - 1, tiling)
        owner, number, piece, _ = _cut(_piece_of(start, tiling), last + 1, np.ones_like(last))
        high = np.where(piece == last[owner], end[owner], (piece + 1) * size)
        return owner, number, np.maximum(start[owner], piece * size), high
    sizes = end - start
    fair_share = max(_SPLIT_UNIT, int(sizes.sum()) // tiling.parallel_tiles)
    pieces = np.clip(np.rint(sizes / fair_share), 1, most)
    return _cut(start, end, (np.ceil(sizes / pieces / _SPLIT_UNIT) * _SPLIT_UNIT).astype(np.int32))


def _piece_of(key: Integers, tiling: Tiling) -> Integers:
    """The last piece has no end."""
    piece: Integers = np.minimum(key // tiling.split_keys, MAX_PARTS - 1)
    return piece


def _cut(start: Integers, end: Integers, size: Integers) -> tuple[Integers, Integers, Integers, Integers]:
    """Cut ranges into pieces: each piece's range, its number within that, its start and its end."""
    pieces = -((start - end) // size)
    owner = np.repeat(np.arange(len(start), dtype=np.int32), pieces)
    number = np.arange(len(owner), dtype=np.int32) - (np.cumsum(pieces, dtype=np.int32) - pieces)[owner]
    low = start[owner] + number * size[owner]
    return owner, number, low, np.minimum(low + size[owner], end[owner])
