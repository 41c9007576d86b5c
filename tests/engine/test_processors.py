"""The C++ products and attention, as each kind of processor gets them. Instructions that this one may lack
have stand-ins, which show the layouts and the order of sums to be right, but say nothing of speed."""

import platform
import subprocess
from importlib import import_module
from pathlib import Path

import pytest
import torch
from batchyard.engine.backends.packing import pack_whole
from batchyard.engine.cache.layout import Layout
from batchyard.engine.cache.specs import Paged
from batchyard.engine.kernels import cpu, twins
from batchyard.engine.kernels.cpu import compiler
from batchyard.engine.kernels.interface import Attention, Gate
from batchyard.engine.kernels.low_rank import Term
from batchyard.engine.requests import Request
from support.quantised import FORMS, weight_of

products = import_module("batchyard.engine.kernels.cpu.linear")

STAND_INS = Path(__file__).parents[1] / "support" / "intrinsics"
DOTS = ("-march=x86-64", f"-I{STAND_INS}", "-D__AVX512F__", "-D__AVX512BF16__", "-D__AVX512VNNI__")
PROCESSORS = {
    "this one": compiler._TARGET,
    "AVX2": ("-march=haswell",),
    "no extensions": ("-march=x86-64",),
    "AVX-512 dot products": DOTS,
    "AMX": (*DOTS, "-D__AMX_BF16__", "-D__AMX_INT8__"),
}
ON_X86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="compiles for x86")
INT8 = cpu.Arithmetic(quantize="int8")


@pytest.fixture
def processor(request, monkeypatch):
    def forget():
        compiler.kernel.cache_clear()
        compiler._library.cache_clear()

    if request.param != "this one":
        monkeypatch.setattr(compiler, "_TARGET", PROCESSORS[request.param])
        monkeypatch.setattr(products, "_may_use_amx", lambda: request.param == "AMX")
    if "-D__AVX512F__" in compiler._TARGET:  # which is slow to optimise for narrower registers
        monkeypatch.setattr(compiler, "_FLAGS", (*compiler._FLAGS, "-O0"))
    torch.manual_seed(0)
    forget()
    yield
    forget()


def on(*cases):
    marked = [pytest.param(*case, marks=[ON_X86] * (case[0] != "this one"), id=str(case)) for case in cases]
    return pytest.mark.parametrize(("processor", "dtype"), marked, indirect=["processor"])


def layers(dtype):
    for rows, depth, width in [(1, 4, 2), (7, 36, 150), (45, 37, 32), (131, 2000, 80)]:
        for after in (None, "gelu", Gate("silu")):
            x, weight, bias = (
                torch.randn(rows, depth),
                torch.randn(width, depth) / depth**0.5,
                torch.randn(width),
            )
            yield x.to(dtype), weight.to(dtype), bias.to(dtype) if after else None, after


def exactly(x, weight, bias, after):
    return twins.linear(weight.float(), None if bias is None else bias.float(), after)(x.float())


def assert_rows_are_their_own(product, x):
    assert torch.equal(
        product(x), torch.cat([product(part) for part in x.tensor_split([1, 3, 20]) if len(part)])
    )


@on(
    *(("this one", dtype) for dtype in (torch.float32, torch.bfloat16, torch.float16)),
    *((name, torch.float32) for name in ("AVX2", "no extensions")),
    *((name, torch.bfloat16) for name in ("AVX2", "AVX-512 dot products", "AMX")),
)
def test_a_packed_product_equals_the_plain_one(processor, dtype):
    for x, *layer in layers(dtype):
        product = cpu.linear(*layer)
        gated = isinstance(layer[2], Gate) and dtype == torch.float32  # which multiplies two sums' errors
        margins = {"atol": 2e-5, "rtol": 2e-5} if gated else {}
        torch.testing.assert_close(product(x[None])[0], exactly(x, *layer).to(dtype), **margins)
        assert_rows_are_their_own(product, x)


@on(
    ("AVX2", torch.float32),
    ("no extensions", torch.float32),
    ("AVX2", torch.bfloat16),
    ("AMX", torch.bfloat16),
)
def test_a_quantised_product_has_the_bits_of_the_plain_one(processor, dtype):
    for form in FORMS:
        x, weight = torch.randn(3, 330).to(dtype), weight_of(form, (70, 330), dtype)
        assert torch.equal(cpu.linear(weight, None)(x), cpu.linear(weight.multiplied_out(), None)(x))


@on(*((name, torch.float32) for name in PROCESSORS), ("this one", torch.bfloat16))
def test_an_int8_product_is_off_by_no_more_than_its_rounding(processor, dtype):
    for x, *layer in layers(dtype):
        product, expected = cpu.linear(*layer, INT8), exactly(x, *layer)
        assert (product(x) - expected).norm() < 0.03 * expected.norm()
        assert_rows_are_their_own(product, x)

    extremes = torch.tensor([[1.0] * 64, [-1.0] * 64, [0.0] * 64], dtype=dtype)  # which would fill 16 bits
    product = cpu.linear(extremes, None, None, INT8)
    torch.testing.assert_close(product(extremes), extremes @ extremes.T)
    extremes[0, 5], extremes[1, 60] = torch.nan, torch.inf
    assert product(extremes).isnan().all(1).tolist() == [True, True, False]


@on(("AVX2", torch.float32), ("no extensions", torch.float32), ("AVX-512 dot products", torch.bfloat16))
def test_attention_equals_the_plain_one_whatever_its_tiles(processor, dtype):
    queries, keys, values = torch.randn(1 + 7 + 150, 8, 40).to(dtype).split([4, 2, 2], 1)
    requests, kind = [Request((0,) * length) for length in (1, 7, 150)], Paged(4, 2, 40)
    tiling = cpu.tiling(4, 2, 40, dtype)
    for how in (Attention(0.2, causal=True, window=71), Attention(0.2, causal=False)):
        outputs = []
        for cut in (tiling, type(tiling)(1, 1, 0)):
            (batch,) = pack_whole(requests, Layout([kind], 8, 1000, dtype), {kind: cut})
            outputs.append(cpu.attend(queries, keys, values, batch, how))
        margin = 2e-5 if dtype == torch.float32 else 2e-2
        expected = twins.attend(queries, keys, values, batch, how)
        torch.testing.assert_close(outputs[0], expected, atol=margin, rtol=margin)
        assert torch.equal(*outputs)


@ON_X86
@pytest.mark.parametrize(
    ("source", "flags", "instruction"),
    [
        ("linear.cpp", "-march=sapphirerapids -DELEMENT=1 -DTILES=1 -DBYTES=0", "tdpbf16ps"),
        ("linear.cpp", "-march=sapphirerapids -DELEMENT=1 -DTILES=1 -DBYTES=1", "tdpbusd"),
        ("linear.cpp", "-march=alderlake -DELEMENT=0 -DBYTES=1", "vpdpbusd"),
        ("attention.cpp", "-march=cooperlake -DELEMENT=1 -DSIZE=64", "vdpbf16ps"),
    ],
)
def test_the_real_instructions_compile(source, flags, instruction):
    command = ["c++", *compiler._FLAGS, *flags.split(), "-S", "-o-", compiler._SOURCES / source]
    assert instruction in subprocess.run(command, capture_output=True, text=True, check=True).stdout


def test_onednns_products_equal_the_plain_ones():
    """They are private to torch, so a new torch may break them."""
    for x, *layer in layers(torch.float32):
        torch.testing.assert_close(products.pack_onednn(*layer)(x), exactly(x, *layer))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_steady_activations_equal_torchs(dtype):
    x = torch.linspace(-100, 100, 3 * 1001).view(3, -1).T.to(dtype)
    for theirs, ours in cpu.STEADY.items():
        for how in [{}, {"approximate": "tanh"}] if theirs is torch.nn.functional.gelu else [{}]:
            torch.testing.assert_close(ours(x, **how), theirs(x, **how))


@on(("AVX2", torch.bfloat16))
def test_adapters_terms_equal_the_plain_ones(processor, dtype):
    terms = [[], [Term(torch.randn(9, 37).to(dtype) / 6, torch.randn(21, 9).to(dtype) / 3, 2)]]
    out, x, adapters = (
        torch.randn(40, 24).to(dtype),
        torch.randn(40, 37).to(dtype),
        torch.arange(40).int() % 2,
    )
    ours, theirs = (kernels.low_rank(terms, "gelu")(out.clone(), x, adapters) for kernels in (cpu, twins))
    torch.testing.assert_close(ours, theirs, atol=0.05, rtol=0.02)
