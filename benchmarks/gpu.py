"""Times the engine on a GPU against the roofline and its peers, and checks the kernels and parity there.

    python benchmarks/gpu.py [--minutes 10] [--skip-tests] [--skip-peers] [--only 8B BERT kernels ...]

The most important parts come first, and it names those that had no time. It needs only torch, triton,
transformers, sentence-transformers and pytest, and no network. Each model has its own process, and is timed
after a warm-up on other prompts; model load is left out.
"""

import argparse
import os
import statistics
import subprocess
import sys
import time
from importlib.util import find_spec

import bare
import numpy as np
import torch
import transformers
from gpu_deadlines import Part, apart, follow
from gpu_engine import Timing, time_engine
from gpu_peers import time_peer
from gpu_workloads import WORKLOADS, Ceilings
from shapes import SHAPES

_KERNEL_TESTS = [f"tests/engine/test_{name}.py" for name in ("kernels", "triton_bits")]
TESTS = {
    "kernels": _KERNEL_TESTS,
    "parity": ["tests/engine", *(f"--ignore={name}" for name in _KERNEL_TESTS)],
}
PLAN = [
    Part("engine", ["8B", "8B-long", "8B-short", "8B-sampled", "8B-prefix"], 110),
    Part("engine", ["8B-reproducible", "8B-long-reproducible"], 110),
    Part("engine", ["0.6B", "0.6B-sampled", "0.6B-prompts", "0.6B-penalties"], 65),
    Part("engine", ["experts"], 50),
    Part("engine", ["hybrid"], 55),
    Part("engine", ["BERT"], 25),
    Part("engine", ["gemma4"], 55),
    Part("engine", ["gpt-oss"], 50),
    Part("engine", ["nemotron"], 50),
    # The parts above are meant to fit in ten minutes. Each checks its own kernels and answers as it starts.
    Part("tests", ["kernels"], 90),
    Part("tests", ["parity"], 240),
    Part("engine", ["hybrid-reproducible"], 75),
    Part("engine", ["BERT-reproducible"], 35),
    Part("engine", ["BERT-float32"], 25),
    Part("engine", ["8B-unshared"], 40),
    Part("peer", ["BERT"], 35),
    *(Part("peer", [name], 75) for name in ("8B-short", "0.6B", "8B")),
]


def run_tests(name: str, deadline: float) -> None:
    options = ["-q", "--tb=short", "-m", "gpu", "--confcutdir", "tests/engine"]
    subprocess.run(
        [
            sys.executable,
            "-m",
            "pytest",
            *options,
            *(["-n", "8"] if find_spec("xdist") else []),
            *TESTS[name],
        ],
        cwd=bare.ROOT,
        env=os.environ | {"OMP_NUM_THREADS": "2"},
        timeout=deadline - time.monotonic(),
        check=True,
    )


def comparison(name: str, ours: Timing, theirs: Timing, alike: bool = True) -> str:
    """With workload `name`, whose timing is `ours`. If they are `alike`, the answers have to agree."""
    if theirs.outputs is None:
        return f"stopped unfinished after {theirs.seconds:.0f} s"
    took = f"{theirs.seconds / ours.seconds:.2f} times as long as {name}"
    if not alike:
        return took
    if isinstance(ours.outputs[0], np.ndarray):
        cosines = torch.cosine_similarity(*(torch.tensor(np.array(side.outputs)) for side in (ours, theirs)))
        agreement = f"least cosine {cosines.min():.4f}"
        assert cosines.min() > 0.99, agreement
    else:  # random weights make nearly every token a near-tie, so later tokens say little
        same = statistics.mean(a[0] == b[0] for a, b in zip(ours.outputs, theirs.outputs, strict=True))
        agreement = f"{same:.0%} of first tokens agree"
        assert same > 0.5 or len(ours.outputs) < 32, agreement
    return f"{took}; {agreement}"


def summary(name: str, ours: Timing, ceilings: Ceilings) -> str:
    work, least = WORKLOADS[name], ceilings.roofline_seconds(WORKLOADS[name])
    unit = "tokens" if work.new_tokens else "rows"
    rate = f"{work.rows * (work.new_tokens or 1) / ours.seconds:,.0f} {unit}/s"
    share = f"{least / ours.seconds:.0%} of bfloat16's roofline, {least:.2f} s"
    layers = SHAPES[work.shape].config().num_hidden_layers
    return f"{name} ({layers} layers): {ours.seconds:.2f} s, {rate}, {share}, {ours.peak_gib:.0f} GiB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--skip-tests", action="store_true")
    parser.add_argument("--skip-peers", action="store_true")
    parser.add_argument("--only", nargs="*", choices=[*WORKLOADS, *TESTS], default=[*WORKLOADS, *TESTS])
    flags = parser.parse_args()
    deadline = time.monotonic() + 60 * flags.minutes - 20  # starting and stopping take the rest
    if not torch.cuda.is_available():
        sys.exit("this needs a CUDA device")
    sys.stdout.reconfigure(line_buffering=True)
    ceilings = Ceilings.measure()
    torch.cuda.empty_cache()
    print(
        f"{torch.cuda.get_device_name()}, torch {torch.__version__}, transformers {transformers.__version__}"
    )
    print(f"{ceilings.flops / 1e12:.0f} TFLOP/s in bfloat16, {ceilings.bytes_per_second / 1e12:.2f} TB/s")
    timings: dict[str, Timing] = {}
    skipped = {"tests": flags.skip_tests, "peer": flags.skip_peers}
    plan = [part._replace(names=[name for name in part.names if name in flags.only]) for part in PLAN]
    plan = [part for part in plan if part.names and not skipped.get(part.kind)]
    failed, left = follow(plan, deadline, lambda part: run_part(part, deadline, ceilings, timings))
    if names := [name for part in left for name in part.names if part.kind == "peer" or name not in timings]:
        print("no time for these, or their peers; raise --minutes, or give --only", *dict.fromkeys(names))
    if failed:
        sys.exit(f"failed: {'; '.join(' '.join([part.kind, *part.names]) for part in failed)}")


def run_part(part: Part, deadline: float, ceilings: Ceilings, timings: dict[str, Timing]) -> None:
    """Prints its results, and adds the engine's to `timings`."""
    first = part.names[0]
    if part.kind == "tests":
        run_tests(first, deadline)
    elif part.kind == "engine":
        for name, timing in apart(deadline, time_engine, part.names):
            timings[name], work = timing, WORKLOADS[name]
            print(summary(name, timing, ceilings))
            if work.against in timings:
                print(
                    "   ", comparison(work.against, timings[work.against], timing, work.sampling == "greedy")
                )
    elif first in timings:
        for peer, timing in apart(deadline, time_peer, first):
            print(f"{peer}: {timing.peak_gib:.0f} GiB, {comparison(first, timings[first], timing)}")


if __name__ == "__main__":
    main()
