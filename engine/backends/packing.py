"""Lays a step's tokens end to end, with no padding, as one `StepTokens` for each page table."""

import itertools
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..cache.cache import GONE
from ..cache.layout import Layout
from ..cache.specs import Paged
from ..kernels.interface import NO_STATE, Kernels, StepTokens, Tiling
from ..kernels.tiles import Integers, decode_tiles, find_shared_prefixes, prompt_tiles
from ..kernels.transfers import to_device
from ..requests import Request
from ..scheduling.scheduler import Chunk

Tilings = Mapping[Paged, Tiling]
Numbers = Mapping[str | None, int]  # of the adapters, by their names

_ALONE: Numbers = {None: 0}
_NOTHING = np.empty(0, np.int32)
_NO_TILES = np.empty((0, 6), np.int32)


class _Tiles(NamedTuple):
    wide: Tensor
    narrow: Tensor
    parts: Tensor
    counts: Tensor


def choose_tilings(kernels: Kernels, layout: Layout, dtype: torch.dtype) -> Tilings:
    return {kind: kernels.tiling(kind.heads, kind.kv_heads, kind.head_size, dtype) for kind in layout.tables}


def pack_chunks(
    chunks: list[Chunk], layout: Layout, tilings: Tilings, numbers: Numbers = _ALONE
) -> list[StepTokens]:
    """A step over the cache. A token that the step in flight is still choosing has the id -1 - its row."""
    token_ids: list[int] = []
    for chunk in chunks:
        token_ids += chunk.sequence.tokens[chunk.start : chunk.end] or (-1 - chunk.sequence.awaited_row,)
    rows = [(c.start, c.end, len(c.holding.tables[0]), c.seat.stretched, *c.states) for c in chunks]
    columns = np.array(rows, np.int32).T
    starts, lengths, page_counts, stretched = columns[:4]
    counts, bases, size = lengths - starts, _starts(page_counts), layout.page_size
    spans = np.stack([_starts(counts), counts, bases, lengths], axis=1)
    positions = _positions(spans)
    common = _tensors(token_ids, _NOTHING, positions, np.repeat(stretched, counts), spans, columns[4:].T)
    adapters = _tensors(np.repeat([numbers[c.sequence.pending.request.adapter] for c in chunks], counts))
    own_pages = np.repeat(bases, counts) + positions // size

    batches = []
    tiles: dict[Paged, _Tiles] = {}
    for index, kind in enumerate(layout.tables):
        page_lists = [chunk.holding.tables[index] for chunk in chunks]
        pages = np.frombuffer(bytearray().join(page_lists), np.int32)
        if kind not in tiles:
            tiles[kind] = _cut(spans, page_lists, size, kind.window, tilings[kind])
        slots = pages[own_pages] * size + positions % size
        batches.append(StepTokens._make([*common, *_tensors(slots, pages), *tiles[kind], *adapters]))
    return batches


def _cut(spans: Integers, page_lists: list[Any], page_size: int, window: int, tiling: Tiling) -> _Tiles:
    decoded = int(np.argmax(np.append(spans[:, 1], 2) > 1))
    # Rows read a shared prefix through the first one's table, so it must be whole, and in all their windows.
    sharers = [
        pages[:0] if window and (length > window or pages[0] == GONE) else pages
        for pages, length in zip(page_lists, spans[:decoded, 3].tolist(), strict=False)
    ]
    prefixes = find_shared_prefixes(sharers, page_size, tiling.shared_tokens) if tiling.shared_tokens else []
    prefixes = [
        prefix._replace(length=prefix.length - prefix.length % tiling.key_block) for prefix in prefixes
    ]
    prefixes = [prefix for prefix in prefixes if prefix.length]
    wide, narrow, parts = decode_tiles(spans[:decoded], prefixes, window, tiling)
    if decoded < len(spans):
        wide = np.concatenate([wide, prompt_tiles(spans[decoded:], tiling)])
    return _tiles(spans, wide, narrow, parts)


def pack_whole(
    requests: list[Request],
    layout: Layout,
    tilings: Tilings,
    short_length: int = 0,
    numbers: Numbers = _ALONE,
) -> list[StepTokens]:
    """A step that holds all of each request, and so needs no cache."""
    counts = np.array([len(request.token_ids) for request in requests], np.int32)
    starts = _starts(counts)
    token_ids = np.fromiter(
        itertools.chain.from_iterable(r.token_ids for r in requests), np.int32, counts.sum()
    )
    token_types = np.zeros_like(token_ids)
    for request, start in zip(requests, starts.tolist(), strict=True):
        if request.token_type_ids:
            token_types[start : start + len(request.token_ids)] = request.token_type_ids
    spans = np.stack([starts, counts, starts, counts], axis=1)
    stretched = np.repeat(counts > short_length, counts) if short_length else _NOTHING
    states = np.full((len(spans), 2), NO_STATE)
    common = _tensors(token_ids, token_types, _positions(spans), stretched, spans, states, _NOTHING, _NOTHING)
    adapters = _tensors(np.repeat([numbers[request.adapter] for request in requests], counts))
    tiles = {
        kind: _tiles(spans, prompt_tiles(spans, how), _NO_TILES, _NOTHING) for kind, how in tilings.items()
    }
    return [StepTokens._make([*common, *tiles[kind], *adapters]) for kind in layout.tables]


def send(batches: list[StepTokens], device: torch.device) -> list[StepTokens]:
    """What the batches share is copied once."""
    fields = {id(field): field for batch in batches for field in batch}
    sent = {key: to_device(field, device) for key, field in fields.items()}
    return [StepTokens._make(sent[id(field)] for field in batch) for batch in batches]


def _starts(counts: Integers) -> Integers:
    return np.cumsum(counts, dtype=np.int32) - counts


def _positions(spans: Integers) -> Integers:
    first, count, _, length = spans.T
    positions: Integers = np.arange(count.sum(), dtype=np.int32) + np.repeat(length - count - first, count)
    return positions


def _tiles(spans: Integers, wide: Integers, narrow: Integers, parts: Integers) -> _Tiles:
    return _Tiles(*_tensors(wide, narrow, parts, [len(spans), len(wide), len(narrow)]))


def _tensors(*fields: Any) -> list[Tensor]:
    return [torch.from_numpy(np.array(field, np.int32, order="C")) for field in fields]
