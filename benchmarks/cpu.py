"""Times the engine, the whole service and their peers on a CPU, in turn, and checks that their outputs agree.

    python benchmarks/cpu.py --data DIR [chat few-shot moe hybrid embed reward small-jobs] [--vllm PYTHON]

DIR holds gsm8k-test.jsonl and stsb-en-test.csv (docs/performance.md names their sources). Decoding is greedy,
the number type is the same on every side, and model load is left out.
"""

import argparse
import importlib.util
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import psutil
import torch
import transformers
from batchyard.engine.kernels import cpu
from batchyard.engine.loading.devices import default_dtype, usable_cores
from contenders import encode
from scipy.stats import spearmanr
from workloads import PEERS, Workload, build, sts_pairs


class Trial(NamedTuple):
    seconds: float
    outputs: list[Any]
    peak_bytes: int


def vllm_environment(python: Path) -> dict[str, str]:
    """The threads, OpenMP runtime and allocator that vLLM's CPU guide asks for."""
    libraries = [
        *python.parents[1].glob("lib/libiomp5.so"),
        *Path("/usr/lib").glob("*/libtcmalloc_minimal.so.4"),
    ]
    return {
        "PATH": f"{python.parent}{os.pathsep}{os.environ['PATH']}",
        "LD_PRELOAD": ":".join(map(str, libraries)),
        "VLLM_CPU_OMP_THREADS_BIND": ",".join(map(str, sorted(os.sched_getaffinity(0)))),
        "VLLM_CPU_NUM_OF_RESERVED_CPU": "0",
        "VLLM_CPU_KVCACHE_SPACE": "4",
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "VLLM_NO_USAGE_STATS": "1",
    }


class Contender:
    """Its process waits between its turns, so that it imports and compiles only once."""

    def __init__(self, name: str, scratch: Path, vllm: Path | None) -> None:
        python, extra = (vllm, vllm_environment(vllm)) if name == "vllm" and vllm else (sys.executable, {})
        self._name, self._log, self._saved = name, scratch / f"{name}.log", scratch / f"{name}.json"
        script = Path(__file__).with_name("contenders.py")
        with self._log.open("wb") as sink:
            command = [python, script, name, scratch / "workload.json", self._saved]
            self._process = psutil.Popen(
                command, env=os.environ | extra, stdin=subprocess.PIPE, stdout=sink, stderr=sink, bufsize=0
            )

    def take_turn(self) -> Trial:
        self._saved.unlink(missing_ok=True)
        self._process.stdin.write(b"\n")
        peak = 0
        while not self._saved.exists():
            if self._process.poll() is not None:
                sys.exit(f"{self._name} failed:\n{self._log.read_text(errors='replace')[-4000:]}")
            with suppress(psutil.Error):
                family = [self._process, *self._process.children(recursive=True)]
                peak = max(peak, sum(one.memory_info().rss for one in family))
            time.sleep(1)
        return Trial(**json.loads(self._saved.read_bytes()), peak_bytes=peak)

    def close(self) -> None:
        self._process.communicate()


def spearman(work: Workload, vectors: list[Any], data: Path) -> float:
    """Between the cosines of STS's pairs and people's scores."""
    of, pairs = dict(zip(work.rows, np.array(vectors), strict=True)), sts_pairs(data)
    return spearmanr([of[a] @ of[b] for a, b, _ in pairs], [float(score) for *_, score in pairs]).statistic


def agreement(work: Workload, ours: list[Any], theirs: list[Any]) -> str:
    """In half precision a near-tie sends a long answer another way, so only its start is compared."""
    exact = work.dtype == "float32"
    if work.kind == "generation":
        cut = None if exact else 20
        same = sum(a.strip()[:cut] == b.strip()[:cut] for a, b in zip(ours, theirs, strict=True))
        assert same >= (0.9 if exact else 0.6) * len(ours), f"only {same} answers agree"
        return f"{same} of {len(ours)} answers equal"
    gap = np.abs(np.subtract(ours, theirs)).max()
    # On the reward workload, transformers' own bfloat16 scores are up to 14% of the largest from its float32.
    assert gap < (1e-3 if exact else 0.25 * np.abs(ours).max()), f"outputs differ by {gap}"
    return f"largest gap {gap:.0e}"


def matrix_rate(dtype: str) -> float:
    """The best FLOP/s of packed weights, on a product that stays in the cache."""
    layer = cpu.linear(torch.randn(3072, 512, dtype=getattr(torch, dtype)), None)
    x, seconds = torch.randn(144, 512, dtype=getattr(torch, dtype)), []
    for _ in range(300):
        started = time.perf_counter()
        layer(x)
        seconds.append(time.perf_counter() - started)
    return 2 * 144 * 512 * 3072 / min(seconds)


def common_length(ours: list[int], theirs: list[int]) -> int:
    return sum(
        1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], zip(ours, theirs, strict=False))
    )


def least_flops(work: Workload, outputs: list[Any]) -> tuple[float, int]:
    """Of the linear layers alone, with each shared prefix computed once; and the tokens generated."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(work.model)
    with torch.device("meta"):
        body = transformers.AutoModel.from_config(transformers.AutoConfig.from_pretrained(work.model))
    weights = sum(w.numel() for name, w in body.named_parameters() if "layer" in name and w.dim() == 2)
    if experts := [w for name, w in body.named_parameters() if "experts" in name and w.dim() == 3]:
        weights += sum(w[0].numel() for w in experts) * body.config.num_experts_per_tok
    prompts = sorted(encode(tokenizer, work, work.rows))
    tokens = sum(map(len, prompts))
    if work.kind != "embedding":
        tokens -= sum(common_length(*pair) for pair in itertools.pairwise(prompts))
    generated = sum(map(len, tokenizer(outputs).input_ids)) if work.max_tokens else 0
    return 2 * (
        weights * (tokens + generated) + body.get_input_embeddings().weight.numel() * generated
    ), generated


def report(name: str, work: Workload, trials: dict[str, list[Trial]], rate: float, data: Path) -> None:
    outputs = next(iter(trials.values()))[0].outputs
    flops, generated = least_flops(work, outputs)
    medians = {
        contender: statistics.median(trial.seconds for trial in own) for contender, own in trials.items()
    }
    print(
        f"\n{name}: {len(work.rows):,} rows, {generated:,} output tokens; the limit is {flops / rate:.1f} s"
    )
    for contender, seconds in medians.items():
        speed = (
            f"{generated / seconds:,.0f} tokens/s" if generated else f"{len(work.rows) / seconds:,.1f} rows/s"
        )
        peak = max(trial.peak_bytes for trial in trials[contender])
        each = ", ".join(f"{trial.seconds:.1f}" for trial in trials[contender])
        own = trials[contender][0].outputs
        notes = [] if "int8" in contender else [agreement(work, outputs, own)]
        notes += [f"Spearman {spearman(work, own, data):.4f}"] if work.kind == "embedding" else []
        print(
            f"  {contender:24}{seconds:7.1f} s{speed:>16}{seconds / next(iter(medians.values())):6.2f} x"
            f"{flops / rate / seconds:5.0%} of the limit{peak / 1e9:5.1f} GB"
            f"  {', '.join(notes)} ({each} s)",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("workloads", nargs="*", default=list(PEERS))
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--vllm", type=Path, help="the python of an environment that has vLLM")
    parser.add_argument("--dtype", default=default_dtype(torch.bfloat16, torch.device("cpu")))
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--skip", nargs="*", default=[], help="contenders to leave out")
    flags = parser.parse_args()
    skipped = {*flags.skip, *([] if flags.vllm else ["vllm"])}
    skipped |= set() if importlib.util.find_spec("onnxruntime") else {"onnxruntime-int8"}
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    rate = matrix_rate(flags.dtype)
    print(f"{usable_cores()} cores, {flags.dtype}, {rate / 1e9:.0f} GFLOP/s, medians of {flags.repeats}")
    for name in flags.workloads:
        ours = ["service"] if name == "small-jobs" else ["engine", "service"]
        trials: dict[str, list[Trial]] = {one: [] for one in [*ours, *PEERS[name]] if one not in skipped}
        with tempfile.TemporaryDirectory() as folder, ExitStack() as exits:
            work = build(name, flags.data, flags.dtype, Path(folder))
            Path(folder, "workload.json").write_text(json.dumps(work))
            contenders = {
                one: exits.enter_context(closing(Contender(one, Path(folder), flags.vllm))) for one in trials
            }
            for one in list(trials) * flags.repeats:
                trials[one].append(contenders[one].take_turn())
            report(name, work, trials, rate, flags.data)


if __name__ == "__main__":
    main()
