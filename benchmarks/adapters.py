"""The engine's rate with eight LoRA adapters mixed in every batch, beside that of their base alone.

python benchmarks/adapters.py --data DIR [chat embed reward] [--rank 16] [--dtype bfloat16] [--repeats 3]
"""

import argparse
import statistics
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import peft
import torch
import transformers
from batchyard.engine.engine import Engine
from batchyard.engine.model_info import EngineOptions
from batchyard.engine.requests import Failed, Request, Sampling
from workloads import Workload, build

_CLASSES = {
    "generation": (transformers.AutoModelForCausalLM, "CAUSAL_LM"),
    "embedding": (transformers.AutoModel, "FEATURE_EXTRACTION"),
    "reward": (transformers.AutoModelForSequenceClassification, "SEQ_CLS"),
}


def seeded_adapters(work: Workload, count: int, rank: int, folder: Path) -> tuple[tuple[str, str], ...]:
    """On every linear layer, as peft saves them."""
    auto, task = _CLASSES[work.kind]
    settings = peft.LoraConfig(task_type=task, r=rank, lora_alpha=2 * rank, target_modules="all-linear")
    model = peft.get_peft_model(auto.from_pretrained(work.model, dtype=torch.float32), settings)
    for number in range(count):
        torch.manual_seed(number)
        for name, weight in model.named_parameters():
            if "lora_" in name:
                torch.nn.init.normal_(weight, std=0.01)
        model.save_pretrained(folder / str(number))
    return tuple((str(number), str(folder / str(number))) for number in range(count))


def requests_of(work: Workload, tokenizer: Any, max_tokens: int) -> list[Request]:
    """No token ends an answer, so that every side generates as many."""
    if work.kind == "embedding":
        return [Request(tuple(ids)) for ids in tokenizer(work.rows, truncation=True).input_ids]
    sampling = Sampling(max_tokens, temperature=0) if work.kind == "generation" else None
    rows = tokenizer.apply_chat_template(work.rows, add_generation_prompt=bool(sampling), return_dict=False)
    return [Request(tuple(ids), sampling) for ids in rows]


def seconds_for(engine: Engine, requests: list[Request], scope: str) -> float:
    """Neighbours in the engine's order go to different adapters. A new scope starts from an empty cache."""
    names: list[str | None] = [*engine.adapters] or [None]
    ordered = enumerate(sorted(requests, key=lambda request: request.token_ids))
    dealt = [replace(request, adapter=names[row % len(names)], scope=scope) for row, request in ordered]
    start = time.perf_counter()
    results = engine.run(dealt)
    assert not any(isinstance(result, Failed) for result in results)
    return time.perf_counter() - start


def compare(name: str, arguments: argparse.Namespace, scratch: Path) -> None:
    work = build(name, arguments.data, arguments.dtype, scratch)
    options = EngineOptions(work.model, dtype=arguments.dtype, device=arguments.device)
    lora = seeded_adapters(work, arguments.adapters, arguments.rank, scratch / name)
    engines = {"base": Engine.load(options), "mixed": Engine.load(replace(options, lora=lora))}
    requests = requests_of(work, engines["base"].tokenizer, arguments.max_tokens or work.max_tokens)
    times: dict[str, list[float]] = {side: [] for side in engines}
    for engine in engines.values():
        seconds_for(engine, [replace(one, sampling=_short(one)) for one in requests[:16]], "warm-up")
    for turn in range(arguments.repeats):
        for side, engine in engines.items():
            times[side].append(seconds_for(engine, requests, str(turn)))
            print(f"{name}, {side}: {times[side][-1]:.2f} s", flush=True)
    base, mixed = map(statistics.median, times.values())
    print(f"{name}: base {base:.2f} s, mixed {mixed:.2f} s, {base / mixed:.1%} of the rate")


def _short(request: Request) -> Sampling | None:
    return request.sampling and replace(request.sampling, max_tokens=4)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("workloads", nargs="*", default=["chat", "embed", "reward"], help="as in cpu.py")
    parser.add_argument("--data", type=Path, required=True, help="the folder of cpu.py's data sets")
    parser.add_argument("--adapters", type=int, default=8)
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--device")
    parser.add_argument("--max-tokens", type=int, help="in place of the workload's own")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        for name in arguments.workloads:
            compare(name, arguments, Path(scratch))


if __name__ == "__main__":
    main()
