"""A plain copy of a quantised checkpoint for the reference, since transformers alone reads few of them."""

import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download
from safetensors.torch import save_file

from ..kernels.quantised import dense
from ..loading.checkpoint import kind_of
from ..loading.devices import claim_device
from ..loading.files import WEIGHT_FILES, ModelFiles
from ..loading.quantised import named, read_unread
from ..loading.transformer import read_transformer
from ..model_info import EngineOptions
from ..quantisation import Scheme, read_scheme
from ..quantisation.unread import Unread

_SMALL_FILES = ["*.json", "*.jinja", "*.txt", "*.model", "*.py"]
_FILE_BYTES = 2**30


def unrounded(options: EngineOptions) -> EngineOptions:
    """The nearest options under which the engine rounds neither weights nor their inputs."""
    files, config = _opened(options)
    scheme, device = read_scheme(files, config), claim_device(options.device)
    if scheme and scheme.scaled and device.type == "cuda" and not options.reproducible:
        return replace(options, dtype="float32")
    return replace(options, quantize=None)


@contextmanager
def multiplied_out(options: EngineOptions) -> Iterator[EngineOptions]:
    """The options of the copy, which takes four bytes for each weight in a temporary folder."""
    files, config = _opened(options)
    if not (scheme := read_scheme(files, config)):
        yield options
        return
    with tempfile.TemporaryDirectory(prefix="batchyard-verify-") as home:
        _copy_model(files, config, scheme, Path(home, "own"))
        yield replace(options, model=f"{home}/own", revision=None)


def _copy_model(files: ModelFiles, config: Any, scheme: Scheme, home: Path) -> None:
    settings = files.read_json("config.json")
    for part in (settings, settings.get("text_config") or {}):
        part.pop("quantization_config", None)
        part.pop("transformers_weights", None)
    _link(files, home, settings)
    for name in WEIGHT_FILES:
        (home / files.subfolder / name).unlink(missing_ok=True)
    stored, _ = read_unread(files, config, scheme)
    with named(files):
        _write(stored, home / files.subfolder)


def _link(files: ModelFiles, home: Path, settings: Any) -> None:
    """Links to its small files and to its modules' weights, with these settings as its config.json."""
    patterns = [*_SMALL_FILES, "*/model.safetensors", "*/pytorch_model.bin"]
    source = files.folder or Path(
        snapshot_download(files.name, revision=files.commit, allow_patterns=patterns)
    )
    for path in {path for pattern in patterns for path in source.rglob(pattern)}:
        link = home / path.relative_to(source)
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(path.resolve())
    (home / files.subfolder / "config.json").unlink()
    (home / files.subfolder / "config.json").write_text(json.dumps(settings))


def _opened(options: EngineOptions) -> tuple[ModelFiles, Any]:
    files = ModelFiles(options)
    return files, read_transformer(files, options.kind or kind_of(files), options).config


def _write(stored: dict[str, torch.Tensor], folder: Path) -> None:
    places, total = {}, 0
    for name, tensor in stored.items():
        places[name] = f"plain-{total // _FILE_BYTES}.safetensors"
        total += tensor.nbytes
    for file in set(places.values()):
        own = {name: stored[name] for name, place in places.items() if place == file}
        plain = {name: dense(one.weight()) if isinstance(one, Unread) else one for name, one in own.items()}
        save_file({name: one.contiguous() for name, one in plain.items()}, folder / file, {"format": "pt"})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": places}))
