"""Compiles every Triton kernel for one architecture, with no GPU. Prints each one's shared memory as JSON.

The kernels are reached through their own launchers, so they get the constants that they get in use.
"""

import json
import sys

import torch
import triton
from batchyard.engine.kernels import gpu
from batchyard.engine.kernels.interface import Attention, Batch, Choosing, LayerCache, Norm
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import JITFunction, mangle_type

built = []


def compile_instead(kernel, *args, grid, warmup, **constants):
    options = {name: constants.pop(name) for name in ("num_warps", "num_stages") if name in constants}
    given = dict(zip(kernel.arg_names, args, strict=False))
    constants |= {name: None for name, value in given.items() if value is None}
    signature = {
        name: "constexpr" if name in constants else mangle_type(given[name]) for name in kernel.arg_names
    }
    aligned = [
        i
        for i, value in enumerate(args)
        if torch.is_tensor(value) or (type(value) is int and value % 16 == 0)
    ]
    source = ASTSource(kernel, signature, constants, {(i,): [["tt.divisibility", 16]] for i in aligned})
    compiled = triton.compile(source, GPUTarget("cuda", int(sys.argv[1]), 32), options)
    built.append(
        {"name": kernel.__name__, "bytes": len(compiled.asm["cubin"]), "shared": compiled.metadata.shared}
    )


def launch_all():
    def half(*shape):
        return torch.zeros(shape, dtype=torch.bfloat16)

    integers, norm = torch.zeros(4, dtype=torch.int32), Norm(torch.zeros(128), 1e-6)
    cache = LayerCache(half(4, 8, 16, 128), half(4, 8, 16, 128))
    batch = Batch(*[integers] * len(Batch._fields))
    gpu.normalize(half(4, 4096), norm, half(4, 4096))
    gpu.normalize(half(4, 768), norm._replace(bias=norm.weight))
    gpu.rotate(half(4, 40, 128), 32, integers, torch.zeros(4, 128), (norm, norm))
    gpu.gate(half(4, 24576), "silu")
    gpu.store(half(4, 8, 128), half(4, 8, 128), cache, integers)
    gpu.attend(half(4, 32, 128), *cache, batch, Attention(1.0, causal=True))
    encoder = batch._replace(narrow_tiles=integers[:0], parts=integers[:0])
    gpu.attend(*[half(4, 12, 64)] * 3, encoder, Attention(1.0, causal=False, window=65, softcap=50.0))
    gpu.choose(half(4, 151936), Choosing(torch.zeros(4, 4), integers.long()))


if __name__ == "__main__":
    JITFunction.run = compile_instead
    launch_all()
    print(json.dumps(built))
