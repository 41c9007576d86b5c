"""Finds a stored weight's place. Its name may be from another class of the family, or an older version."""

from collections.abc import Iterator
from typing import Any

from torch import nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, rename_source_key

from .lora import tensors_of

# A model that loads without these, or without its lm_head, has no use for what an adapter does to them.
_OTHER_SENSES = {
    *("visual", "vision_tower", "vision_model", "audio_tower"),
    *("multi_modal_projector", "connector", "embed_vision", "embed_audio"),
}


class Places:
    def __init__(self, model: Any) -> None:
        self._modules = dict(model.named_modules(remove_duplicate=False))
        self._prefix = f"{model.base_model_prefix}."
        self._renamings = [
            one for one in get_model_conversion_mapping(model) if isinstance(one, WeightRenaming)
        ]
        self._body = set(body_modules(model))
        self._ends = (model.get_input_embeddings(), model.get_output_embeddings())
        present = {name.rpartition(".")[2] for name in self._modules}
        self._left_out = {*_OTHER_SENSES, "lm_head"} - present

    def module(self, name: str) -> Any:
        spelled = (key.removesuffix(".weight") for key in self._spellings(f"{name}.weight"))
        return next((self._modules[own] for own in spelled if own in self._modules), None)

    def tensor(self, key: str) -> tuple[nn.Module, str] | None:
        for spelled in self._spellings(key):
            module, _, name = spelled.rpartition(".")
            if module in self._modules and name in tensors_of(self._modules[module]):
                return self._modules[module], name
        return None

    def holders(self, tensor: object) -> list[tuple[nn.Module, str]]:
        """More than one if it is tied."""
        every = ((module, *held) for module in self._modules.values() for held in tensors_of(module).items())
        return [(module, name) for module, name, held in every if held is tensor]

    def in_body(self, module: nn.Module) -> bool:
        return module in self._body

    def is_left_out(self, name: str) -> bool:
        return not self._left_out.isdisjoint(name.split("."))

    def is_end(self, module: nn.Module) -> bool:
        return module in self._ends

    def _spellings(self, key: str) -> Iterator[str]:
        yield key
        for own in (rename_source_key(key, self._renamings, [])[0], key):
            inner = own.removeprefix(self._prefix).removeprefix("language_model.").removeprefix(self._prefix)
            yield from (own, own.removeprefix(self._prefix), self._prefix + own)
            for wrapper in ("", "language_model."):
                yield from (wrapper + inner, self._prefix + wrapper + inner)


def body_modules(model: Any) -> Iterator[nn.Module]:
    """All but its head. BERT's pooler is a head, although the body holds it."""
    pooler = getattr(model.base_model, "pooler", None)
    head = set(pooler.modules()) if isinstance(pooler, nn.Module) else set()
    return (module for module in model.base_model.modules() if module not in head)


def head_tensors(model: Any) -> Iterator[tuple[nn.Module, str, Any]]:
    body = set(body_modules(model))
    for module in model.modules():
        if module not in body:
            yield from ((module, name, held) for name, held in tensors_of(module).items())
