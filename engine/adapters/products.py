"""Packed layers that adapters change: the base's product for all rows, and then each row's own terms."""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from ..kernels.fusing import side_by_side
from ..kernels.interface import After, Experts, Kernels, Mixture, Product
from ..kernels.low_rank import Correction, Term, Terms
from .lora import Lora, weight_of
from .mixing import Mix


def fused_product(kernels: Kernels, layers: Sequence[Any], after: After) -> Product:
    """Of linear layers on one input, side by side."""
    mix: Mix | None = next((layer.mix for layer in layers if "mix" in vars(layer)), None)
    if not (mix or any("lora" in vars(layer) for layer in layers)):
        return _plain(kernels, layers, after)
    spare = mix.count - 1 if mix else 0
    versions = list(zip(*([each, *vars(each).get("others", [each] * spare)] for each in layers), strict=True))
    whole = {number: _plain(kernels, own) for number, own in enumerate(versions) if _replaces(own, layers)}
    usual, depth = _plain(kernels, layers), weight_of(layers[0]).shape[1]
    firsts = [0, *accumulate(len(weight_of(layer)) for layer in layers)]
    terms = [
        [
            lora.term._replace(first=first)
            for lora, first in zip(map(_lora, own), firsts, strict=False)
            if lora
        ]
        for own in versions
    ]
    scales, shifts = _tables(
        [(own, own if number in whole else layers) for number, own in enumerate(versions)]
    )
    correct = _correction(kernels, terms, after, weight_of(layers[0]))

    def product(x: Tensor) -> Tensor:
        rows = x.reshape(-1, depth)
        adapters = mix.of(len(rows)) if mix else rows.new_zeros(len(rows), dtype=torch.int32)
        out = usual(rows)
        for number, own in whole.items():
            out = torch.where((adapters == number)[:, None], own(rows), out)
        if scales is not None:
            out.mul_(scales.index_select(0, adapters))
        if shifts is not None:
            out.add_(shifts.index_select(0, adapters))
        return correct(out, rows, adapters).view(*x.shape[:-1], -1)

    return product


def mixture_of(kernels: Kernels, weights: Experts, module: Any) -> Mixture:
    """With adapters, one expert runs after another, since a term must join before the activation."""
    if "mix" not in vars(module):
        return kernels.experts(weights)
    count, mix = len(weights.up), module.mix
    loras = [vars(each).get("lora", {}) for each in (module, *module.others)]
    up_terms, down_terms = (
        [own for lora in loras for own in lora.get(name, [[]] * count)]
        for name in ("gate_up_proj" if weights.gate else "up_proj", "down_proj")
    )
    if weights.gate and not module.is_concatenated:
        up_terms = [[Term(down, torch.cat([up[::2], up[1::2]])) for down, up, _ in own] for own in up_terms]
    up = _grouped(kernels, weights.up, weights.up_bias, up_terms, weights.gate)
    down = _grouped(kernels, weights.down, weights.down_bias, down_terms, None)
    gated = bool(weights.gate)

    def mixture(x: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
        experts, order = chosen.flatten().sort()
        tokens, counts = order // chosen.shape[1], experts.bincount(minlength=count).tolist()
        owners = (mix.of(len(x))[tokens] * count + experts).int()
        inner = up(x[tokens], counts, owners)
        each = down(inner if gated else inner.relu().square(), counts, owners)
        shared: Tensor = each[order.argsort()].unflatten(0, chosen.shape) * shares[..., None].float()
        return sum(shared.unbind(1)[1:], shared[:, 0]).to(x.dtype)

    return mixture


def _grouped(
    kernels: Kernels, weights: Any, biases: Tensor | None, terms: Terms, after: After
) -> Callable[[Tensor, list[int], Tensor], Tensor]:
    """For rows that are sorted by expert."""
    products = [
        kernels.linear(weights[at], None if biases is None else biases[at]) for at in range(len(weights))
    ]
    correct = _correction(kernels, terms, after, weights[0])

    def product(x: Tensor, counts: list[int], owners: Tensor) -> Tensor:
        pairs = zip(products, x.split_with_sizes(counts), strict=True)
        return correct(torch.cat([own(rows) for own, rows in pairs if len(rows)]), x, owners)

    return product


def _plain(kernels: Kernels, layers: Sequence[Any], after: After = None) -> Product:
    bias = None if layers[0].bias is None else torch.cat([layer.bias.data for layer in layers])
    return side_by_side(kernels, [weight_of(layer) for layer in layers], bias, after)


def _correction(kernels: Kernels, terms: Terms, after: After, weight: Any) -> Correction:
    """The kernel also applies the activation, so it gets a term of zeros where nobody has one."""
    if not any(terms):
        down = torch.zeros(1, weight.shape[1], dtype=weight.dtype, device=weight.device)
        terms = [[Term(down, down[:, :1])], *terms[1:]]
    return kernels.low_rank(terms, after)


def _lora(layer: Any) -> Lora | None:
    lora: Lora | None = vars(layer).get("lora")
    return lora


def _replaces(own: Sequence[Any], layers: Sequence[Any]) -> bool:
    return any(ours.weight is not theirs.weight for ours, theirs in zip(own, layers, strict=True))


def _tables(versions: list[tuple[Sequence[Any], Sequence[Any]]]) -> tuple[Tensor | None, Tensor | None]:
    """[adapters, outputs] scales and shifts. An adapter's layers come with those that it starts from."""
    scales, shifts = [], []
    scaled = shifted = False
    for own, computed in versions:
        for layer, start in zip(own, computed, strict=True):
            _, scale, shift = _lora(layer) or (None, None, None)
            rebiased = layer.bias is not start.bias
            scaled, shifted = scaled or scale is not None, shifted or rebiased or shift is not None
            zeros = torch.zeros(len(weight_of(layer)), device=layer.weight.device)
            scales.append(zeros + (1 if scale is None else scale))
            moved = scales[-1] * (layer.bias.data.float() - start.bias.data) if rebiased else zeros
            shifts.append(moved + (0 if shift is None else shift))
    return (
        torch.cat(scales).view(len(versions), -1) if scaled else None,
        torch.cat(shifts).view(len(versions), -1) if shifted else None,
    )
