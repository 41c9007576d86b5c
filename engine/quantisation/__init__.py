"""Reads the quantisation that a model's files declare. A scheme is one file, and one entry in the table."""

from collections.abc import Callable
from typing import Any, Protocol

from ..model_info import ModelError
from . import awq, compressed_tensors, fp8, gptq, modelopt, mxfp4
from .scheme import Scheme, Settings, Unsupported

__all__ = ["Scheme", "read_scheme"]

_SCHEMES: dict[str, Callable[[Settings], Scheme]] = {  # by quant_method
    "fp8": fp8.read,
    "modelopt": modelopt.read,
    "compressed-tensors": compressed_tensors.read,
    "mxfp4": mxfp4.read,
    "awq": awq.read,
    "gptq": gptq.read,
}
# Where some tools declare theirs, in place of config.json or beside it.
_FILES = {"hf_quant_config.json": "modelopt", "quantize_config.json": "gptq", "quant_config.json": "awq"}
_REMEDY = "serve the checkpoint that it was made from, or one in FP8, MXFP4 or 4-bit groups"


class Files(Protocol):
    def read_json(self, name: str) -> Any: ...

    def refusal(self, what: str, remedy: str | None = None) -> ModelError: ...


def read_scheme(files: Files, config: Any) -> Scheme | None:
    """None if the checkpoint is not quantised. It downloads no weights."""
    if not (settings := _declared(files, config)):
        return None
    method = str(settings.get("quant_method") or "bitsandbytes" * ("load_in_8bit" in settings) or "unnamed")
    try:
        if method.lower() not in _SCHEMES:
            raise Unsupported(f"the quant_method {method}")
        return _SCHEMES[method.lower()](settings)
    except Unsupported as what:
        raise files.refusal(str(what), _REMEDY) from None
    except (AttributeError, TypeError) as error:  # a list where an object belongs, or the like
        raise files.refusal(f"{method} quantisation whose settings are malformed ({error})") from error


def _declared(files: Files, config: Any) -> Settings:
    places = (getattr(part, "quantization_config", None) for part in (config, config.get_text_config()))
    stated: Settings = next(filter(None, places), {})
    for name, method in _FILES.items():
        if stated.get("quant_method", method) == method and (settings := files.read_json(name)):
            if not stated and not settings.get("quantization", {"quant_algo": True}).get("quant_algo"):
                continue  # ModelOpt writes its file for a plain model too
            return {"quant_method": method, **settings, **stated}
    return stated
