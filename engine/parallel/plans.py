"""Decides which slice of each weight a rank holds, from a model without weights.

Attention and recurrences are split by heads, and MLPs and each expert by their inner width. So a block needs
nothing from other ranks until its last layer, whose outputs they sum. Norms and routers stay whole.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from torch import nn
from transformers.pytorch_utils import Conv1D

from ..kernels.cuts import Cut, Inputs, Once, Outputs
from ..kernels.interface import is_experts
from ..kernels.quantised import Weight
from ..model_info import ModelError
from ..networks.families import family_of, text_body
from ..networks.likeness import is_like

# An unlisted family's attention must have the code of one of these, which treat each head apart.
_BY_HEAD = (
    "llama.LlamaAttention",
    "qwen2.Qwen2Attention",
    "qwen3.Qwen3Attention",
    "mistral.MistralAttention",
    "glm4_moe.Glm4MoeAttention",
)
_BLOCKS = ("Attention", "MLP", "Experts", "Mixer", "DeltaNet")  # how transformers' large modules' names end


class Plan:
    """Raises ModelError for a model that cannot be split `size` ways."""

    def __init__(self, model: Any, name: str, rank: int, size: int, whole_vocabulary: bool = False) -> None:
        self.cuts: defaultdict[str, dict[str, Cut]] = defaultdict(dict)  # by module, and then by parameter
        self.sizes: dict[str, dict[str, int]] = {}  # by module: the attributes that change with its weights
        self.settings: dict[str, int] = {}  # likewise, of the text model's configuration
        self.summed: list[str] = []
        self.tables: dict[str, range] = {}  # embeddings, with the tokens that this rank has
        self.head: str | None = None
        self._name, self._rank, self._size = name, rank, size
        self._paths = {module: path for path, module in model.named_modules()}
        family = family_of(model.config)
        if not family or not family.causal:
            raise self._refusal(f"{model.config.model_type} is an encoder; run a worker on each device")
        self._listed = family.listed
        self._walk(body := text_body(model, family))
        if not whole_vocabulary:
            self._vocabulary(body, model.get_output_embeddings())

    def cut(self, name: str, weight: Weight) -> Weight:
        path, _, own = name.rpartition(".")
        cut = self.cuts.get(path, {}).get(own)
        try:
            return cut(weight) if cut else weight.clone()  # a view would keep its whole file mapped
        except ModelError as error:
            raise self._refusal(f"in {name}, {error}; try fewer ranks") from None

    def _walk(self, parent: nn.Module) -> None:
        for module in parent.children():
            if split := self._splitter(module):
                split(module)
            else:
                before, kind = len(self.cuts), type(module).__name__
                self._walk(module)
                if kind.endswith(_BLOCKS) and len(self.cuts) == before:
                    raise self._refusal(f"batchyard has no way to split its {kind}")

    def _splitter(self, module: Any) -> Callable[[Any], None] | None:
        if is_experts(module):
            return self._experts
        if hasattr(module, "q_proj") and (self._listed or is_like(module, *_BY_HEAD)):
            return self._attention
        known: dict[str, tuple[str, Callable[[Any], None]]] = {  # by a part, which saves importing the others
            "gate_proj": ("llama.LlamaMLP", self._mlp),
            "gate_up_proj": ("phi3.Phi3MLP", self._mlp),
            "up_proj": ("nemotron_h.NemotronHMLP", self._mlp),
            "c_fc": ("gpt2.GPT2MLP", self._gpt2_mlp),
            "c_attn": ("gpt2.GPT2Attention", self._gpt2_attention),
            "qkv_proj": ("phi3.Phi3Attention", self._fused_attention),
            "in_proj_qkv": ("qwen3_5.Qwen3_5GatedDeltaNet", self._gated_delta),
            "in_proj": ("nemotron_h.NemotronHMamba2Mixer", self._mamba),
        }
        return next(
            (
                split
                for part, (like, split) in known.items()
                if hasattr(module, part) and is_like(module, like)
            ),
            None,
        )

    def _attention(self, module: Any) -> None:
        size = module.head_dim
        count = module.o_proj.in_features // size
        heads = self._share(count, "attention heads")
        self._outputs(module.q_proj, (count, heads, module.q_proj.out_features // count))  # with any gate
        self._inputs(module.o_proj, _scaled(heads, size))
        self._along(module, ["sinks"], (count, heads, 1))
        kv_count = count // module.num_key_value_groups
        kv_heads = self._kv_share(kv_count)
        for name in ("k_proj", "v_proj"):
            if layer := getattr(module, name, None):  # a layer may use another's, or its keys as values
                self._outputs(layer, (kv_count, kv_heads, size))
        self.sizes[self._paths[module]] = {"num_key_value_groups": len(heads) // len(kv_heads)}

    def _fused_attention(self, module: Any) -> None:
        size, count, kv_count = module.head_dim, module.config.num_attention_heads, module.num_key_value_heads
        heads, kv_heads = self._share(count, "attention heads"), self._kv_share(kv_count)
        self._outputs(module.qkv_proj, (count, heads, size), *[(kv_count, kv_heads, size)] * 2)
        self._inputs(module.o_proj, _scaled(heads, size))
        self.sizes[self._paths[module]] = {
            "num_key_value_heads": len(kv_heads),
            "num_key_value_groups": len(heads) // len(kv_heads),
        }
        self.settings = {"num_attention_heads": len(heads), "head_dim": size}

    def _gpt2_attention(self, module: Any) -> None:
        heads = self._share(module.num_heads, "attention heads")
        self._outputs(module.c_attn, *[(module.num_heads, heads, module.head_dim)] * 3)
        self._inputs(module.c_proj, _scaled(heads, module.head_dim))
        self._divide(module, "split_size", "num_heads")

    def _mlp(self, module: Any) -> None:
        count = module.down_proj.in_features
        inner = self._share(count, "inner columns of an MLP")
        for name in ("gate_proj", "up_proj", "gate_up_proj"):
            if layer := getattr(module, name, None):
                self._outputs(layer, *[(count, inner, 1)] * (layer.out_features // count))
        self._inputs(module.down_proj, inner)

    def _gpt2_mlp(self, module: Any) -> None:
        inner = self._share(module.c_fc.nf, "inner columns of an MLP")
        self._outputs(module.c_fc, (module.c_fc.nf, inner, 1))
        self._inputs(module.c_proj, inner)

    def _experts(self, module: Any) -> None:
        outputs, inputs = (2, 1) if module.is_transposed else (1, 2)
        count = module.down_proj.shape[inputs]
        inner = self._share(count, "inner columns of an expert")
        name, halves = "up_proj", [(count, inner, 1)]
        if module.has_gate:
            name, halves = "gate_up_proj", halves * 2 if module.is_concatenated else [(count, inner, 2)]
        self.cuts[self._paths[module]] = {
            name: _cut(halves, outputs),
            f"{name}_bias": _cut(halves, 1),
            "down_proj": Inputs(inner, count, inputs),
            "down_proj_bias": Once(self._rank == 0),
        }
        self.summed.append(self._paths[module])

    def _gated_delta(self, module: Any) -> None:
        key_heads = self._share(module.num_k_heads, "key heads of linear attention")
        heads = self._share(module.num_v_heads, "value heads of linear attention")
        keys = (module.num_k_heads, key_heads, module.head_k_dim)
        values, each = (module.num_v_heads, heads, module.head_v_dim), (module.num_v_heads, heads, 1)
        for layer in (module.in_proj_qkv, module.conv1d):
            self._outputs(layer, keys, keys, values)
        self._outputs(module.in_proj_z, values)
        for layer in (module.in_proj_a, module.in_proj_b):
            self._outputs(layer, each)
        self._along(module, ["A_log", "dt_bias"], each)
        self._inputs(module.out_proj, _scaled(heads, module.head_v_dim))
        self._divide(module, "num_k_heads", "num_v_heads", "key_dim", "value_dim", "conv_dim")

    def _mamba(self, module: Any) -> None:
        groups = self._share(module.n_groups, "groups of Mamba heads")
        heads = self._share(module.num_heads, "Mamba heads")
        keys = (module.n_groups, groups, module.ssm_state_size)
        values, each = (module.num_heads, heads, module.head_dim), (module.num_heads, heads, 1)
        self._outputs(module.in_proj, values, values, keys, keys, each)
        self._outputs(module.conv1d, values, keys, keys)
        self._outputs(module.norm, values)
        self._along(module, ["A_log", "dt_bias", "D"], each)
        self._inputs(module.out_proj, _scaled(heads, module.head_dim))
        self._divide(module, "n_groups", "num_heads", "intermediate_size", "conv_dim")

    def _vocabulary(self, body: Any, head: Any) -> None:
        """Its slices need not be equal. A head may be tied to an embedding, so both are split or neither."""
        tables = [body.get_input_embeddings(), getattr(body, "embed_tokens_per_layer", None)]
        if not isinstance(tables[0], nn.Embedding) or not isinstance(head, nn.Linear | None):
            return
        for layer in filter(None, (*tables, head)):
            count, path = len(layer.weight), self._paths[layer]
            each = -(-count // self._size)
            kept = range(count)[self._rank * each : (self._rank + 1) * each]
            self._outputs(layer, (count, kept, 1))
            if layer is head:
                self.head = path
            else:
                self.tables[path] = kept

    def _share(self, count: int, what: str) -> range:
        if count % self._size:
            raise self._refusal(f"its {count:,} {what} do not divide by {self._size}")
        each = count // self._size
        return range(self._rank * each, (self._rank + 1) * each)

    def _kv_share(self, count: int) -> range:
        """Where there are more ranks than heads, neighbouring ranks have the same one."""
        if self._size % count:
            return self._share(count, "key and value heads")
        head = self._rank * count // self._size
        return range(head, head + 1)

    def _outputs(self, layer: Any, *sections: "_Section") -> None:
        self._along(layer, ["weight", "bias"], *sections)
        if isinstance(layer, Conv1D):
            self.cuts[self._paths[layer]]["weight"] = _cut(sections, 1)

    def _along(self, module: Any, names: list[str], *sections: "_Section") -> None:
        self.cuts[self._paths[module]] |= dict.fromkeys(names, _cut(sections, 0))

    def _inputs(self, layer: Any, kept: range) -> None:
        weight = Inputs(kept, len(kept) * self._size, 0 if isinstance(layer, Conv1D) else 1)
        self.cuts[self._paths[layer]] = {"weight": weight, "bias": Once(self._rank == 0)}
        self.summed.append(self._paths[layer])

    def _divide(self, module: Any, *names: str) -> None:
        self.sizes[self._paths[module]] = {name: getattr(module, name) // self._size for name in names}

    def _refusal(self, reason: str) -> ModelError:
        return ModelError(f"--tensor-parallel {self._size} cannot split {self._name}: {reason}")


_Section = tuple[int, range, int]  # a run of a layer's outputs: its heads, this rank's, and the width of each


def _cut(sections: Sequence[_Section], axis: int) -> Outputs:
    ranges, start = [], 0
    for count, kept, width in sections:
        ranges.append(range(start + kept.start * width, start + kept.stop * width))
        start += count * width
    return Outputs(tuple(ranges), start, axis)


def _scaled(heads: range, width: int) -> range:
    return range(heads.start * width, heads.stop * width)
