"""Times the Triton attention kernel on a GPU: with the blocks that a worker would choose, with its default
ones, with others that it does not try, and beside torch's FlashAttention.

    python benchmarks/attention.py [--reproducible]
"""

import argparse
import functools
import itertools
import multiprocessing
from collections.abc import Callable

import bare  # noqa: F401
import torch
import triton
from batchyard.engine.kernels.gpu import attention_plans, time_on_device
from batchyard.engine.kernels.gpu.attention import Blocks, attend
from batchyard.engine.kernels.gpu.tuning import Tuner
from batchyard.engine.kernels.interface import Attention

PAGE = 16
NARROW = [Blocks(16, *shape) for shape in itertools.product((32, 64, 128), (2, 4), (2, 3, 5))]
WIDE = [
    Blocks(rows, keys, warps, stages)
    for (rows, warps), keys, stages in itertools.product(((64, 4), (128, 4), (128, 8)), (64, 128), (2, 3, 5))
]
CASES = {  # heads, key heads, head size, rows, length, new tokens in each row; None for an encoder
    "decode 256 x 1,536": (32, 8, 128, 256, 1536, 1),
    "decode 512 x 250": (16, 8, 128, 512, 250, 1),
    "decode 4 x 30,000": (32, 8, 128, 4, 30000, 1),
    "decode 256 x 1,536, heads of 256": (16, 2, 256, 256, 1536, 1),
    "prefill 8 x 1,024": (32, 8, 128, 8, 1024, 1024),
    "prefill 1 x 8,192": (32, 8, 128, 1, 8192, 8192),
    "prefill 1 x 8,192, heads of 256": (16, 2, 256, 1, 8192, 8192),
    "encoder 128 x 256": (12, 12, 64, 128, 256, None),
    "encoder 1,024 x 30": (12, 12, 64, 1024, 30, None),
}


def prepare(
    case: str, tuner: Tuner, blocks: Blocks | None = None, rows: int | None = None, device: str = "cuda"
) -> Callable[[], torch.Tensor]:
    """One layer's attention, with these blocks or else the tuner's."""
    heads, kv_heads, size, all_rows, length, new = CASES[case]
    like = torch.empty(0, heads, size, device=device, dtype=torch.bfloat16 if device == "cuda" else None)
    how, cuts = (
        Attention(size**-0.5, new is not None),
        attention_plans.tiling(heads, kv_heads, size, like.dtype, tuner.reproducible),
    )
    step = attention_plans.made_up_step(
        like, kv_heads, PAGE if new else 0, 0, cuts, rows or all_rows, length, new or length
    )
    plan = attention_plans.choose_plan(*step[:2], how, tuner)
    return functools.partial(
        attend, *step, how, plan._replace(wide=blocks, narrow=blocks) if blocks else plan
    )


def prepare_peer(case: str) -> Callable[[], object]:
    """Its keys are in no pages, which if anything favours it."""
    from torch.nn.attention.varlen import varlen_attn

    heads, kv_heads, size, rows, length, new = CASES[case]
    queries = torch.randn(rows * (new or length), heads, size, device="cuda", dtype=torch.bfloat16)
    keys, values = torch.randn(2, rows * length, kv_heads, size, device="cuda", dtype=torch.bfloat16)
    starts = torch.arange(rows + 1, device="cuda", dtype=torch.int32)
    sizes = (starts * (new or length), starts * length, new or length, length)
    named = {"window_size": (-1, 0)} if new else {}
    return functools.partial(
        varlen_attn, queries, keys, values, *sizes, **named, enable_gqa=heads != kv_heads
    )


def runs(case: str, reproducible: bool, blocks: Blocks) -> bool:
    try:
        prepare(case, Tuner(reproducible), blocks, rows=1)()
    except triton.OutOfResources:
        return False
    return True


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--reproducible", action="store_true")
    reproducible = parser.parse_args().reproducible
    trials = [
        (case, reproducible, blocks)
        for case in CASES
        for blocks in (NARROW if CASES[case][-1] == 1 else WIDE)
    ]
    with multiprocessing.get_context("spawn").Pool(min(12, multiprocessing.cpu_count())) as pool:
        trials = list(itertools.compress(trials, pool.starmap(runs, trials, 1)))  # which compiles them
    plain, tuner = Tuner(reproducible), Tuner(reproducible, time_on_device)
    for case, (heads, kv_heads, size, rows, length, new) in CASES.items():
        work, unit = 4 * rows * heads * size * length**2 / (2 if new else 1), "TFLOP/s"
        if new == 1:
            work, unit = 4 * rows * length * kv_heads * size, "TB/s"
        chosen, default = (time_on_device(prepare(case, which)) for which in (tuner, plain))
        print(f"{case}: chosen {chosen:.3f} ms, {work / chosen / 1e9:.2f} {unit}; default {default:.3f} ms")
        try:
            print(f"    varlen_attn: {time_on_device(prepare_peer(case)):.3f} ms")
        except (ImportError, TypeError, RuntimeError) as error:  # older versions of torch lack some of it
            print(f"    varlen_attn cannot run: {error}")
        times = {
            blocks: time_on_device(prepare(case, plain, blocks)) for name, _, blocks in trials if name == case
        }
        for blocks in sorted(times, key=times.__getitem__)[:4]:
            print(f"    {tuple(blocks)}: {times[blocks]:.3f} ms")


if __name__ == "__main__":
    main()
