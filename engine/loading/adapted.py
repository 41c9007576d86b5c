"""An adapter's own transformers model, which shares with its base every tensor that it does not change."""

from dataclasses import replace
from typing import Any

import torch
import transformers
from torch import Tensor

from ..adapters.applying import Applying
from ..adapters.lora import put, twin
from ..adapters.places import head_tensors
from ..adapters.stored import ADAPTER_WEIGHT_FILES, Stored
from ..model_info import EngineOptions, Kind, ModelError
from .checkpoint import adapter_kind
from .files import ModelFiles
from .recipe import CLASSIFICATION, Recipe
from .transformer import explained, own_template
from .weight_files import stored_weight
from .weights import keep_labels, skeleton


def adapter_options(
    options: EngineOptions, base: ModelFiles, base_kind: Kind
) -> dict[str, tuple[ModelFiles, EngineOptions]]:
    """For each of `options.lora`. The operator's flags hold for it too, but not over its own template."""
    found = {}
    for name, path in options.lora:
        if name in found or not name:
            raise ModelError(f"each adapter needs a name of its own, but --lora has {name}={path}")
        own = replace(options, model=path, kind=None, revision=None, former_revision=None, lora=())
        files = ModelFiles(own, base)
        _check_revision(files, base)
        kind = adapter_kind(files) or base_kind
        route = options.route if kind == "embedding" else None
        with explained(files):
            template = None if own_template(files) else options.chat_template
        found[name] = (files, replace(own, kind=kind, route=route, chat_template=template))
    return found


def _check_revision(files: ModelFiles, base: ModelFiles) -> None:
    assert files.adapter
    wanted = files.adapter.base_revision if files.adapter.base == base.name else None
    if wanted and ModelFiles(EngineOptions(base.name, revision=wanted)).commit != base.commit:
        raise ModelError(f"the adapter {files.name} is for another {base.name}; give --revision {wanted}")


def read_stored(files: ModelFiles, config: Any, options: EngineOptions) -> Stored:
    """Also gives the base's `config` the sizes and labels that the adapter was trained with."""
    if not (path := next(filter(None, map(files.find_own, ADAPTER_WEIGHT_FILES)), None)):
        raise ModelError(f"the adapter {files.name} has no {ADAPTER_WEIGHT_FILES[0]}")
    stored, text = Stored.read(files.name, path, options.ignore_weights), config.get_text_config()
    text.vocab_size = stored.vocabulary or text.vocab_size
    if stored.labels:
        own = files.read_own_json("config.json")
        names, config.problem_type = own.get("id2label") or {}, own.get("problem_type", config.problem_type)
        text.pad_token_id = own.get("pad_token_id", getattr(text, "pad_token_id", None))
        config.num_labels = stored.labels
        if names.keys() == set(map(str, range(stored.labels))):
            config.id2label = {int(label): name for label, name in names.items()}
    return stored


def adapted_model(
    base: Any,
    base_recipe: Recipe,
    files: ModelFiles,
    config: Any,
    recipe: Recipe,
    stored: Stored,
    alone: bool,
) -> Any:
    """`base` stays as it is, unless `alone` says that it will serve nothing else."""
    assert files.adapter and files.base
    like = base.get_input_embeddings().weight
    if recipe.task == base_recipe.task and not (recipe.label_ids or base_recipe.label_ids):
        model = base if alone else twin(base)
    else:
        model = _with_other_head(base, files, config, recipe, like)
    if recipe.task == CLASSIFICATION:
        model.config = config
    if config.output_hidden_states:
        base.config.output_hidden_states = base.config.get_text_config().output_hidden_states = True
    if settings := files.read_own_json("generation_config.json"):
        with explained(files):
            model.generation_config = transformers.GenerationConfig.from_dict(settings)
    Applying(model, files.adapter, like, alone).apply(stored)
    _check_complete(model, files, config, recipe)
    if recipe.label_ids:
        keep_labels(files, model, recipe.label_ids)
        model.get_output_embeddings().to(like.device)
    return model.eval().requires_grad_(False)


def _with_other_head(base: Any, files: ModelFiles, config: Any, recipe: Recipe, like: Tensor) -> Any:
    """The class that it was trained in, around the base's body. Its head may be stored with that."""
    assert files.base
    model = skeleton(files, config, recipe, None).to(like.dtype)
    wanted = model.base_model
    body = next((twin(part) for part in base.modules() if type(part) is type(wanted)), None)
    if body is None:
        raise files.refusal(f"a {type(wanted).__name__} within {type(base).__name__}", "give it as MODEL")
    if hasattr(wanted, "pooler"):
        body.pooler = None if recipe.pools_tokens else wanted.pooler
    if wanted is model:
        model = body
    else:
        setattr(model, model.base_model_prefix, body)
    names = {module: name for name, module in model.named_modules()}
    for module, name, empty in list(head_tensors(model)):
        key, prefix = f"{names[module]}.{name}".lstrip("."), f"{model.base_model_prefix}."
        weight = stored_weight(files.base, config, [key, prefix + key, key.removeprefix(prefix)])
        tied = module is model.get_output_embeddings() and getattr(config, "tie_word_embeddings", False)
        weight = like if tied and name == "weight" else weight
        if weight is not None and weight.shape == empty.shape:
            put(module, name, weight.to(like.device, like.dtype))
    return model


def _check_complete(model: Any, files: ModelFiles, config: Any, recipe: Recipe) -> None:
    """peft would go on with random numbers."""
    if missing := [name for name, weight in model.named_parameters() if weight.is_meta]:
        raise ModelError(
            f"{files.name} is no {recipe.kind} model: neither it nor its base has weights for "
            f"{', '.join(missing[:3])}; train it with that module among its modules_to_save"
        )
    head = model.get_output_embeddings() if recipe.kind == "generation" else None
    tokens = config.get_text_config().vocab_size
    if isinstance(head, torch.nn.Linear) and len(head.weight) != tokens:
        raise ModelError(f"{files.name} embeds {tokens:,} tokens, but its head predicts {len(head.weight):,}")
