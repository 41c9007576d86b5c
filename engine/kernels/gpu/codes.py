"""Multiplies out one tile of a quantised weight, in registers. It needs no FP8 instruction."""

from typing import Any

import triton
import triton.language as tl

from ..quantised import Quantised, Weight


def arguments(weight: Weight) -> dict[str, Any]:
    """What a product's kernel takes for a contiguous weight. A GROUP of 0 is the whole row."""
    if not isinstance(weight, Quantised):
        return {
            "weights": weight,
            "scales": None,
            "zeros": None,
            "groups": None,
            "NUMBER": "",
            "GROUP": 0,
            "COUNT": 0,
        }
    return {
        "weights": weight.codes,
        "scales": weight.scales,
        "zeros": weight.zeros,
        "groups": weight.groups,
        "NUMBER": weight.number,
        "GROUP": weight.group if weight.group < weight.shape[-1] else 0,
        "COUNT": weight.scales.shape[-1],
    }


def form_of(weight: Weight) -> tuple[object, ...]:
    return weight.form if isinstance(weight, Quantised) else (weight.dtype,)


@triton.jit
def decoded(
    codes: tl.tensor, scales: tl.tensor, zeros: tl.tensor, groups: tl.tensor, rows: tl.tensor,
    done: tl.tensor, depth: tl.tensor, NUMBER: tl.constexpr, GROUP: tl.constexpr, COUNT: tl.constexpr,
    COLUMNS: tl.constexpr, STEP: tl.constexpr, RAGGED: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """[COLUMNS, STEP] in float32, from depth `done` of these rows. What lies past the end is finite."""
    PER_BYTE: tl.constexpr = 1 if NUMBER == "e4m3" else 2
    at = done // PER_BYTE + tl.arange(0, STEP // PER_BYTE)
    inside = at < depth // PER_BYTE if RAGGED else tl.full([STEP // PER_BYTE], 1, tl.int1)
    code = tl.load(codes + (rows * (depth // PER_BYTE))[:, None] + at[None, :], inside[None, :], 0).to(
        tl.uint16
    )
    if PER_BYTE == 2:
        code = tl.interleave(code & 15, code >> 4)
    # Within a float16, a small float's bits stand for the same number times a power of two.
    if NUMBER == "e4m3":
        values = ((code & 128) << 8 | (code & 127) << 7).to(tl.float16, bitcast=True).to(tl.float32) * 256.0
    elif NUMBER == "e2m1":
        values = ((code & 8) << 12 | (code & 7) << 9).to(tl.float16, bitcast=True).to(tl.float32) * 16384.0
    else:
        values = code.to(tl.float32)

    first = (rows * COUNT)[:, None]
    if groups is not None:
        values = _scaled(values, scales, zeros, first + tl.load(groups + _depths(done, depth, STEP)), NUMBER)
    elif GROUP == 0:
        values = _scaled(values, scales, zeros, first, NUMBER)
    elif GROUP % STEP == 0:
        values = _scaled(values, scales, zeros, first + done // GROUP, NUMBER)
    elif STEP % GROUP == 0:
        own = first + tl.minimum(done // GROUP + tl.arange(0, STEP // GROUP), COUNT - 1)[None, :]
        values = _scaled(
            values.reshape(COLUMNS, STEP // GROUP, GROUP), scales, zeros, own[:, :, None], NUMBER
        )
        values = values.reshape(COLUMNS, STEP)
    else:
        values = _scaled(values, scales, zeros, first + _depths(done, depth, STEP) // GROUP, NUMBER)
    return values


@triton.jit
def _depths(done: tl.tensor, depth: tl.tensor, STEP: tl.constexpr) -> tl.tensor:
    return tl.minimum(done + tl.arange(0, STEP), depth - 1)[None, :]


@triton.jit
def _scaled(
    values: tl.tensor, scales: tl.tensor, zeros: tl.tensor, at: tl.tensor, NUMBER: tl.constexpr
) -> tl.tensor:
    scale = tl.load(scales + at)
    if scales.dtype.element_ty == tl.uint8:
        scale = (scale.to(tl.int32) << 23).to(tl.float32, bitcast=True)
    if zeros is not None:
        values -= tl.load(zeros + at).to(tl.float32)
    elif NUMBER == "uint4":
        values -= 8.0
    return values * scale.to(tl.float32)
