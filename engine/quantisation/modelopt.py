"""FP8 as NVIDIA's Model Optimizer exports it."""

from functools import partial

from . import fp8
from .scheme import Scheme, Settings, Unsupported, group_size

_BY_TENSOR, _BY_ROW, _BY_BLOCK = "FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO"


def read(settings: Settings) -> Scheme:
    settings = settings.get("quantization", settings)  # as hf_quant_config.json has it
    layers = list((settings.get("quantized_layers") or {}).values())
    parts = layers if settings.get("quant_algo") == "MIXED_PRECISION" and layers else [settings]
    algorithms = {str(part.get("quant_algo")).upper() for part in parts}
    if others := algorithms - {_BY_TENSOR, _BY_ROW, _BY_BLOCK}:
        raise Unsupported(f"ModelOpt's {' and '.join(sorted(others))} quantisation")
    sides = sorted(
        {group_size(p.get("group_size")) or 128 for p in parts if p["quant_algo"].upper() == _BY_BLOCK}
    )
    blocks = [*[fp8.TENSOR] * (_BY_TENSOR in algorithms), *[fp8.ROW] * (_BY_ROW in algorithms)]
    blocks += [(side, side) for side in sides]
    take = partial(fp8.take, blocks=blocks, rounds_inputs=not sides)
    return Scheme("ModelOpt's FP8", take, scaled=not sides)
