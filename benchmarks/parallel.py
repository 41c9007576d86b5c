"""What each rank of a split model holds on a CPU, beside the unsplit model. Exits with 1 past the target.

python benchmarks/parallel.py [--ranks 2] [--model FOLDER]...

weights  The tensors that a rank has loaded.
held     Its private memory once it is ready, less what it had after its imports.
peak     The most of that while it loaded, sampled every millisecond.
mapped   The kernel's own peak, which also counts the checkpoint's pages. All ranks share those, and
         the system may drop them.

Shares are of the whole weights, and the target is for the first two columns. Without --model it makes two
models in bfloat16, with random weights: one with the layers of Qwen3-0.6B, which also runs in float32 and
with --quantize fp8, and a mixture of experts.
"""

import argparse
import gc
import multiprocessing
import re
import sys
import tempfile
import threading
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import bare  # noqa: F401
import torch
from batchyard.engine.engine import Engine
from batchyard.engine.loading.loader import load
from batchyard.engine.model_info import EngineOptions
from batchyard.engine.parallel.ranks import Ranks
from shapes import SHAPES
from workloads import SEEDED, seeded_model

TARGET = 1.2  # times an equal share of the weights: 60% for each of two


class Memory(NamedTuple):
    weights: int
    held: int
    peak: int
    mapped: int


def status(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def load_watched(options: EngineOptions, ranks: Ranks | None) -> list[Memory]:
    """Runs on every rank."""
    private, resident, samples, done = status("RssAnon"), status("VmRSS"), [0], threading.Event()

    def sample() -> None:
        while not done.wait(0.001):
            samples.append(status("RssAnon"))

    threading.Thread(target=sample).start()
    try:
        loaded = load(options, ranks)
        weights = sum(tensor.nbytes for tensor in (*loaded.model.parameters(), *loaded.model.buffers()))
        engine = Engine(loaded, options)
    finally:
        done.set()
    del loaded
    gc.collect()
    own = Memory(weights, status("RssAnon") - private, max(samples) - private, status("VmHWM") - resident)
    del engine
    return ranks.exchange(own) if ranks else [own]


def measure(options: EngineOptions) -> list[Memory]:
    if options.tensor_parallel == 1:
        return load_watched(options, None)
    ranks = Ranks.start(options.tensor_parallel, torch.device("cpu"))
    return ranks.everywhere(load_watched, options, ranks)


def made_up(scratch: Path) -> Iterator[tuple[str, EngineOptions]]:
    shape = SHAPES["Qwen3-0.6B"]
    qwen = {"model_type": shape.model_type, "num_hidden_layers": shape.repeats, **shape.settings}
    del qwen["vocab_size"]  # which is that of the tokenizer
    dense = EngineOptions(seeded_model(qwen | {"dtype": "bfloat16"}, scratch / "dense"), dtype="bfloat16")
    yield "dense", dense
    yield "dense, float32", replace(dense, dtype="float32")
    yield "dense, fp8", replace(dense, quantize="fp8")
    yield (
        "experts",
        replace(dense, model=seeded_model(SEEDED["moe"] | {"dtype": "bfloat16"}, scratch / "moe")),
    )


def report(name: str, options: EngineOptions, size: int) -> bool:
    """Whether it meets the target. Each engine gets a new process."""
    runs = []
    for ranks in (1, size):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            own = replace(options, device="cpu", tensor_parallel=ranks, max_model_len=512)
            runs.append(process.submit(measure, own).result())
    [whole], parts = runs
    print(f"\n{name:16}" + "".join(f"{field:>16}" for field in Memory._fields))
    print(f"{'  unsplit':16}" + "".join(f"{value / 1e6:>7,.0f} MB      " for value in whole))
    for rank, part in enumerate(parts):
        cells = (f"{value / 1e6:>7,.0f} MB {value / whole.weights:4.0%} " for value in part)
        print(f"{f'  rank {rank}':16}" + "".join(cells))
    return all(max(part.weights, part.held) < TARGET / size * whole.weights for part in parts)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--model", action="append", default=[], help="a folder or a hub name; repeatable")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        models = [(Path(name).name, EngineOptions(name)) for name in given.model] or made_up(Path(scratch))
        met = [report(name, options, given.ranks) for name, options in models]
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
