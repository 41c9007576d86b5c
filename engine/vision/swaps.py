"""Puts our CPU kernels into a vision tower. On a GPU, torch's own products and attention serve."""

import functools
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import AttentionInterface

from ..kernels import cpu
from ..kernels.fusing import side_by_side
from ..kernels.interface import Gate, Kernels, Norm, StepTokens, Tiling
from ..kernels.tiles import prompt_tiles
from ..networks.attentions import read_attention
from ..networks.hooked import by_token
from ..networks.swaps import gate_of

_ATTENTION = "batchyard_tower"  # transformers builds no mask for it, and pieces have no padding
_GELU = Gate("gelu_pytorch_tanh")


def swap_tower(parts: list[Any], kernels: Kernels, borrowed: bool) -> None:
    """The first part is the one with attention. Weights that are `borrowed` are not packed a second time."""
    tower = parts[0]
    for part in parts:
        _swap(part, kernels, tower.dtype, tower.device.type == "cpu" and not borrowed)
    if tower.device.type != "cpu":
        return
    config = tower.config
    heads = getattr(config, "num_heads", None) or config.num_attention_heads
    size = getattr(config, "head_dim", None) or config.hidden_size // heads
    kv_heads = getattr(config, "num_key_value_heads", heads)
    attend = functools.partial(_attend, kernels, kernels.tiling(heads, kv_heads, size, tower.dtype))
    noise = torch.Generator().manual_seed(0)
    queries, keys, values = [
        torch.randn(2, n, 9, size, generator=noise).to(tower.dtype) for n in (heads, kv_heads, kv_heads)
    ]
    attend(tower, queries, keys, values, None, is_causal=False)  # while kernels are compared with their twins
    for module in tower.modules():
        module.packed_attention = attend
    AttentionInterface.register(
        _ATTENTION, lambda module, *rest, **named: module.packed_attention(module, *rest, **named)
    )
    config._attn_implementation = _ATTENTION


def _swap(parent: nn.Module, kernels: Kernels, dtype: torch.dtype, packs: bool) -> None:
    for name in [name for name, _ in parent.named_children()]:
        module = getattr(parent, name)
        if isinstance(module, nn.Conv2d | nn.Conv3d):
            setattr(parent, name, _Patches(module, kernels))
        elif packs and type(module) is nn.Linear and not hasattr(module, "lora"):
            setattr(parent, name, _Product(module.weight.data, module.bias, kernels))
        elif packs and type(module) is nn.LayerNorm:
            setattr(parent, name, _LayerNorm(module, kernels))
        elif packs and gate_of(module) == _GELU and not cpu.obstacle(dtype):
            module.forward = functools.partial(cpu.STEADY[functional.gelu], approximate="tanh")
        else:
            _swap(module, kernels, dtype, packs)


class _Product(nn.Module):
    def __init__(self, weight: Any, bias: Tensor | None, kernels: Kernels) -> None:
        super().__init__()
        self._product = side_by_side(kernels, [weight], None if bias is None else bias.data)
        # Some layers read its type.
        self.weight = nn.Parameter(torch.empty(0, dtype=weight.dtype, device=weight.device), False)

    def forward(self, x: Tensor) -> Tensor:
        return self._product(x)


class _Patches(_Product):
    """A convolution whose windows lie side by side is a product, which is far quicker."""

    def __init__(self, module: Any, kernels: Kernels) -> None:
        assert module.stride == module.kernel_size, "a listed tower convolves only to embed its patches"
        super().__init__(module.weight.data.flatten(1), module.bias, kernels)
        self._sizes = module.kernel_size

    def forward(self, x: Tensor) -> Tensor:
        for axis, size in enumerate(self._sizes, 2):
            x = x.unfold(axis, size, size)
        axes = len(self._sizes) + 1
        return self._product(x.movedim(1, axes).flatten(axes)).movedim(-1, 1)


class _LayerNorm(nn.Module):
    def __init__(self, module: nn.LayerNorm, kernels: Kernels) -> None:
        super().__init__()
        self._norm = Norm(module.weight.data.float(), module.eps, module.bias.data.float())
        self._kernels = kernels

    def forward(self, x: Tensor) -> Tensor:
        return self._kernels.normalize(x.reshape(-1, x.shape[-1]).contiguous(), self._norm).view(x.shape)


def _attend(
    kernels: Kernels, tiling: Tiling, module: nn.Module, queries: Tensor, keys: Tensor, values: Tensor,
    attention_mask: Tensor | None, **arguments: Any,
) -> tuple[Tensor, None]:  # fmt: skip
    """From [pieces, heads, patches, size] to [pieces, patches, heads, size]."""
    pieces, _heads, patches, _size = queries.shape
    how = read_attention(module, queries, attention_mask, arguments, patches)
    batch = _side_by_side(pieces, patches, tiling)
    out = kernels.attend(by_token(queries), by_token(keys), by_token(values), batch, how)
    return out.unflatten(0, (pieces, patches)), None


@functools.lru_cache(maxsize=16)
def _side_by_side(pieces: int, patches: int, tiling: Tiling) -> StepTokens:
    """Only what attention reads."""
    spans = np.array([(start, patches, start, patches) for start in range(0, pieces * patches, patches)])
    tiles = prompt_tiles(spans.astype(np.int32), tiling)
    positions, counts = np.tile(np.arange(patches), pieces), (pieces, len(tiles), 0)
    fields: dict[str, Any] = dict.fromkeys(StepTokens._fields, ())
    fields |= {"positions": positions, "spans": spans, "wide_tiles": tiles, "counts": counts}
    return StepTokens._make(
        torch.from_numpy(np.array(field, np.int32, order="C")) for field in fields.values()
    )
