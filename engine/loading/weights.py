"""Loads a checkpoint's weights with transformers: none may be missing, and none that matters left over."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import transformers
from torch import nn
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
)
from transformers.pytorch_utils import Conv1D

from ..kernels.quantised import dense
from ..model_info import Dtype, ModelError, Quantization
from ..quantisation import Scheme, read_scheme
from ..quantisation.holding import hold, to_round
from .files import ModelFiles
from .keeping import Keep, keeping
from .leftovers import check_leftovers
from .quantised import add_generation_config, as_plain, named, read_unread, report_memory
from .recipe import CLASSIFICATION, FEATURES, IMAGE_TEXT, Recipe
from .transformer import explained
from .weight_files import stored_paths


def load_weights(
    files: ModelFiles,
    config: Any,
    recipe: Recipe,
    dtype: Dtype,
    ignored: Sequence[str],
    keep: Keep | None = None,
    quantize: Quantization | None = None,
) -> Any:
    """Plain transformers' model, some of whose weights may be `Quantised`.

    Stored weights that match a pattern in `ignored` may stay unused.
    """
    scheme = check_quantisation(files, config, quantize)
    softcapped = getattr(config.get_text_config(), "attn_logit_softcapping", None)  # which only eager applies
    arguments = {
        "dtype": getattr(torch, dtype),
        "attn_implementation": "eager" if softcapped else None,
        "ignore_mismatched_sizes": True,  # so that we can name them
        "output_loading_info": True,
    }
    config, is_held, idle = as_plain(config), scheme or quantize == "fp8", list[str]()
    with explained(files):
        if is_held:
            empty = skeleton(files, config, recipe, dtype)
            if scheme and any(isinstance(module, Conv1D) for module in empty.modules()):
                raise files.refusal(f"{scheme.name} quantisation of Conv1D layers")
            stored, idle = read_unread(files, config, scheme)
            model, report = type(empty).from_pretrained(
                None, config=empty.config, state_dict=stored, **arguments
            )
            add_generation_config(files, model)
        else:
            with keeping(keep):
                model, report = _auto_class(recipe.task, config).from_pretrained(
                    files.name, config=config, **arguments, **files.source
                )
    _check_complete(files, config, recipe, report)
    check_leftovers(files.name, model, config, report["unexpected_keys"], [*ignored, *idle])
    if is_held:
        with named(files):
            hold(model, getattr(torch, dtype), quantize == "fp8", keep)
        report_memory(files, config, model)
    if recipe.label_ids:
        keep_labels(files, model, recipe.label_ids)
    return model.eval().requires_grad_(False)


def check_quantisation(files: ModelFiles, config: Any, quantize: Quantization | None) -> Scheme | None:
    """The checkpoint's scheme, if it has one that can be served. It downloads no weights."""
    scheme = read_scheme(files, config)
    if scheme and quantize:
        raise ModelError(f"{files.name} is already quantised ({scheme.name}); leave out --quantize")
    return scheme


def skeleton(files: ModelFiles, config: Any, recipe: Recipe, dtype: Dtype | None) -> Any:
    """The model with no weights, on the meta device. Without `dtype`, in the checkpoint's type."""
    with explained(files), torch.device("meta"):
        return _auto_class(recipe.task, config).from_config(
            as_plain(config),
            dtype=dtype or stated_dtype(config),
            trust_remote_code=files.source["trust_remote_code"],
        )


def count_bytes(
    files: ModelFiles, config: Any, recipe: Recipe, dtype: Dtype | None, quantize: Quantization | None = None
) -> int:
    """What the weights will take. Only a quantised checkpoint of one file is downloaded for this."""
    model = skeleton(files, config, recipe, dtype)
    if read_scheme(files, config):
        stored = files.read_json("model.safetensors.index.json").get("metadata", {}).get("total_size")
        ends = {end.weight for end in (model.get_input_embeddings(), model.get_output_embeddings()) if end}
        wider = sum(weight.nbytes - 2 * weight.numel() for weight in ends)  # which are stored in 16 bits
        return int(stored or sum(path.stat().st_size for path in stored_paths(files, config))) + wider
    smaller = to_round(model) if quantize == "fp8" else set()
    return sum(weight.numel() if weight in smaller else weight.nbytes for weight in model.parameters())


def stated_dtype(config: Any) -> torch.dtype | None:
    dtype: torch.dtype | None = config.dtype or config.get_text_config().dtype
    return dtype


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
    missing = sorted(key for key in report["missing_keys"] if not (recipe.pools_tokens and "pooler" in key))
    if missing:
        message = f"{files.name} is no {recipe.kind} model: it has no weights for {', '.join(missing[:3])}"
        if recipe.task == CLASSIFICATION and "ForCausalLM" in str(config.architectures):
            message += "; to score by yes and no, give a --chat-template with the roles query and document"
        raise ModelError(message)


def keep_labels(files: ModelFiles, model: Any, ids: Sequence[int]) -> None:
    """Cuts the language head down to these tokens, in float32: a score is a gap between large logits."""
    whole = model.get_output_embeddings()
    if type(whole) is not nn.Linear or not all(0 <= token < whole.out_features for token in ids):
        raise files.refusal(f"the logits of the tokens {list(ids)} for its LogitScore")
    head = nn.Linear(whole.in_features, len(ids), bias=whole.bias is not None)
    head.load_state_dict({name: dense(getattr(whole, name)[list(ids)]) for name in head.state_dict()})
    head.register_forward_pre_hook(lambda _, inputs: inputs[0].float())
    model.set_output_embeddings(head)
