"""Tiny checkpoints in each quantised format, each with a twin that an outside library multiplied out.

compressed-tensors and transformers write their own formats. compressed-tensors also reads AWQ's.
GPTQ's numbers are rounded, packed and multiplied out by compressed-tensors, and laid out here.
"""

import functools
import json
import re
import shutil
import tempfile
from pathlib import Path
from types import SimpleNamespace

import torch
from batchyard.engine.kernels.quantised import Quantised
from safetensors.torch import load_file, save_file
from support.models import tiny_model
from support.recipes import merge

GROUP = 8  # which divides every width of the tiny models
_PLAIN = re.compile(
    r"embed|lm_head|score|classifier|pooler|router|vis|projector|[._]gate\.|in_proj_[ab]\.|norm"
)
_FP8 = {"type": "float", "num_bits": 8}
_INT4 = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": GROUP}


def _scheme(weights, inputs=None):
    from compressed_tensors.quantization import QuantizationScheme

    return QuantizationScheme(targets=["Linear"], weights=weights, input_activations=inputs)


def _compress(weight, scheme, form):
    """The library's stored tensors for one layer, and its reading of them."""
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization.utils import calculate_qparams

    how, compressor = scheme.weights, BaseCompressor.get_value_from_registry(form)
    sizes = {"tensor": weight.shape, "channel": (1, weight.shape[1]), "group": (1, how.group_size)}
    rows, columns = how.block_structure or sizes[how.strategy]
    padded = torch.nn.functional.pad(weight, (0, -weight.shape[1] % columns, 0, -len(weight) % rows))
    blocks = padded.unflatten(1, (-1, columns)).unflatten(0, (-1, rows))
    scale, zero = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), how)
    if how.strategy == "tensor":
        scale, zero = scale.flatten(), zero.flatten()
    stored = compressor.compress({"weight": weight, "weight_scale": scale, "weight_zero_point": zero}, scheme)
    return stored, compressor.decompress(stored, scheme)["weight"].float()


def _compressed_tensors(form, weights, inputs=None):
    from compressed_tensors.quantization import QuantizationConfig

    scheme = _scheme(weights, inputs)
    config = QuantizationConfig(
        config_groups={"group_0": scheme}, format=form, quantization_status="compressed"
    )

    def write(weight):
        stored, plain = _compress(weight, scheme, form)
        return stored | (
            {"input_scale": torch.ones(1)} if inputs and not inputs.get("dynamic") else {}
        ), plain

    return {"config": {"quantization_config": json.loads(config.model_dump_json())}}, write


def _block_fp8():
    import transformers
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    config = transformers.FineGrainedFP8Config(weight_block_size=(4, GROUP))
    quantizer = SimpleNamespace(quantization_config=config)

    def write(weight):
        stored = Fp8Quantize(quantizer).convert({"layer.weight": [weight]})
        stored = {name.removeprefix("layer."): tensor for name, tensor in stored.items()}
        return stored, Fp8Dequantize(quantizer).convert(stored)["weight"]

    return {"config": {"quantization_config": json.loads(config.to_json_string())}}, write


def _modelopt(algorithm, strategy):
    def write(weight):
        stored, plain = _compress(weight, _scheme(_FP8 | {"strategy": strategy}), "float-quantized")
        return stored | {
            "weight_scale": stored["weight_scale"].squeeze(),
            "input_scale": torch.tensor(1.0),
        }, plain

    stated = {"quant_algo": algorithm, "kv_cache_quant_algo": "FP8", "exclude_modules": ["lm_head"]}
    return {"hf_quant_config": {"producer": {"name": "modelopt"}, "quantization": stated}}, write


def _awq():
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.entrypoints.convert.converters import AutoAWQConverter

    def write(weight):
        rows, columns = weight.shape
        stored = {
            "qweight": torch.randint(-(2**31), 2**31, (columns, rows // 8), dtype=torch.int32),
            "qzeros": torch.randint(-(2**31), 2**31, (columns // GROUP, rows // 8), dtype=torch.int32),
            "scales": (0.01 + 0.02 * torch.rand(columns // GROUP, rows)).half(),
        }
        read = AutoAWQConverter(group_size=GROUP).process(
            {f"l.{name}": part for name, part in stored.items()}
        )
        read = {name[2:]: part.float() if part.is_floating_point() else part for name, part in read.items()}
        compressor = BaseCompressor.get_value_from_registry("pack-quantized")
        return stored, compressor.decompress(read, _scheme(_INT4 | {"symmetric": False}))["weight"]

    stated = {"quant_method": "awq", "bits": 4, "group_size": GROUP, "version": "gemm", "zero_point": True}
    return {"config": {"quantization_config": stated}}, write


def _gptq(reordered, form="gptq"):
    from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32, unpack_from_int32

    def write(weight):
        rows, columns = weight.shape
        places = torch.randperm(columns, generator=torch.Generator().manual_seed(columns))
        places = places if reordered else places.sort().values  # of each column, once sorted by group
        scheme = _scheme(_INT4 | {"symmetric": not reordered})
        stored, plain = _compress(weight[:, places.argsort()], scheme, "pack-quantized")
        numbers = unpack_from_int32(stored["weight_packed"], 4, weight.shape)[:, places]
        middles = pack_to_int32(torch.zeros(rows, columns // GROUP, dtype=torch.int8), 4, packed_dim=0)
        return {
            "qweight": pack_to_int32(numbers, 4).T,
            "qzeros": stored.get("weight_zero_point", middles).T - 0x11111111 * (form == "gptq"),
            "scales": stored["weight_scale"].T,
            "g_idx": (places // GROUP).int(),
            "bias": torch.zeros(rows),  # as AutoGPTQ writes, whether or not the layer has one
        }, plain[:, places]

    stated = {
        "bits": 4,
        "group_size": GROUP,
        "desc_act": reordered,
        "sym": not reordered,
        "checkpoint_format": form,
    }
    return {"quantize_config": stated}, write


def _mxfp4():
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    def write(stack):
        shape = (len(stack), stack.shape[2], stack.shape[1] // 32)
        blocks = torch.randint(256, (*shape, 16), dtype=torch.uint8)
        scales = torch.randint(121, 125, shape, dtype=torch.uint8)
        return {"_blocks": blocks, "_scales": scales}, convert_moe_packed_tensors(blocks, scales).float()

    return {"config": {"quantization_config": {"quant_method": "mxfp4"}}}, write


_floats = functools.partial(_compressed_tensors, "float-quantized")
_integers = functools.partial(_compressed_tensors, "pack-quantized")
_MX = {"type": "float", "num_bits": 4, "strategy": "group", "group_size": 32, "scale_dtype": torch.uint8}
FORMATS = {
    "block FP8": _block_fp8,
    "compressed FP8 by tensor": lambda: _floats(_FP8 | {"strategy": "tensor"}, _FP8),
    "compressed FP8 by row": lambda: _floats(
        _FP8 | {"strategy": "channel"}, _FP8 | {"strategy": "token", "dynamic": True}
    ),
    "compressed FP8 by block": lambda: _floats(_FP8 | {"strategy": "block", "block_structure": [20, 40]}),
    "compressed 4 bits": lambda: _integers(_INT4),
    "compressed 4 bits with zeros": lambda: _integers(_INT4 | {"symmetric": False}),
    "compressed MXFP4": lambda: _compressed_tensors("mxfp4-pack-quantized", _MX | {"zp_dtype": torch.uint8}),
    "ModelOpt by tensor": lambda: _modelopt("FP8", "tensor"),
    "ModelOpt by row": lambda: _modelopt("FP8_PER_CHANNEL_PER_TOKEN", "channel"),
    "AWQ": _awq,
    "GPTQ": lambda: _gptq(False),
    "GPTQ reordered": lambda: _gptq(True),
    "GPTQ v2": lambda: _gptq(True, "gptq_v2"),
    "MXFP4": _mxfp4,
}


@functools.cache
def _home():
    return tempfile.TemporaryDirectory(prefix="batchyard-quantised-")


@functools.cache
def quantised_model(form, family="llama", kind="generation", leaves="^$", **config):
    """The folders of the checkpoint and of its twin. Weights whose names match `leaves` stay plain."""
    config |= {"intermediate_size": 96} if family == "gpt_oss" else {}
    source, home = tiny_model(family, kind, **config), Path(tempfile.mkdtemp(dir=_home().name))
    files, write = FORMATS[form]()
    stored, plain = load_file(source / "model.safetensors"), load_file(source / "model.safetensors")
    torch.manual_seed(0)
    for name, weight in sorted(plain.items()):
        if weight.ndim != (3 if form == "MXFP4" else 2) or name.endswith("bias"):
            continue
        if not (_PLAIN.search(name) or re.search(leaves, name)):
            parts, plain[name] = write(stored.pop(name))
            stored = {name.removesuffix("weight") + end: part for end, part in parts.items()} | stored
    for name, weights in (("quantised", stored), ("plain", plain)):
        shutil.copytree(source, home / name)
        weights = {key: weight.contiguous().clone() for key, weight in weights.items()}
        save_file(weights, home / name / "model.safetensors", {"format": "pt"})
    for stem, changes in files.items():
        merge(home / "quantised" / f"{stem}.json", changes)
    return home / "quantised", home / "plain"


def random_weight(
    shape, number, group, scale_type=torch.float32, dtype=torch.float32, zeros=False, order=False
):
    """Every code occurs, except FP8's NaN."""
    *leading, columns = shape
    group = group or columns
    grid = (*leading, -(-columns // group))
    codes = torch.randint(256, (*leading, columns if number == "e4m3" else columns // 2), dtype=torch.uint8)
    codes.masked_fill_((codes & 127 == 127) & (number == "e4m3"), 1)
    size = columns**-0.5 / (100 if number == "e4m3" else 4)
    scales = size * (0.5 + torch.rand(grid))
    scales = (scales.log2() + 127).to(scale_type) if scale_type == torch.uint8 else scales.to(scale_type)
    groups = (torch.rand(*leading[:-1], columns).argsort(-1) // group).int() if order else None
    offsets = torch.randint(16, grid, dtype=torch.uint8) if zeros else None
    return Quantised(number, codes, scales, group, dtype, offsets, groups)


# The number, group, type of scales, and whether it has zeros and an order, of each way through the kernels.
FORMS = {
    "FP8 by block": ("e4m3", 128, torch.float32, False, False),
    "FP8 by row": ("e4m3", 0, torch.bfloat16, False, False),
    "MXFP4": ("e2m1", 32, torch.uint8, False, False),
    "4 bits": ("uint4", 128, torch.bfloat16, False, False),
    "4 bits with zeros": ("uint4", 32, torch.float16, True, False),
    "4 bits reordered": ("uint4", 128, torch.float16, True, True),
    "odd groups": ("uint4", 6, torch.float32, True, False),
}


def weight_of(form, shape, dtype=torch.float32):
    number, group, scale_type, zeros, order = FORMS[form]
    return random_weight(shape, number, group, scale_type, dtype, zeros, order)
