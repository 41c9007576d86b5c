"""What a model's generation settings say of where an answer ends and how it is drawn."""

import logging
from typing import Any

from ..model_info import EngineOptions
from .files import ModelFiles

log = logging.getLogger(__name__)

_SAMPLING_DEFAULTS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
_SEARCHES: dict[str, object] = {  # ways to search that we lack, each with the value that does nothing
    "num_beams": 1,
    "penalty_alpha": 0,
    "guidance_scale": 1,
    "dola_layers": None,
    "force_words_ids": [],
    "constraints": [],
    "token_healing": False,
}


def read_facts(files: ModelFiles, config: Any, tokenizer: Any, options: EngineOptions) -> dict[str, Any]:
    """Fields of `ModelInfo`."""
    # Older checkpoints keep these in config.json, and transformers still reads them there.
    own = "generation_config.json"
    settings = files.read_json(own if files.find(own) else "config.json")
    ends = settings.get("eos_token_id", getattr(config.get_text_config(), "eos_token_id", None))
    defaults = {name: settings[name] for name in _SAMPLING_DEFAULTS if settings.get(name) is not None}
    if settings.get("do_sample") is False:
        defaults["temperature"] = 0.0
    return {
        "stop_token_ids": sorted({*_listed(ends), *_listed(tokenizer.eos_token_id), *options.stop_token_ids}),
        "stop_texts": _listed(settings.get("stop_strings")),
        "sampling_defaults": defaults,
        "unapplied": _unapplied(files, settings),
    }


def _listed(value: Any) -> list[Any]:
    return [item for item in (value if isinstance(value, list) else [value]) if item not in (None, "")]


def _unapplied(files: ModelFiles, settings: dict[str, Any]) -> list[str]:
    names = [name for name, neutral in _SEARCHES.items() if settings.get(name) not in (None, neutral)]
    if "ngram_len" in (settings.get("watermarking_config") or {}):  # SynthID, which keeps a batch's state
        names.append("watermarking_config")
    if files.source["trust_remote_code"] and files.find("custom_generate/generate.py"):
        names.append("custom_generate")
    if names:
        log.warning("%s sets %s, which batchyard does not apply", files.name, ", ".join(names))
    return names
