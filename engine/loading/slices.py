"""Loads one rank's slice of a model that is split over several."""

import re
from typing import Any

from ..adapters.stored import Stored
from ..kernels.quantised import Weight
from ..model_info import Dtype, EngineOptions
from ..parallel.joints import join
from ..parallel.plans import Plan
from ..parallel.ranks import Ranks
from .devices import return_freed_memory
from .files import ModelFiles
from .recipe import Recipe
from .weights import load_weights, skeleton

_BY_TOKEN = re.compile(r"\b(embed_tokens\w*|embeddings|wte|lm_head)\b")


def load_slice(
    files: ModelFiles, config: Any, recipe: Recipe, dtype: Dtype, options: EngineOptions, ranks: Ranks,
    whole_vocabulary: bool,
) -> Any:  # fmt: skip
    """As `load_weights`. A model that cannot be split is refused before its weights are downloaded."""
    plan = Plan(skeleton(files, config, recipe, dtype), files.name, ranks.rank, ranks.size, whole_vocabulary)

    def keep(name: str, weight: Weight) -> Weight:
        return plan.cut(name, weight).to(ranks.device)

    return_freed_memory()
    model = load_weights(files, config, recipe, dtype, options.ignore_weights, keep, options.quantize)
    join(model, plan, ranks)
    return model


def needs_whole_vocabulary(recipe: Recipe, adapter: Stored | None, base: Recipe) -> bool:
    """A reranker keeps only its labels' rows of the head. An adapter may change the head, or add one."""
    if recipe.label_ids or (recipe.kind == "generation" and recipe.task != base.task):
        return True
    return bool(adapter and any(map(_BY_TOKEN.search, (*adapter.parts, *adapter.whole))))
