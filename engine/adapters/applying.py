"""Turns a twin of the base model into the adapter's. Every stored weight finds its place, or is refused.

The body's linear layers and experts keep the base's weights, and get a `lora`. Whatever else the adapter
changes, such as an embedding, a norm or a head, becomes a tensor of its own.
"""

import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from ..kernels.cuts import own_part, own_term, whole_sizes
from ..kernels.interface import is_experts
from ..kernels.low_rank import Term
from ..kernels.quantised import Quantised, dense
from ..model_info import ModelError
from .lora import LINEAR, ExpertLora, Lora, attach, merged_experts, put, tensors_of, weight_of
from .places import Places
from .settings import ADAPTER_FILE, Settings, is_among
from .stored import Stored

Parts = Mapping[str, Tensor]

_FACTORS = {"lora_A.weight", "lora_B.weight"}
_DORA, _BIAS, _TOKENS = "lora_magnitude_vector", "lora_B.bias", "token_adapter.trainable_tokens_delta"
# transformers 4 kept each expert's layers apart. For each: its parameter now, and which of its halves.
_APART = {
    **dict.fromkeys(("gate_proj", "w1"), ("gate_up_proj", 0)),
    **dict.fromkeys(("up_proj", "w3"), ("gate_up_proj", 1)),
    **dict.fromkeys(("down_proj", "w2"), ("down_proj", 0)),
}
_EXPERT = re.compile(rf"(.+\.experts)\.(\d+)\.({'|'.join(_APART)})")


class Applying:
    """`alone` says that no other model shares the base's weights, which may then be replaced."""

    def __init__(self, model: Any, settings: Settings, like: Tensor, alone: bool) -> None:
        self._model, self._settings, self._like, self._alone = model, settings, like, alone
        self._places = Places(model)
        self._experts: defaultdict[Any, dict[str, list[list[Term]]]] = defaultdict(dict)

    def apply(self, stored: Stored) -> None:
        self._check_saved(stored)
        for key, weight in stored.whole.items():
            if not self._places.is_left_out(key):
                self._replace(key, weight, stored)
        for name, parts in stored.parts.items():
            if not self._places.is_left_out(name):
                self._adapt(name, parts, stored)
        for experts, terms in self._experts.items():
            self._finish_experts(experts, dict(terms))

    def _check_saved(self, stored: Stored) -> None:
        for saved in self._settings.saved_modules:
            named = (module for name, module in self._model.named_modules() if is_among(name, [saved]))
            if any(map(tensors_of, named)) and not any(f"{saved}." in key for key in stored.whole):
                raise self._fault(f"{saved} is among its modules_to_save, but it has no weights for that")

    def _replace(self, key: str, weight: Tensor, stored: Stored) -> None:
        module, name = self._places.tensor(key) or self._misplaced(key)
        old, weight = tensors_of(module)[name], own_part(module, name, weight)
        resizable = not self._places.in_body(module) or module is self._model.get_input_embeddings()
        rows = (stored.vocabulary, stored.labels) if resizable else ()
        resized = weight.dim() and len(weight) in rows and weight.shape[1:] == old.shape[1:]
        self._expect(key, weight, weight.shape if resized else old.shape)
        new = nn.Parameter(self._cast(key, weight, old.dtype), requires_grad=False)
        if isinstance(old, Tensor) and not old.is_meta and torch.equal(old, new):
            return  # peft stores a whole embedding beside a change to it
        # peft copies a module that it saves, and loads any other weight into the base, where it may be tied.
        for holder, own in [(module, name)] if self._settings.saves(key) else self._places.holders(old):
            put(holder, own, new)

    def _adapt(self, name: str, parts: Parts, stored: Stored) -> None:
        module = self._places.module(outer := name.replace(".base_layer", ""))
        if module is None and (match := _EXPERT.fullmatch(name)):
            self._adapt_one_expert(match, parts)
        elif module is None:
            self._misplaced(f"{name}.{min(parts)}")
        elif _TOKENS in parts:
            self._train_tokens(name, module, parts)
        elif any(is_among(f"{outer}.{own}", self._settings.parameters) for own in tensors_of(module)):
            self._adapt_parameter(name, module, parts, stored)
        elif not (self._settings.is_target(name) or (self._settings.ties and self._places.is_end(module))):
            raise self._fault(f"it has weights for {name}, which its {ADAPTER_FILE} does not target")
        elif isinstance(module, nn.Embedding):
            self._require(name, parts, {"lora_embedding_A", "lora_embedding_B"})
            factors = {f"lora_{side}.weight": parts[f"lora_embedding_{side}"] for side in "AB"}
            down, up = self._factors(name, factors, module.weight.shape[::-1])
            self._add(module, "weight", (up @ down).T)
        elif isinstance(module, LINEAR):
            self._adapt_linear(name, module, parts)
        elif tensors_of(module).keys() - {"bias", "e_score_correction_bias"} == {"weight"}:
            self._adapt_weight(name, module, parts)  # such as a router, once a linear layer
        else:
            raise self._settings.refusal(f"a low-rank term on {name}, a {type(module).__name__}")

    def _adapt_linear(self, name: str, layer: Any, parts: Parts) -> None:
        self._require(name, parts, _FACTORS | ({_DORA} if self._settings.dora else {_BIAS} & parts.keys()))
        shape = whole_sizes(layer, "weight", *weight_of(layer).shape)
        down, up, _ = own_term(layer, "weight", Term(*self._factors(name, parts, shape)))
        scale = shift = None
        for key in parts.keys() - _FACTORS:
            self._expect(f"{name}.{key}", parts[key], shape[:1])
        if _BIAS in parts:
            shift = self._cast(name, own_part(layer, "bias", parts[_BIAS]), torch.float32)
            shift *= self._settings.scaling_of(name)
        if _DORA in parts:  # each output's weights get a length of their own
            lengths = (dense(weight_of(layer)).float() + up @ down).norm(dim=1)
            wanted = self._cast(name, parts[_DORA], torch.float32)
            if finish := vars(layer).get("finish"):  # this rank has only some of the inputs
                scale = wanted / finish(lengths.square()).sqrt()
            else:
                scale = own_part(layer, "bias", wanted) / lengths
            up, shift = up * scale[:, None], None if layer.bias is None else layer.bias.data * (1 - scale)
        if self._places.in_body(layer):
            attach(layer, Lora(self._term(name, down, up), scale, shift))
            return
        change = up @ down + (0 if scale is None else (scale[:, None] - 1) * dense(weight_of(layer)))
        self._add(layer, "weight", change.T if isinstance(layer, Conv1D) else change)
        if _BIAS in parts and shift is not None:
            put(layer, "bias", (shift + (0 if layer.bias is None else layer.bias)).to(self._like.dtype))

    def _adapt_weight(self, name: str, module: Any, parts: Parts, own: str = "weight") -> None:
        self._require(name, parts, _FACTORS)
        weight = getattr(module, own)
        if weight.ndim < 2:
            raise self._settings.refusal(f"a low-rank term on {name}, a {type(module).__name__}")
        if weight.ndim > 2:  # a convolution's
            parts = {key: factor.flatten(1) for key, factor in parts.items()}
        shape = whole_sizes(module, own, len(weight), weight.shape[1:].numel())
        down, up, _ = own_term(module, own, Term(*self._factors(name, parts, shape)))
        self._add(module, own, (up @ down).view(weight.shape))

    def _adapt_parameter(self, name: str, module: Any, parts: Parts, stored: Stored) -> None:
        """peft wraps a module once for each of its parameters, the first innermost."""
        outer, depth = name.replace(".base_layer", ""), name.count(".base_layer")
        names = sorted(tensors_of(module), key=lambda own: own.startswith("down"))
        targeted = [own for own in names if is_among(f"{outer}.{own}", self._settings.parameters)]
        wrappers = {outer + ".base_layer" * count for count in range(len(targeted))}
        if name not in wrappers or not wrappers <= stored.parts.keys():
            raise self._fault(f"its weights for {outer} are not those of its target_parameters")
        own = targeted[-1 - depth]
        if getattr(module, own).ndim == 2 or not is_experts(module):
            self._adapt_weight(f"{outer}.{own}", module, parts, own)
            return
        self._require(name, parts, _FACTORS)
        count, *shape = self._experts_shape(module, own)
        downs, ups = self._factors(f"{outer}.{own}", parts, shape, count)
        pairs = zip(downs.chunk(count), ups.unflatten(1, (-1, count)).unbind(2), strict=True)
        self._experts[module][own] = [[self._term(name, down, up)] for down, up in pairs]

    def _adapt_one_expert(self, match: re.Match[str], parts: Parts) -> None:
        name, module, (own, half) = match[0], self._places.module(match[1]), _APART[match[3]]
        if not is_experts(module):
            self._misplaced(f"{name}.{min(parts)}")
        own, half = (own, half) if module.has_gate else (own.removeprefix("gate_"), 0)
        count, outputs, inputs = self._experts_shape(module, own)
        if int(match[2]) >= count:
            self._misplaced(f"{name}.{min(parts)}")
        self._require(name, parts, _FACTORS)
        outputs //= 2 if own == "gate_up_proj" else 1
        term = self._term(name, *self._factors(name, parts, (outputs, inputs)))
        terms = self._experts[module].setdefault(own, [[] for _ in range(count)])
        terms[int(match[2])].append(term._replace(first=half * outputs))

    def _finish_experts(self, experts: Any, lora: ExpertLora) -> None:
        lora = {
            own: [[own_term(experts, own, term) for term in each] for each in terms]
            for own, terms in lora.items()
        }
        if not self._alone or any(isinstance(getattr(experts, own), Quantised) for own in lora):
            attach(experts, lora)
            return
        for own, terms in lora.items():
            put(experts, own, merged_experts(experts, own, terms))

    def _train_tokens(self, name: str, module: Any, parts: Parts) -> None:
        self._require(name, parts, {_TOKENS})
        listed = self._settings.trained_tokens
        if isinstance(listed, Mapping):
            listed = next((tokens for own, tokens in listed.items() if name.endswith(own)), [])
        old, rows = module.weight, parts[_TOKENS]
        self._expect(f"{name}.{_TOKENS}", rows, (len(listed), old.shape[1]))
        if not all(0 <= token < len(old) for token in listed):
            raise self._fault(f"its trainable_token_indices are not all among the {len(old):,} tokens")
        new = nn.Parameter(dense(old.data).clone(), requires_grad=False)
        new[list(listed)] = self._cast(name, rows, new.dtype)
        for holder, own in self._places.holders(old):
            put(holder, own, new)

    def _factors(self, name: str, parts: Parts, shape: Any, experts: int = 1) -> tuple[Tensor, Tensor]:
        """In float32, and scaled. `shape` is that of the weight which they change."""
        rank, (outputs, inputs) = self._settings.rank_of(name) * experts, shape
        down, up = parts["lora_A.weight"], parts["lora_B.weight"]
        if down.dim() == 2 and down.shape[1] == inputs and len(down) != rank:
            raise self._fault(
                f"{name} has rank {len(down) // experts}, but {ADAPTER_FILE} says {rank // experts}"
            )
        self._expect(f"{name}.lora_A", down, (rank, inputs))
        self._expect(f"{name}.lora_B", up, (outputs, rank))
        down, up = (self._cast(name, factor, torch.float32) for factor in (down, up))
        return down, up * self._settings.scaling_of(name)

    def _term(self, name: str, down: Tensor, up: Tensor) -> Term:
        return Term(self._cast(name, down, self._like.dtype), self._cast(name, up, self._like.dtype))

    def _add(self, module: nn.Module, own: str, change: Tensor) -> None:
        old = dense(getattr(module, own).data)
        if not old.is_meta:  # which is refused once all else is in place
            put(module, own, (old + change).to(old.dtype))

    def _experts_shape(self, experts: Any, own: str) -> tuple[int, int, int]:
        count, *sizes = getattr(experts, own).shape
        return count, *whole_sizes(experts, own, *(reversed(sizes) if experts.is_transposed else sizes))

    def _cast(self, name: str, weight: Tensor, dtype: torch.dtype) -> Tensor:
        cast = weight.to(self._like.device, dtype, copy=True, memory_format=torch.contiguous_format)
        if not cast.isfinite().all():
            raise self._fault(f"its weights for {name} are not finite in {str(dtype).removeprefix('torch.')}")
        return cast

    def _require(self, name: str, parts: Parts, wanted: set[str]) -> None:
        if others := parts.keys() - wanted:
            raise self._settings.refusal(f"the weight {name}.{min(others)}")
        if missing := wanted - parts.keys():
            raise self._fault(f"it lacks the weight {name}.{min(missing)}")

    def _expect(self, key: str, weight: Tensor, shape: Any) -> None:
        if weight.shape != tuple(shape):
            found = f"{key} has the shape {[*weight.shape]}, but the base needs {[*shape]}"
            raise self._fault(f"{found}; it was made for {self._settings.base or 'another model'}")

    def _misplaced(self, key: str) -> Any:
        raise self._fault(
            f"{type(self._model).__name__} has no place for its weight {key}; it was made for "
            f"{self._settings.base or 'another model'}, and --ignore-weights names any that do not matter"
        )

    def _fault(self, message: str) -> ModelError:
        return ModelError(f"cannot apply the adapter {self._settings.name}: {message}")
