"""The memory that a quantised checkpoint takes once it is served, and its speed, on a CPU.

    python benchmarks/quantised.py [--only NAME ...] [--speed]

Each checkpoint has a published model's layers, fewer of them, and random numbers in its format's layout.
Memory is what a process gains from loading and running it, after a smaller model of its kind has run there.
That counts mapped files, the steps' buffers and the smallest cache too.
"""

import argparse
import gc
import json
import multiprocessing
import re
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
import transformers
from batchyard.engine.engine import Engine
from batchyard.engine.loading.devices import settle_memory
from batchyard.engine.model_info import EngineOptions
from batchyard.engine.requests import Request, Sampling
from safetensors.torch import save_file
from shapes import SHAPES
from tokenizers import Tokenizer, models
from torch import Tensor

LIMIT = 1.15
VOCABULARY = 8192  # so that the plain embeddings do not hide the rest


def _integers(*shape: int, dtype: torch.dtype = torch.int32) -> Tensor:
    return torch.randint(torch.iinfo(dtype).min, torch.iinfo(dtype).max, shape, dtype=dtype)


def _fp8(rows: int, columns: int, scales: str, *grid: int) -> dict[str, Tensor]:
    codes = _integers(rows, columns, dtype=torch.uint8) & 0xF7
    return {"weight": codes.view(torch.float8_e4m3fn), scales: torch.full(grid, 3e-4)}


def _grouped(rows: int, columns: int, *words: int) -> dict[str, Tensor]:
    zeros, scales = _integers(columns // 128, rows // 8), torch.full((columns // 128, rows), 3e-3).half()
    return {"qweight": _integers(*words), "qzeros": zeros, "scales": scales}


def _packed(rows: int, columns: int) -> dict[str, Tensor]:
    scales, shape = torch.full((rows, columns // 128), 3e-3).bfloat16(), torch.tensor([rows, columns])
    return {"weight_packed": _integers(rows, columns // 8), "weight_scale": scales, "weight_shape": shape}


def _compressed(**weights: Any) -> dict[str, Any]:
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": {"weights": weights}}}


# Each one's quantization_config, and the tensors of a layer with so many rows and columns.
FORMATS: dict[str, tuple[dict[str, Any] | None, Any]] = {
    "plain": (None, lambda r, c: {"weight": torch.randn(r, c, dtype=torch.bfloat16) * 0.02}),
    "block-fp8": (
        {"quant_method": "fp8", "weight_block_size": [128, 128]},
        lambda r, c: _fp8(r, c, "weight_scale_inv", r // 128, c // 128),
    ),
    "modelopt": ({"quant_method": "modelopt", "quant_algo": "FP8"}, lambda r, c: _fp8(r, c, "weight_scale")),
    "row-fp8": (_compressed(type="float", strategy="channel"), lambda r, c: _fp8(r, c, "weight_scale", r, 1)),
    "w4a16": (_compressed(num_bits=4, group_size=128), _packed),
    "awq": ({"quant_method": "awq"}, lambda r, c: _grouped(r, c, c, r // 8)),
    "gptq": (
        {"quant_method": "gptq", "bits": 4, "sym": False},
        lambda r, c: _grouped(r, c, c // 8, r) | {"g_idx": torch.arange(c).int() // 128},
    ),
    "mxfp4": ({"quant_method": "mxfp4"}, lambda r, c: FORMATS["plain"][1](r, c)),
}
CASES = {
    **{f"dense-{form}": ("Qwen3-8B", 4, form) for form in FORMATS if form != "mxfp4"},
    **{f"experts-{form}": ("Qwen3-30B-A3B", 1, form) for form in ("plain", "block-fp8", "awq")},
    "gpt-oss-mxfp4": ("gpt-oss-20b", 1, "mxfp4"),
}


def write(folder: Path, config: Any, form: str) -> int:
    """The bytes of its weights' file."""
    stated, layer = FORMATS[form]
    with torch.device("meta"):
        empty = transformers.AutoModelForCausalLM.from_config(config)
    stored: dict[str, Tensor] = {}

    def add(name: str, *shape: int) -> None:
        stored.update({f"{name}.{part}": tensor for part, tensor in layer(*shape).items()})

    for name, weight in empty.named_parameters():
        owner, _, own = name.rpartition(".")
        if weight.ndim == 3 and form == "mxfp4":
            grid = (len(weight), weight.shape[2], weight.shape[1] // 32)
            stored[f"{name}_blocks"] = _integers(*grid, 16, dtype=torch.uint8)
            stored[f"{name}_scales"] = torch.full(grid, 120, dtype=torch.uint8)
        elif weight.ndim == 3:
            parts = ["gate_proj", "up_proj"] if own == "gate_up_proj" else [own]
            for expert, part in ((expert, part) for expert in range(len(weight)) for part in parts):
                add(f"{owner}.{expert}.{part}", weight.shape[1] // len(parts), weight.shape[2])
        elif name.endswith("_proj.weight"):
            add(owner, *weight.shape)
        else:
            stored[name] = torch.randn(weight.shape, dtype=torch.bfloat16) * 0.02 + ("norm" in name)
    folder.mkdir()
    save_file(stored, folder / "model.safetensors", {"format": "pt"})
    settings = config.to_dict() | {"dtype": "bfloat16", "architectures": [type(empty).__name__]}
    (folder / "config.json").write_text(
        json.dumps(settings | ({"quantization_config": stated} if stated else {}))
    )
    words = Tokenizer(models.WordLevel({str(token): token for token in range(VOCABULARY)}, "0"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    return (folder / "model.safetensors").stat().st_size


def resident_bytes() -> int:
    gc.collect()
    settle_memory()
    found = re.search(r"VmRSS:\s*(\d+) kB", Path("/proc/self/status").read_text())
    assert found
    return int(found[1]) * 1024


def start(folder: Path, cache_tokens: int) -> Engine:
    options = EngineOptions(
        str(folder), device="cpu", dtype="bfloat16", max_model_len=128, cache_tokens=cache_tokens
    )
    return Engine.load(options)


def seconds(engine: Engine, rows: int, length: int, new_tokens: int) -> float:
    prompts = torch.randint(VOCABULARY, (rows, length)).tolist()
    began = time.perf_counter()
    engine.run([Request(tuple(ids), Sampling(new_tokens, temperature=1, seed=ids[0])) for ids in prompts])
    return time.perf_counter() - began


def measure(small: Path, folder: Path, speed: bool) -> dict[str, float]:
    transformers.logging.disable_progress_bar()
    seconds(start(small, 256), 2, 16, 2)
    before = resident_bytes()
    engine = start(folder, 4096 if speed else 256)
    seconds(engine, 2, 16, 2)
    if not speed:
        return {"resident MB": (resident_bytes() - before) / 1e6}
    return {
        "prompt tokens/s": 512 / min(seconds(engine, 8, 64, 1) for _ in range(2)),
        **{
            f"new tokens/s at {rows}": 6 * rows / min(seconds(engine, rows, 1, 6) for _ in range(2))
            for rows in (1, 64)
        },
    }


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--speed", action="store_true", help="time it, in place of weighing it")
    arguments, missed = parser.parse_args(), False
    for name in arguments.only:
        shape, repeats, form = CASES[name]
        config, small = SHAPES[shape].config(repeats), SHAPES[shape].config(1)
        config.vocab_size = small.vocab_size = VOCABULARY
        small.hidden_size = small.intermediate_size = small.moe_intermediate_size = 128
        with tempfile.TemporaryDirectory() as home:
            write(Path(home, "small"), small, form)
            size = write(Path(home, "whole"), config, form) / 1e6
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                figures = process.submit(
                    measure, Path(home, "small"), Path(home, "whole"), arguments.speed
                ).result()
        if not arguments.speed:
            figures |= {"checkpoint MB": size, "ratio": figures["resident MB"] / size}
            missed |= form != "plain" and figures["ratio"] > LIMIT
        print(name, *(f"{key} {value:.4g}" for key, value in figures.items()), sep="; ", flush=True)
    sys.exit(f"a checkpoint takes more than {LIMIT} times its size" if missed else 0)


if __name__ == "__main__":
    main()
