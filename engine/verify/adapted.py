"""Puts an adapter on the reference, by transformers and peft. It too reads the files by itself."""

import json
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file

_VOCABULARIES = ("tokenizer.json", "*.model", "vocab.*")
_WRAPPING = re.compile(r"^base_model\.model\.|\.base_layer|\.token_adapter")
_HEADS = (
    "score.weight",
    "classifier.weight",
    "classifier.out_proj.weight",
    "classification_head.out_proj.weight",
)


def adapted(auto: Any, base: str, adapter: Path, **how: Any) -> Any:
    """Its trainer may have given the base another head, or more tokens."""
    weights = _weights(adapter)
    shapes = {_WRAPPING.sub("", key): weight.shape for key, weight in weights.items()}
    heads = [shape[0] for key, shape in shapes.items() if key in _HEADS]
    if heads:
        own = _json(adapter / "config.json")
        how |= {"num_labels": heads[0], "ignore_mismatched_sizes": True}
        how |= {"pad_token_id": own["pad_token_id"]} if "pad_token_id" in own else {}
    model = auto.from_pretrained(base, **how)
    table = model.get_input_embeddings()
    ending = next(name for name, module in model.named_modules() if module is table).rpartition(".")[2]
    for key, shape in shapes.items():
        if key.endswith(f"{ending}.weight") and shape[0] != table.num_embeddings:
            model.resize_token_embeddings(shape[0], mean_resizing=False)
    model.load_adapter(str(adapter), adapter_state_dict=weights)
    if (adapter / "generation_config.json").exists():
        model.generation_config = transformers.GenerationConfig.from_pretrained(adapter)
    return model


def adapted_tokenizer(base: Any, adapter: Path, trusted: bool) -> Any:
    """`base` is the base's, and stands in for whatever the adapter lacks."""
    with tempfile.TemporaryDirectory() as folder:
        if not any(any(adapter.glob(pattern)) for pattern in _VOCABULARIES):
            base.save_pretrained(folder)
        name = "tokenizer_config.json"
        settings = _json(Path(folder, name)) | _json(adapter / name)
        shutil.copytree(
            adapter,
            folder,
            ignore=shutil.ignore_patterns("*.bin", "*.safetensors", "*.pt", "*config.json"),
            dirs_exist_ok=True,
        )
        Path(folder, name).write_text(json.dumps(settings))
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=trusted)
    tokenizer.chat_template = tokenizer.chat_template or base.chat_template
    return tokenizer


@contextmanager
def rebased(adapter: Path, base: str) -> Iterator[str]:
    """A copy that names this base, for sentence-transformers to load by itself."""
    with tempfile.TemporaryDirectory() as folder:
        shutil.copytree(adapter, folder, dirs_exist_ok=True)
        path = Path(folder, "adapter_config.json")
        path.write_text(json.dumps(_json(path) | {"base_model_name_or_path": base}))
        yield folder


def _weights(adapter: Path) -> dict[str, torch.Tensor]:
    safe = adapter / "adapter_model.safetensors"
    stored = (
        load_file(safe) if safe.exists() else torch.load(safe.with_suffix(".bin"), "cpu", weights_only=True)
    )
    # Under the name that peft gives them, transformers passes over DoRA's lengths.
    return {key + ".weight" * key.endswith("lora_magnitude_vector"): weight for key, weight in stored.items()}


def _json(path: Path) -> dict[str, Any]:
    settings: dict[str, Any] = json.loads(path.read_bytes()) if path.exists() else {}
    return settings
