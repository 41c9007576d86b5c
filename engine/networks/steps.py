"""How a network reaches one step's tokens, and what its layers remember. Layers are known by their order."""

from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor

from ..cache.layout import AttentionMemory, Memory, RecurrentMemory
from ..cache.specs import Paged, Recurrent, Shared, Spec
from ..kernels.interface import Attention, Convolution, Kernels, Recurrence, Signals, StepTokens
from .shown import TEXT, Shown


class Obstacle(Exception):
    """Why a model cannot run packed."""


class Step(Protocol):
    batch: StepTokens
    read: Tensor | None  # the only tokens whose last states count, if not all do
    shown: Shown

    def attend(self, qkv: tuple[Tensor, ...], how: Attention, shared: int | None = None) -> Tensor:
        """[tokens, heads * head_size]. `shared` counts to the earlier attention whose keys these are."""

    def convolve(self, x: Tensor, how: Convolution) -> Tensor:
        """Begins a recurrent layer."""

    def recur(self, signals: Signals, how: Recurrence) -> Tensor:
        """Ends it."""


class Network(Protocol):
    def __call__(self, step: Step, /) -> Tensor:
        """The last hidden states, [tokens, width]."""


def on_read(step: Step, function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    """For work on each token alone, past the last attention. A token that nobody reads gets zeros."""
    if step.read is None:
        return function(*inputs)
    out = function(*(x.index_select(0, step.read) for x in inputs))
    return out.new_zeros((len(inputs[0]), *out.shape[1:])).index_copy_(0, step.read, out)


class Now:
    """The step that a network is running, for modules that transformers calls without it."""

    step: Step


class PackedStep:
    def __init__(
        self,
        kernels: Kernels,
        batches: list[StepTokens],
        memories: list[Memory],
        read: Tensor | None = None,
        shown: Shown = TEXT,
    ) -> None:
        self.read, self.shown = read, shown
        self.batch = batches[0]
        self._kernels = kernels
        self._batches = batches
        self._memories = iter(memories)
        self._horizons = iter(shown.horizons)

    def attend(self, qkv: tuple[Tensor, ...], how: Attention, shared: int | None = None) -> Tensor:
        memory = next(self._memories)
        assert isinstance(memory, AttentionMemory)
        (queries, keys, values), batch = qkv, self._batches[memory.table]
        if memory.cache:
            if memory.stores:
                self._kernels.store(keys, values, memory.cache, batch.slots)
            keys, values = memory.cache
        if (horizons := next(self._horizons, None)) is not None:
            how = how._replace(horizons=horizons)
        return self._kernels.attend(queries, keys, values, batch, how).flatten(1)

    def convolve(self, x: Tensor, how: Convolution) -> Tensor:
        memory = next(self._memories)
        assert isinstance(memory, RecurrentMemory)
        self._states = memory.states
        return self._kernels.convolve(x, how, memory.recent, self.batch)

    def recur(self, signals: Signals, how: Recurrence) -> Tensor:
        return self._kernels.recur(signals, how, self._states, self.batch)


class Survey:
    """A step of one token that only notes what each layer asks for."""

    def __init__(self, device: torch.device) -> None:
        self.batch = StepTokens._make(
            [torch.zeros(1, dtype=torch.int32, device=device)] * len(StepTokens._fields)
        )
        self.read: Tensor | None = None
        self.shown = TEXT
        self.specs: list[Spec] = []
        self._attentions: list[tuple[int, Paged]] = []

    def attend(self, qkv: tuple[Tensor, ...], how: Attention, shared: int | None = None) -> Tensor:
        queries, keys, _ = qkv
        spec = Paged(queries.shape[1], keys.shape[1], keys.shape[2], how.window)
        if shared is not None and self._attentions[shared][1] != spec:
            raise Obstacle("layers that share keys differ in their heads or windows")
        self._attentions.append((len(self.specs), spec))
        self.specs.append(spec if shared is None else Shared(self._attentions[shared][0]))
        return queries.flatten(1).contiguous()

    def convolve(self, x: Tensor, how: Convolution) -> Tensor:
        self._recent = (len(how.weight) - 1, x.shape[1])
        return x.contiguous()

    def recur(self, signals: Signals, how: Recurrence) -> Tensor:
        _, heads, value_size = signals.values.shape
        self.specs.append(Recurrent(self._recent, (heads, signals.keys.shape[2], value_size)))
        return signals.values.flatten(1).contiguous()


def survey(network: Network, device: torch.device) -> list[Spec]:
    network(step := Survey(device))
    if not any(isinstance(spec, Paged) for spec in step.specs):
        raise Obstacle("none of its layers uses transformers' attention interface")
    return step.specs
