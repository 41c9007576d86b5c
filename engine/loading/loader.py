"""Loads a checkpoint with transformers, and works out its facts."""

import hashlib
import logging
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from ..adapters.stored import Stored
from ..model_info import Backend, EngineOptions, Kind, ModelError, ModelInfo
from ..networks.families import packing_obstacle
from ..networks.heads import Pooler
from ..parallel.ranks import Ranks
from ..sampling.rules import Rules
from . import checkpoint, digest, generation, labels
from .adapted import adapted_model, adapter_options, read_stored
from .devices import announce, claim_device, default_dtype
from .files import ModelFiles
from .recipe import IMAGE_TEXT, Recipe, read_recipe
from .sight import Sight, read_sight
from .slices import load_slice, needs_whole_vocabulary
from .transformer import read_transformer
from .weight_files import stored_dtype
from .weights import check_quantisation, load_weights, stated_dtype

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Loaded:
    """A transformers model on its device. An engine takes it apart, so it serves only one."""

    model: Any
    info: ModelInfo
    tokenizer: Any = None  # needed for stop strings and grammars
    pooler: Pooler | None = None  # None for generation, and for a classifier, which has its own head
    rules: Rules = field(default_factory=Rules)  # a generation model's
    label_ids: tuple[int, ...] = ()  # tokens whose logits it can give without computing the others
    sight: Sight = field(default_factory=Sight)
    adapters: Mapping[str, "Loaded"] = field(default_factory=dict)  # which share most of its tensors
    ranks: Ranks | None = None  # with these, `model` has only this rank's slice of the weights

    @property
    def models(self) -> dict[str | None, "Loaded"]:
        """By `Request.adapter`."""
        return dict([(None, self), *self.adapters.items()])


@dataclass(frozen=True, slots=True)
class Described:
    """All that a model's small files say."""

    files: ModelFiles
    config: Any
    info: ModelInfo
    tokenizer: Any
    recipe: Recipe
    sight: Sight
    base: "Described | None" = None  # if it is an adapter, as `stored` is
    stored: Stored | None = None
    adapters: Mapping[str, "Described"] = field(default_factory=dict)  # those of `EngineOptions.lora`


def load(options: EngineOptions, ranks: Ranks | None = None) -> Loaded:
    device = claim_device(str(ranks.device) if ranks else options.device)
    served = describe(options, device)
    found = served.base or served
    info = found.info
    if not (options.dtype or stated_dtype(found.config)):
        info = replace(info, dtype=default_dtype(stored_dtype(found.files, found.config), device))
    announce(options.model, device, info.dtype)
    source = (found.files, found.config, found.recipe, info.dtype)
    if ranks:
        models = (found, served, *served.adapters.values())
        whole = any(needs_whole_vocabulary(each.recipe, each.stored, found.recipe) for each in models)
        model = load_slice(*source, options, ranks, whole)
    else:
        model = load_weights(*source, options.ignore_weights, quantize=options.quantize)
    model = model.to(device)
    adapters = {name: _loaded(own, model, info, False) for name, own in served.adapters.items()}
    return replace(_loaded(served, model, info, not adapters), adapters=adapters, ranks=ranks)


def _loaded(found: Described, model: Any, info: ModelInfo, alone: bool) -> Loaded:
    """`model` and `info` are those of its base, if it has one."""
    if found.base and found.stored:
        own = (found.files, found.config, found.recipe, found.stored)
        model = adapted_model(model, found.base.recipe, *own, alone)
        info = replace(found.info, dtype=info.dtype)
    loaded = Loaded(model, info, found.tokenizer, found.recipe.pooler, sight=found.sight)
    if info.kind != "generation" or not model.can_generate():
        return loaded
    rules = Rules.of(model.generation_config, info.stop_token_ids, info.encoder_decoder)
    return replace(loaded, rules=rules, label_ids=labels.label_ids(info, found.tokenizer))


def describe(options: EngineOptions, device: torch.device) -> Described:
    """Downloads no weights but an adapter's."""
    if options.quantize == "int8" and device.type != "cpu":
        raise ModelError(
            f"--quantize {options.quantize} runs only on a CPU; leave it out, or give --device cpu"
        )
    files = ModelFiles(options)
    base = None
    if files.base:  # a reward adapter's base may have no head
        own = replace(options, model=files.base.name, kind=None if options.kind == "reward" else options.kind)
        base = _describe(files.base, replace(own, route=None, former_revision=None), device, None)
    served = _describe(files, options, device, base)
    base = base or served
    adapters = {
        name: _describe(*own, device, base)
        for name, own in adapter_options(options, base.files, base.info.kind).items()
    }
    return replace(served, adapters=adapters)


def _describe(
    files: ModelFiles, options: EngineOptions, device: torch.device, base: Described | None
) -> Described:
    kind = options.kind or (checkpoint.adapter_kind(files) if base else None)
    kind = kind or (base.info.kind if base else checkpoint.kind_of(files))
    transformer = read_transformer(files, kind, options)
    config, tokenizer = transformer.config, transformer.tokenizer
    stored = read_stored(files, config, options) if base else None
    check_quantisation(base.files if base else files, config, options.quantize)
    template = tokenizer.chat_template
    recipe = read_recipe(files, kind, transformer, options.route, device)
    facts = dict(recipe.facts)
    if kind == "generation":
        facts |= generation.read_facts(files, config, tokenizer, options)
        facts["decision"] = labels.decision_settings(files)
    own_length = checkpoint.max_length(config, recipe.max_length, replace(options, max_model_len=None))
    classes = getattr(config, "auto_map", None) or files.read_json("tokenizer_config.json").get("auto_map")
    own_code = bool(options.trust_remote_code and classes)
    sight = read_sight(files, config, tokenizer) if kind == "generation" else Sight()
    revision, former_revision = digest.revisions(files, config, tokenizer, own_code, options.former_revision)
    recipe = replace(recipe, task=IMAGE_TEXT) if sight.facts else recipe
    info = ModelInfo(
        kind=kind,
        revision=digest.on_base(revision, base.info.revision) if base else revision,
        dtype=options.dtype or default_dtype(stated_dtype(config), device),
        quantize=options.quantize,
        backend=_choose_backend(config, kind, recipe, options),
        max_length=checkpoint.max_length(config, recipe.max_length, options),
        vocab_size=config.get_text_config().vocab_size,
        template_hash=hashlib.sha256(str(template).encode()).hexdigest()[:16] if template else None,
        encoder_decoder=kind == "generation" and config.is_encoder_decoder,
        set_length=None if options.max_model_len == own_length else options.max_model_len,
        own_code=own_code,
        former_revision=former_revision,
        **facts,
        **sight.facts,
    )
    return Described(files, config, info, tokenizer, recipe, sight, base, stored)


def needs_packing(options: EngineOptions) -> bool:
    return options.backend == "packed" or bool(_packed_only(options))


def _packed_only(options: EngineOptions) -> str | None:
    """A flag among the options that the padded back end cannot honour."""
    if options.tensor_parallel > 1:
        return "--tensor-parallel"
    if options.quantize == "int8":
        return "--quantize int8"
    return "--reproducible" if options.reproducible else None


def _choose_backend(config: Any, kind: Kind, recipe: Recipe, options: EngineOptions) -> Backend:
    remote = options.trust_remote_code and getattr(config, "auto_map", None)
    obstacle = "it brings its own code" if remote else packing_obstacle(config, kind == "generation")
    obstacle = obstacle or recipe.obstacle
    if obstacle and options.backend == "packed":
        raise ModelError(f"{options.model} cannot use the packed back end: {obstacle}")
    backend = options.backend or ("padded" if obstacle else "packed")
    if backend == "padded" and (flag := _packed_only(options)):
        raise ModelError(f"{flag} needs the packed back end" + f", but {obstacle}" * bool(obstacle))
    log.info("%s runs on the %s back end%s", options.model, backend, f": {obstacle}" if obstacle else "")
    return backend
