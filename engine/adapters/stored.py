"""An adapter's weights, sorted by what peft's names for them say."""

import pickle
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Self

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from ..model_info import ModelError

ADAPTER_WEIGHT_FILES = ("adapter_model.safetensors", "adapter_model.bin")

_PARTS = (
    *("lora_A.weight", "lora_B.weight", "lora_B.bias", "lora_embedding_A", "lora_embedding_B"),
    *("lora_magnitude_vector", "token_adapter.trainable_tokens_delta"),
)
_PART = re.compile(rf"(.+)\.({'|'.join(map(re.escape, _PARTS))})(?:\.weight)?")
_WRAPPERS = re.compile(r"\.(base_layer|modules_to_save|token_adapter)(?=\.)")
_IDLE = ("v_head.*", "*.original_module.*")  # TRL's critic, and what a saved module stands in for
_EMBEDDING = re.compile(r"(.*\.)?(embed_tokens|embed_in|wte|word_embeddings|tok_embeddings|shared)\.weight")
_HEAD = re.compile(r"(score|classifier|(classifier|classification_head)\.out_proj)\.weight")


@dataclass(frozen=True, slots=True)
class Stored:
    """Names are those of the model that it was trained on."""

    parts: Mapping[str, Mapping[str, Tensor]]  # by their module, and then as in _PARTS
    whole: Mapping[str, Tensor]  # in place of the base's weights

    @classmethod
    def read(cls, name: str, path: Path, ignored: Sequence[str]) -> Self:
        parts: defaultdict[str, dict[str, Tensor]] = defaultdict(dict)
        whole = {}
        for stored, weight in _tensors(name, path).items():
            key = stored.removeprefix("base_model.model.").replace(".default.", ".").removesuffix(".default")
            if any(fnmatchcase(each, pattern) for each in (key, stored) for pattern in (*_IDLE, *ignored)):
                continue
            if match := _PART.fullmatch(key):
                parts[match[1]][match[2]] = weight
            else:
                whole[_WRAPPERS.sub("", key)] = weight
        if not (parts or whole):
            raise ModelError(f"{name}: {path.name} holds no weights; save the adapter again")
        return cls(dict(parts), whole)

    @property
    def vocabulary(self) -> int | None:
        """Tokens may have been added for its training."""
        return self._rows(_EMBEDDING)

    @property
    def labels(self) -> int | None:
        return self._rows(_HEAD)

    def _rows(self, name: re.Pattern[str]) -> int | None:
        found = (weight for key, weight in self.whole.items() if name.fullmatch(key) and weight.dim() == 2)
        return next(map(len, found), None)


def _tensors(name: str, path: Path) -> dict[str, Tensor]:
    try:
        safe = path.name.endswith(".safetensors")
        tensors = load_file(path) if safe else torch.load(path, map_location="cpu", weights_only=True)
    except (SafetensorError, pickle.UnpicklingError, RuntimeError, OSError, EOFError, LookupError) as error:
        reason = str(error).strip().partition("\n")[0][:120] or "it ends early"
        raise ModelError(
            f"{name}: {path.name} is damaged, or is only a pointer to the file: {reason}"
        ) from error
    if not (isinstance(tensors, dict) and all(map(torch.is_tensor, tensors.values()))):
        raise ModelError(f"{name}: {path.name} must hold only named tensors")
    return tensors
