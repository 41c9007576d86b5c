"""Loads a checkpoint's weights with transformers: none may be missing, and none that matters left over."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import transformers
from safetensors import safe_open
from torch import nn
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
)
from transformers.quantizers.auto import AUTO_QUANTIZATION_CONFIG_MAPPING

from ..model_info import Dtype, ModelError
from .files import ModelFiles
from .leftovers import check_leftovers
from .recipe import CLASSIFICATION, FEATURES, IMAGE_TEXT, Recipe
from .transformer import explained

# Where other tools declare a quantisation. transformers reads none of these, and would drop the scales.
_QUANTISATION_FILES = ("hf_quant_config.json", "quantize_config.json", "quant_config.json")


def load_weights(files: ModelFiles, config: Any, recipe: Recipe, dtype: Dtype, ignored: Sequence[str]) -> Any:
    """Plain transformers' model. Stored weights that match a pattern in `ignored` may stay unused."""
    _check_quantisation(files, config)
    softcapped = getattr(config.get_text_config(), "attn_logit_softcapping", None)  # which only eager applies
    with explained(files):
        model, report = _auto_class(recipe.task, config).from_pretrained(
            files.name,
            config=config,
            dtype=getattr(torch, dtype),
            attn_implementation="eager" if softcapped else None,
            ignore_mismatched_sizes=True,  # so that we can name them
            output_loading_info=True,
            **files.source,
        )
    _check_complete(files, config, recipe, report)
    check_leftovers(files.name, model, config, report["unexpected_keys"], ignored)
    if recipe.label_ids:
        _keep_labels(files, model, recipe.label_ids)
    return model.eval().requires_grad_(False)


def count_bytes(files: ModelFiles, config: Any, recipe: Recipe, dtype: Dtype | None) -> int:
    """What the weights will take, from the configuration alone. Without `dtype`, in the checkpoint's type."""
    with explained(files), torch.device("meta"):
        model = _auto_class(recipe.task, config).from_config(
            config, dtype=dtype or stated_dtype(config), trust_remote_code=files.source["trust_remote_code"]
        )
    return sum(weight.nbytes for weight in model.parameters())


def stated_dtype(config: Any) -> torch.dtype | None:
    dtype: torch.dtype | None = config.dtype or config.get_text_config().dtype
    return dtype


def stored_dtype(files: ModelFiles) -> torch.dtype | None:
    """That of the first weight, which transformers takes where the configuration states none."""
    shards = files.read_json("model.safetensors.index.json").get("weight_map", {}).values()
    if not (path := files.find(min(shards, default="model.safetensors"))):
        return None
    floats = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}
    with explained(files), safe_open(path, "pt") as stored:
        types = (stored.get_slice(name).get_dtype() for name in stored.offset_keys())
        return next((floats[name] for name in types if name in floats), None)


def _auto_class(task: str, config: Any) -> Any:
    if task == CLASSIFICATION:
        return transformers.AutoModelForSequenceClassification
    if task == FEATURES:
        return transformers.AutoModelForTextEncoding if config.is_encoder_decoder else transformers.AutoModel
    if task == IMAGE_TEXT:
        return transformers.AutoModelForImageTextToText
    if config.is_encoder_decoder:
        return transformers.AutoModelForSeq2SeqLM
    name = config.model_type
    if name in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES and name not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def _check_complete(files: ModelFiles, config: Any, recipe: Recipe, report: Mapping[str, Any]) -> None:
    """transformers fills the gaps with random numbers."""
    if report["mismatched_keys"]:
        name, stored, expected = min(report["mismatched_keys"])
        raise ModelError(
            f"{files.name}: {name} has the shape {[*stored]}, but config.json says {[*expected]}"
        )
    unread_pooler = recipe.task == FEATURES and recipe.pooler and recipe.pooler.modes
    if missing := sorted(name for name in report["missing_keys"] if not (unread_pooler and "pooler" in name)):
        message = f"{files.name} is no {recipe.kind} model: it has no weights for {', '.join(missing[:3])}"
        if recipe.task == CLASSIFICATION and "ForCausalLM" in str(config.architectures):
            message += "; to score by yes and no, give a --chat-template with the roles query and document"
        raise ModelError(message)


def _check_quantisation(files: ModelFiles, config: Any) -> None:
    remedy = "serve the checkpoint that it was made from, or one in a format that transformers loads"
    stated = getattr(config, "quantization_config", None) or getattr(
        config.get_text_config(), "quantization_config", None
    )
    if stated:
        method = stated.get("quant_method")
        if method and method != "bitsandbytes" and method not in AUTO_QUANTIZATION_CONFIG_MAPPING:
            raise files.refusal(f"the quant_method {method} of its quantization_config", remedy)
        return
    for name in _QUANTISATION_FILES:
        if settings := files.read_json(name):
            scheme = settings.get("quantization", {}).get("quant_algo")
            if scheme or "quantization" not in settings:
                raise files.refusal(f"the {scheme + ' ' if scheme else ''}quantisation in {name}", remedy)


def _keep_labels(files: ModelFiles, model: Any, ids: Sequence[int]) -> None:
    """Cuts the language head down to these tokens, in float32: a score is a gap between large logits."""
    whole = model.get_output_embeddings()
    if type(whole) is not nn.Linear or not all(0 <= token < whole.out_features for token in ids):
        raise files.refusal(f"the logits of the tokens {list(ids)} for its LogitScore")
    head = nn.Linear(whole.in_features, len(ids), bias=whole.bias is not None)
    head.load_state_dict({name: weight[list(ids)] for name, weight in whole.state_dict().items()})
    head.register_forward_pre_hook(lambda _, inputs: inputs[0].float())
    model.set_output_embeddings(head)
