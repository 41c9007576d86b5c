"""Compiles the launches that published models make, with no GPU, and prints the compiler's reports as JSON.

    PYTHONPATH=tests:benchmarks python -m support.compile_kernels 80 90 [--all]

Without --all, one launch stands for those that differ from it only in sizes which change little, and
only one model's are reproducible.
"""

import json
import re
import subprocess
import sys
import tempfile

import torch
import triton
from batchyard.engine.kernels.gpu import TritonKernels, scaled
from batchyard.engine.kernels.gpu.attention_plans import candidates
from batchyard.engine.kernels.interface import Choosing, Experts, Gate
from batchyard.engine.kernels.low_rank import Term
from shapes import SHAPES
from support.dry_run import Driver, DryRun, Launch, recorded_launches
from support.quantised import weight_of

_TELLING = {
    "attention_kernel": ("SIZE", "WIDE", "EXACT"),
    "experts_kernel": ("THEN", "ROWS"),
    "linear_kernel": ("THEN",),
}
_OPTIONS = ("sinks", "bias", "strengths", "zeros", "groups")


def published_launches(names=SHAPES, dtype="bfloat16", reproducible=False):
    kernels = TritonKernels(reproducible)
    with recorded_launches() as launches, torch.inference_mode():
        for name in names:
            DryRun(SHAPES[name].build("meta", dtype, repeats=1), kernels, dtype).warm_up()
        with torch.device("meta"):
            choosing = Choosing(torch.empty(4, 4), torch.empty(4, dtype=torch.int64))
            kernels.choose(torch.empty(4, 151936, dtype=getattr(torch, dtype)), choosing)
            x = torch.empty(4, 4096, dtype=getattr(torch, dtype))
            parts = [(4096, 0), (1024, 4096), (1024, 5120)]  # queries, keys and values
            terms = [[Term(x.new_empty(r, 4096), x.new_empty(n, r), at) for n, at in parts] for r in (8, 64)]
            kernels.low_rank(terms)(x.new_empty(4, 6144), x, torch.empty(4, dtype=torch.int32))
    return list(launches.values())


def quantised_launches(every=False):
    """Of each published form, at the sizes of Qwen3-8B's MLP and of gpt-oss-20b's experts."""
    kernels, half = TritonKernels(), torch.bfloat16
    with recorded_launches() as launches, torch.device("meta"):
        x = torch.empty(5, 4096, dtype=half)
        scaled.linear(weight_of("FP8 by row", (4096, 4096), half), None)(x)
        for form in ["FP8 by block", "4 bits reordered"] + ["FP8 by row", "4 bits with zeros"] * every:
            weight = weight_of(form, (24576, 4096), half)
            kernels.linear(weight, None, Gate("silu"))(x)
        for form, tokens in [("MXFP4", 512)] + [("MXFP4", 5), ("4 bits", 512)] * every:
            up, down = weight_of(form, (32, 5760, 2880), half), weight_of(form, (32, 2880, 2880), half)
            chosen = torch.empty(tokens, 4, dtype=torch.int64)
            kernels.experts(Experts(up, down, Gate("silu")))(
                x.new_empty(tokens, 2880), chosen, chosen.to(half)
            )
    return list(launches.values())


def kind_of(launch):
    name, given = launch.kernel.__name__, launch.arguments
    telling = [f"{key}={given[key]}" for key in _TELLING.get(name, ())]
    telling += [f"{given['NUMBER']}/{given['GROUP']}"] if given.get("NUMBER") else []
    return " ".join([name, *telling, *(key for key in _OPTIONS if given.get(key) is not None)])


def report(launch, architecture):
    triton.runtime.driver.set_active(Driver(architecture))
    compiled = launch.kernel.run(grid=None, warmup=True, **launch.arguments)
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(compiled.asm["cubin"])
        cubin.flush()
        usage = subprocess.check_output(
            [triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name], text=True
        )
        spilled, code = int(re.search(r"STACK:(\d+)", usage)[1]), ""
        if spilled:
            command = [triton.knobs.nvidia.nvdisasm.path, "-c", cubin.name]
            code = subprocess.check_output(command, stderr=subprocess.DEVNULL, text=True)
    layouts = compiled.asm["ttgir"]
    return {
        "kind": kind_of(launch),
        "architecture": architecture,
        "shared": compiled.metadata.shared,
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "spilled": spilled,  # bytes for each thread
        "spills_in_loops": sum(len(re.findall(r"\b(LDL|STL)", loop)) for loop in product_loops(code)),
        "buffers": min(map(int, re.findall(r"local_alloc : \(\) -> \S+<(\d+)x\w+bf16", layouts)), default=0),
        "products": "tt.dot" in compiled.asm["ttir"],
        # A product that misses the tensor cores keeps a blocked layout.
        "plain_products": bool(re.search(r"tt\.dot .*-> tensor<\S+ #blocked", layouts)),
        "tensor_cores": bool(re.search(r"\b(wgmma\.mma_async|mma\.sync)", compiled.asm["ptx"])),
    }


def product_loops(code):
    """The machine code of the innermost loops that use tensor cores."""
    labels = {match[1]: match.start() for match in re.finditer(r"^(\.L_\w+):", code, re.MULTILINE)}
    jumps = [(labels[match[1]], match.end()) for match in re.finditer(r"BRA.*`\((\.L_\w+)\)", code)]
    loops = [(start, end) for start, end in jumps if "MMA" in code[start:end]]
    return [code[a:b] for a, b in loops if not any(a <= start and end < b for start, end in loops)]


def second_choice(launches):
    """What a timer may put in place of the default for prompts, which has one buffer before Hopper."""
    kernel, given = next(
        x for x in launches if kind_of(x) == "attention_kernel SIZE=128 WIDE=True EXACT=False"
    )
    rows, keys, warps, stages = candidates(True, given["GROUP"], 128, torch.bfloat16, False)[1]
    return Launch(kernel, given | {"ROWS": rows, "KEYS": keys, "num_warps": warps, "num_stages": stages})


def misshapen(launches):
    """Launches that the checks have to catch: blocks that are too large, and a product in float32."""
    kernel, given = next(
        launch for launch in launches if kind_of(launch) == "experts_kernel THEN=share ROWS=64"
    )
    wider = {name: given[name].float() for name in ("source", "weights", "out")}
    large = {"ROWS": 128, "COLUMNS": 256, "num_stages": 4}
    return [Launch(kernel, given | large), Launch(kernel, given | wider | {"ROWS": 16, "STEP": 16})]


if __name__ == "__main__":
    launches = published_launches() + quantised_launches("--all" in sys.argv)
    launches += published_launches(SHAPES if "--all" in sys.argv else ["Qwen3-8B"], reproducible=True)
    if "--all" not in sys.argv:
        launches = list({kind_of(launch): launch for launch in launches}.values())
    architectures = [int(word) for word in sys.argv[1:] if word.isdecimal()]
    published = [report(launch, number) for number in architectures for launch in launches]
    second, wrong = report(second_choice(launches), 80), [report(x, 80) for x in misshapen(launches)]
    print(json.dumps({"published": published, "second choice": second, "misshapen": wrong}))
