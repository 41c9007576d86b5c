"""The general route: transformers' own forward pass, on packed tokens, with our attention and kernels."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn import functional
from torch.utils.hooks import RemovableHandle
from transformers import AttentionInterface, AttentionMaskInterface

from ..kernels.interface import Attention, Kernels
from ..kernels.steady import unwatched
from .attentions import Mask, read_attention
from .shown import Shown
from .steps import Now, Obstacle, Step, Survey, on_read
from .swaps import swap_modules

# transformers builds no mask for the first, which has no function for it. The second's shows its rule.
_RUNNING, _READING = "batchyard", "batchyard_reading"


class _Call(NamedTuple):
    how: Attention
    shared: int | None


class Hooked:
    def __init__(self, body: Any, kernels: Kernels, max_length: int) -> None:
        self._body, self._max_length, self._now = body, max_length, Now()
        self._typed = bool(getattr(body.config, "type_vocab_size", 0))
        self._calls: list[_Call] = []
        self._keys: list[Tensor] = []
        device = body.device
        body.config.use_cache = False
        body.warn_if_padding_and_no_attention_mask = lambda *_: None  # which would search the ids on the host
        swap_modules(body, kernels, self._now)
        last: Any = getattr(body, "layers", [None])[-1]
        if hasattr(last, "mlp"):
            last.mlp.forward = _OnRead(last.mlp.forward, self._now)
        for module in body.modules():
            module.packed_network = self

        AttentionMaskInterface.register(_READING, Mask.of)
        AttentionInterface.register(
            _READING, lambda module, *rest, **named: module.packed_network._read(module, *rest, **named)
        )
        AttentionInterface.register(
            _RUNNING, lambda module, *rest, **_: module.packed_network._attend(*rest[:3])
        )
        body.config._attn_implementation = _READING
        self(Survey(device))
        body.config._attn_implementation = _RUNNING
        self._keys.clear()

    def __call__(self, step: Step) -> Tensor:
        self._now.step, self._next, batch = step, 0, step.batch
        types = {"token_type_ids": batch.token_types[None]} if self._typed else {}
        positions = batch.positions[None]
        positions = positions if step.shown.shifts is None else positions + step.shown.shifts
        hooks = self._show(step.shown)
        try:
            output = self._body(input_ids=batch.token_ids[None], position_ids=positions, **types)
        finally:
            for hook in hooks:
                hook.remove()
        hidden: Tensor = output[0][0]
        return hidden

    def _show(self, shown: Shown) -> list[RemovableHandle]:
        if shown.features is None:
            return []
        changes = [(self._body.get_input_embeddings(), shown.fill)]
        changes += [(self._body.layers[n], partial(shown.deepen, n)) for n in range(len(shown.features) - 1)]
        return [module.register_forward_hook(partial(_changed, change)) for module, change in changes]

    def _read(
        self,
        module: Any,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        attention_mask: Any,
        **arguments: Any,
    ) -> tuple[Tensor, None]:
        """What a layer asks of its attention is read once, and holds for every step."""
        if not queries.shape[2] == keys.shape[2] == 1 or values.shape[3] > keys.shape[3]:
            raise Obstacle("its attention is not between its tokens, or has values wider than its keys")
        how = read_attention(module, queries, attention_mask, arguments, self._max_length)
        self._calls.append(_Call(how, next((n for n, seen in enumerate(self._keys) if seen is keys), None)))
        self._keys.append(keys)
        return self._attend(queries, keys, values)

    @unwatched
    def _attend(self, queries: Tensor, keys: Tensor, values: Tensor) -> tuple[Tensor, None]:
        call, self._next = self._calls[self._next], self._next + 1
        size, value_size = keys.shape[3], values.shape[3]
        if value_size < size:
            values = functional.pad(values, (0, size - value_size))
        out = self._now.step.attend(tuple(by_token(x) for x in (queries, keys, values)), *call)
        return out.view(1, len(out), -1, size)[..., :value_size].contiguous(), None


class _OnRead:
    """The last layer's MLP or experts, on the tokens that are read. The survey shows whether it can be."""

    def __init__(self, forward: Callable[..., Any], now: Now) -> None:
        self._forward, self._now, self._plain = forward, now, False

    def __call__(self, *inputs: Any, **named: Any) -> Any:
        if self._plain:
            return on_read(self._now.step, lambda x: self._forward(x[None])[0], inputs[0][0])[None]
        out = self._forward(*inputs, **named)
        self._plain = not named and [getattr(x, "ndim", 0) for x in (*inputs, out)] == [3, 3]
        return out


def _changed(change: Callable[[Tensor], Tensor], _module: Any, _inputs: Any, output: Tensor) -> Tensor:
    return change(output)


def by_token(x: Tensor) -> Tensor:
    """From [rows, heads, tokens, size] to [all tokens, heads, size], each token's heads side by side."""
    x = x.transpose(1, 2).flatten(0, 1)
    return x if x.stride()[1:] == (x.shape[2], 1) else x.contiguous()
