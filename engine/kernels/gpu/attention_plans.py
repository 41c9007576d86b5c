"""The tiles and blocks that attention runs with, and the made-up steps on which a device chooses them."""

import functools

import numpy as np
import torch
import triton
from numpy.typing import ArrayLike
from torch import Tensor

from ..interface import Attention, StepTokens, Tiling
from ..tiles import Integers, SharedPrefix, decode_tiles, prompt_tiles
from .attention import Blocks, Plan, attend
from .tuning import CHECKED_OUTPUTS, Trial, Tuner, random_like

Step = tuple[Tensor, Tensor, Tensor, StepTokens]  # queries, keys and values first

SPLIT_KEYS = 4096
_SHARED_TOKENS = 256
_TIMED_LENGTH = 1024  # of a decoding row, and half that of a prompt
_WHOLE_LENGTH = 256  # of a row that has no cache
_TIMED_NUMBERS = 2**26  # of keys that decoding reads, and four times those of a prompt's queries


def candidates(
    wide: bool, group: int, head_size: int, dtype: torch.dtype, reproducible: bool
) -> list[Blocks]:
    """The first fits the 99 KB of shared memory of smaller cards.

    Reading the page table takes stages too. Two buffers of keys and values need five, or three where Hopper's
    products run, which is from 64 rows up.
    """
    if head_size > 256:
        wides, narrows = [(16 if dtype == torch.float32 else 32, 16, 8, 1)], [(16, 16, 8, 1)]
    elif dtype == torch.float32 or _before_ampere():  # Triton uses no tensor cores for either
        keys = 32 if head_size <= 128 else 16
        wides, narrows = [(32, keys, 4, 1), (32, keys, 8, 3)], [(16, keys, 4, 1), (16, keys, 4, 5)]
    elif head_size > 128:
        wides = [(64, 32, 4, 2), (64, 32, 8, 5), (128, 32, 8, 5), (128, 64, 8, 5)]
        narrows = [(16, 32, 4, 5), (16, 64, 4, 5), (16, 32, 4, 7), (16, 16, 4, 5)]
    else:
        wides = [
            (128, 64, 8, 3),
            (128, 64, 8, 5),
            (128, 128, 8, 3),
            (128, 32, 8, 5),
            (64, 64, 4, 3),
            (64, 64, 4, 5),
        ]
        wides = [(64, 64, 4, 2), *wides] if group == 1 else wides  # encoders, whose rows are often short
        narrows = [(16, 64 if head_size <= 64 else 32, 4, 5), (16, 64, 4, 5), (16, 64, 4, 3), (16, 128, 4, 5)]
        narrows += [(16, 32, 2, 5), (16, 32, 4, 7)]
    shapes = wides if wide else narrows
    if reproducible:  # other rows may mean other instructions, so the default for decoding is the prompts'
        shapes = [wides[0], *(shapes if wide else [*shapes, (min(wides[0][0], 64), 0, 4, 3)])]
        shapes = [(rows, wides[0][1], warps, stages) for rows, _, warps, stages in shapes]
    least_rows = triton.next_power_of_2(group)
    return list(dict.fromkeys(Blocks(max(rows, least_rows), *rest) for rows, *rest in shapes))


def tiling(heads: int, kv_heads: int, head_size: int, dtype: torch.dtype, reproducible: bool) -> Tiling:
    group = heads // kv_heads
    shapes = candidates(True, group, head_size, dtype, reproducible)
    return Tiling(
        tile_tokens=max(blocks.rows for blocks in shapes) // group,
        parallel_tiles=max(1, 4 * _processors() // kv_heads),
        shared_tokens=_SHARED_TOKENS,
        key_block=shapes[0].keys if reproducible else 1,
        split_keys=SPLIT_KEYS if reproducible else 0,
    )


def choose_plan(queries: Tensor, keys: Tensor, how: Attention, tuner: Tuner) -> Plan:
    """For layers like this one. Each candidate has to give what the default blocks give for a prompt."""
    (_, heads, size), kv_heads, dtype = queries.shape, keys.shape[1], queries.dtype
    page, cuts = (
        keys.shape[2] if keys.dim() == 4 else 0,
        tiling(heads, kv_heads, size, dtype, tuner.reproducible),
    )
    wides, narrows = (
        candidates(wide, heads // kv_heads, size, dtype, tuner.reproducible) for wide in (True, False)
    )
    default = Plan(wides[0], narrows[0], cuts.tile_tokens, cuts.split_keys)
    step = functools.partial(made_up_step, queries, kv_heads, page, how.window, cuts)

    def trial(which: str, timed: Step, checked: Step, expected: Step) -> Trial:
        return Trial(
            lambda blocks: attend(*timed, how, default._replace(**{which: blocks})),
            lambda blocks, only: attend(*checked, how, default._replace(**{which: blocks}), only),
            lambda: attend(*expected, how, default),
        )

    tokens = min(triton.cdiv(CHECKED_OUTPUTS, heads * size), _TIMED_LENGTH)
    length = SPLIT_KEYS + tokens // 2  # so that some of the tokens are split

    def wide_trial() -> Trial:
        own = 2 * _TIMED_LENGTH if page else _WHOLE_LENGTH
        own = own if how.bias is None else min(own, how.bias.shape[1] // 2 + 1)
        timed = step(triton.cdiv(_TIMED_NUMBERS // 4, own * heads * size), own, own)
        checked = step(1, length, tokens) if page else timed
        return trial("wide", timed, checked, checked)

    def narrow_trial() -> Trial:
        rows = min(triton.cdiv(_TIMED_NUMBERS, _TIMED_LENGTH * kv_heads * size), 512)
        prompt = step(1, length, tokens)
        decoded = (*prompt[:3], _one_by_one(prompt[3], how.window, cuts))
        return trial("narrow", step(rows, _TIMED_LENGTH, 1), decoded, prompt)

    work = layer_of(queries, keys, how)
    wide = tuner.choose(("attention", "prompts", *work), wides, wide_trial)
    narrow = tuner.choose(("attention", "decoding", *work), narrows[: None if page else 1], narrow_trial)
    return default._replace(wide=wide, narrow=narrow)


def layer_of(queries: Tensor, keys: Tensor, how: Attention) -> tuple[object, ...]:
    """All that the compiled kernel depends on."""
    extras = (how.sinks is not None, None if how.bias is None else how.bias.shape[1])
    return queries.shape[1], *keys.shape[1:], queries.dtype, how.causal, how.window, how.softcap, *extras


def made_up_step(
    queries: Tensor, kv_heads: int, page: int, window: int, cuts: Tiling, rows: int, length: int, new: int
) -> Step:
    """The last `new` tokens of each row, with queries like these. With pages of 0 there is no cache."""
    _, heads, size = queries.shape
    each = triton.cdiv(length, page) if page else length
    spans = np.array([(row * new, new, row * each, length) for row in range(rows)], np.int32)
    shape = (rows * each, kv_heads, page, size) if page else (rows * each, kv_heads, size)
    pages = np.random.default_rng(0).permutation(rows * each if page else 0)
    batch = _batch(spans, pages, [], window, cuts, queries.device)
    keys, values = random_like(queries, 2, *shape)
    return random_like(queries, rows * new, heads, size), keys, values, batch


def _one_by_one(prompt: StepTokens, window: int, cuts: Tiling) -> StepTokens:
    """Each of one row's tokens as a decoding row, and all on a shared prefix where they can be."""
    spans = np.array([(token, 1, 0, at + 1) for token, at in enumerate(prompt.positions.tolist())], np.int32)
    prefixes = [] if window else [SharedPrefix(0, len(spans), _SHARED_TOKENS)]
    return _batch(spans, prompt.pages.cpu().numpy(), prefixes, window, cuts, prompt.pages.device)


def _batch(
    spans: Integers,
    pages: ArrayLike,
    prefixes: list[SharedPrefix],
    window: int,
    cuts: Tiling,
    device: torch.device,
) -> StepTokens:
    """Only what attention reads. The rows all decode, or none does."""
    decoded = spans[spans[:, 1] == 1] if np.size(pages) else spans[:0]
    wide, narrow, parts = decode_tiles(decoded, prefixes, window, cuts)
    wide = wide if len(decoded) else prompt_tiles(spans, cuts)
    fields = dict.fromkeys(StepTokens._fields, ()) | {
        "positions": np.concatenate([np.arange(length - count, length) for _, count, _, length in spans]),
        "spans": spans, "pages": pages, "wide_tiles": wide, "narrow_tiles": narrow, "parts": parts,
        "counts": (len(spans), len(wide), len(narrow)),
    }  # fmt: skip
    return StepTokens._make(
        torch.from_numpy(np.array(field, np.int32, order="C")).to(device) for field in fields.values()
    )


@functools.cache
def _before_ampere() -> bool:
    return torch.cuda.is_available() and torch.cuda.get_device_capability() < (8, 0)


@functools.cache
def _processors() -> int:
    if not torch.cuda.is_available():  # Triton's interpreter
        return 4
    return int(torch.cuda.get_device_properties(torch.cuda.current_device()).multi_processor_count)
