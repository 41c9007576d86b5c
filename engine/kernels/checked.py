"""Kernels on probation: until `finish`, the first call of each shape is compared with its twin."""

import logging
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as trees

from ..model_info import ModelError
from . import twins
from .interface import Adjusting, After, Choosing, Entries, Experts, Kernels, Mixture, Product
from .low_rank import Correction, Terms, examples
from .quantised import Quantised, Weight

log = logging.getLogger(__name__)

_ROUNDED = 0.2  # the tolerance for products in 8 bits, which still finds a wrong layout
_STEPWISE = (
    "normalize",
    "normalize_gated",
    "rotate",
    "gate",
    "store",
    "attend",
    "convolve",
    "recur",
    "adjust",
    "choose",
)


class Checked:
    """On a CPU a faulty kernel gives way to its twin. On a GPU the twins are too slow to serve."""

    def __init__(
        self, kernels: Kernels, device: torch.device, dtype: torch.dtype, quantized: bool = False
    ) -> None:
        self.tiling = kernels.tiling
        self._trusted = {
            name: getattr(kernels, name) for name in (*_STEPWISE, "linear", "experts", "low_rank")
        }
        self._device, self._dtype = device, dtype
        usual = 1e-3 if dtype == torch.float32 else 4e-2
        self._tolerance = _ROUNDED if quantized else usual  # of the largest value
        self._seen: set[object] = set()
        self._noise = torch.Generator().manual_seed(0)
        for name in _STEPWISE:
            setattr(self, name, self._on_probation(name))

    def linear(self, weight: Weight, bias: Tensor | None, after: After = None) -> Product:
        product: Product = self._packed(
            "linear", (weight, bias, after), lambda: [(self._random(5, weight.shape[1]).to(weight.dtype),)]
        )
        return product

    def experts(self, weights: Experts) -> Mixture:
        count, width, _ = weights.down.shape

        def inputs() -> list[tuple[Tensor, ...]]:
            sizes = [5, 17 * count] if self._device.type == "cuda" else [5]  # its blocks depend on the size
            scores = [self._random(tokens, count).topk(min(count, 2)) for tokens in sizes]
            return [(self._random(len(shares), width), chosen, shares) for shares, chosen in scores]

        mixture: Mixture = self._packed("experts", (weights,), inputs)
        return mixture

    def low_rank(self, terms: Terms, after: After = None) -> Correction:
        correction: Correction = self._packed(
            "low_rank", (terms, after), lambda: examples(terms, self._random)
        )
        return correction

    def try_choosing(self, vocabulary: int) -> None:
        settings = torch.tensor([[0, 1, 0, -torch.inf], [1, 1, 0, -torch.inf], [0.7, 0.8, 0.05, 1]])
        choosing = Choosing(settings.to(self._device), torch.arange(3, device=self._device))
        counts, tokens = torch.tensor([[2, 0, 1], [1, 0, 1]], dtype=torch.int32, device=self._device)
        entries = Entries(counts, tokens, self._random(3).float() * 9)
        masks = torch.full((2, vocabulary // 8 + 1), 0b10110, dtype=torch.uint8, device=self._device)
        adjusting = Adjusting(entries, entries, entries, masks, counts - 1)
        vars(self)["adjust"](self._random(3, vocabulary), adjusting)
        vars(self)["choose"](self._random(3, vocabulary) * 4, choosing)

    def finish(self) -> None:
        vars(self).update(self._trusted)

    def _on_probation(self, name: str) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            if self._is_new(name, arguments):
                ours, theirs = _copied(arguments), _copied(arguments)  # some kernels change their arguments
                expected = (getattr(twins, name)(*theirs), theirs)
                self._compare(name, lambda: (self._trusted[name](*ours), ours), expected)
            return self._trusted[name](*arguments)

        return call

    def _packed(
        self, name: str, weights: tuple[Any, ...], inputs: Callable[[], list[tuple[Tensor, ...]]]
    ) -> Any:
        if not self._is_new(name, weights):
            return self._trusted[name](*weights)
        twin, examples, made = getattr(twins, name)(*weights), inputs(), []

        def ours() -> list[Tensor]:
            made.append(self._trusted[name](*weights))
            return [made[0](*_copied(example)) for example in examples]

        expected = [twin(*_copied(example)) for example in examples]
        rounds = any(
            isinstance(leaf, Quantised) and leaf.rounds_inputs for leaf in trees.tree_leaves(weights)
        )
        return (
            made[0] if self._compare(name, ours, expected, rounds and self._device.type == "cuda") else twin
        )

    def _is_new(self, name: str, arguments: tuple[Any, ...]) -> bool:
        shapes = (name, *map(_kind, trees.tree_leaves(arguments)))
        new = shapes not in self._seen and self._trusted[name] is not getattr(twins, name)
        self._seen.add(shapes)
        return new

    def _compare(self, name: str, run: Callable[[], Any], expected: Any, rounds: bool = False) -> bool:
        try:
            pairs = zip(trees.tree_leaves(run()), trees.tree_leaves(expected), strict=True)
            if all(
                self._agree(ours, theirs, _ROUNDED if rounds else self._tolerance)
                for ours, theirs in pairs
                if torch.is_tensor(theirs) and theirs.numel()
            ):
                return True
            fault = "disagrees with plain torch"
        except (torch.OutOfMemoryError, ModelError):
            raise
        except Exception as error:  # a compiler or a driver may fail in any way
            fault = f"cannot run ({describe(error)})"
        if not _twins_can_serve(self._device):
            raise ModelError(
                f"the GPU kernel `{name}` {fault}; "
                "Triton needs a C compiler, Python.h and a GPU that it supports"
            )
        log.warning("the kernel `%s` %s, so a slower one takes its place", name, fault)
        self._trusted[name] = getattr(twins, name)
        return False

    def _agree(self, ours: Tensor, theirs: Tensor, tolerance: float) -> bool:
        if not theirs.is_floating_point():
            return torch.equal(ours, theirs)
        margin = tolerance * float(theirs.nan_to_num(0, 0, 0).abs().max())
        return torch.allclose(ours, theirs, rtol=0, atol=margin, equal_nan=True)

    def _random(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._noise).to(self._device, self._dtype)


def _kind(argument: Any) -> object:
    if isinstance(argument, Quantised):
        return argument.shape, argument.form
    return argument.shape if torch.is_tensor(argument) else argument


def _twins_can_serve(device: torch.device) -> bool:
    return device.type != "cuda"


def describe(error: Exception) -> str:
    lines = str(error).strip().splitlines() or [""]
    return f"{type(error).__name__}: {lines[-1][:200]}"


def _copied(arguments: tuple[Any, ...]) -> Any:
    """With the same strides, and with views of one tensor still views of one."""
    storages: dict[int, Any] = {}

    def copy(tensor: Tensor) -> Tensor:
        storage = tensor.untyped_storage()
        if tensor.numel() and storage.data_ptr() not in storages:
            storages[storage.data_ptr()] = storage.clone()
        where = (tensor.storage_offset(), tensor.shape, tensor.stride())
        return tensor.new_empty(0).set_(storages[storage.data_ptr()], *where) if tensor.numel() else tensor

    return trees.tree_map_only(Tensor, copy, arguments)
