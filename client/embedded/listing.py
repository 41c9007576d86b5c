"""Records models without their weights. This loads torch."""

from dataclasses import replace
from pathlib import Path

import torch

from ...engine.loading.devices import claim_device
from ...engine.loading.loader import describe
from ...engine.loading.tokenizer_files import saved_files
from ...engine.model_info import EngineOptions
from ...store import listings
from ...store.database import Database
from ...workers.joining import resuming


def list_model(database: Database, name: str, options: EngineOptions, for_this_host: bool) -> None:
    """A worker may load it much later and elsewhere, so its revision and its paths are made definite."""
    device = claim_device(options.device) if for_this_host else torch.device("cpu")
    found = describe(resuming(database, name, options), device)
    definite = replace(
        options,
        model=_absolute(options.model),
        revision=found.files.commit or options.revision,
        lora=tuple((adapter, _absolute(path)) for adapter, path in options.lora),
    )
    every = {name: found, **found.adapters} if options.lora else {name: found}
    described = {each: (model.info, saved_files(model.tokenizer)) for each, model in every.items()}
    listings.add(database, name, definite, described)


def _absolute(model: str) -> str:
    return str(Path(model).absolute()) if Path(model).is_dir() else model
