"""A few made-up rows that a packed model runs before it serves: mixed, in chunks, on a shared prefix."""

import random
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..cache.cache import Cache
from ..model_info import ModelInfo
from ..networks.steps import Obstacle
from ..requests import Request, Sampling
from ..scheduling.scheduler import Scheduler
from ..scheduling.sequences import Pending, Sequence
from .packed_model import PackedModel
from .runner import Runner

_DECODED = 4  # each row's last tokens come one at a time
_STATES = 4
# The relative error that rounding explains, and the share of tokens that must keep within it. In half
# precision a few tokens may choose other experts.
_TOLERANCE = {"float32": (1e-3, 1.0), "float16": (0.02, 0.75), "bfloat16": (0.1, 0.75)}


class Outputs(NamedTuple):
    places: list[int]  # among the rows' tokens, end to end
    hidden: Tensor


def make_rows(info: ModelInfo, shared_tokens: int = 32) -> list[list[int]]:
    """Their tokens are far from both ends of the vocabulary, where the special ones are."""
    rng, usual = random.Random(0), range(info.vocab_size // 4, info.vocab_size // 2)
    prefix = rng.choices(usual, k=shared_tokens)
    rows = [rng.choices(usual, k=7), *(prefix + rng.choices(usual, k=own) for own in (7, 6))]
    return [row[-info.max_length :] for row in rows]


def run_whole(model: PackedModel, rows: list[list[int]]) -> Outputs:
    hidden = model.forward_whole(
        [Request(tuple(row)) for row in rows], model.layout.allocate(0, 0, model.device)
    )
    return Outputs(list(range(len(hidden))), hidden)


def run_apart(model: PackedModel, rows: list[list[int]]) -> Outputs:
    """On a small cache of its own, and with attention split as it would be for a longer shared prefix."""
    layout = model.layout
    tilings = {
        kind: replace(how, shared_tokens=min(how.shared_tokens, 16)) for kind, how in model.tilings.items()
    }
    pages = sum(layout.pages_for(len(row)) for row in rows) * len(layout.tables)
    runner = Runner(
        replace(model, tilings=tilings), layout.allocate(pages, _STATES, model.device, torch.zeros), len(rows)
    )
    return run_paged(
        runner, Scheduler(Cache(layout, pages, _STATES), len(rows), 28, model.short_length), rows
    )


def run_paged(runner: Runner, scheduler: Scheduler, rows: list[list[int]]) -> Outputs:
    starts: dict[Sequence, int] = {}
    for index, row in enumerate(rows):
        prompt = row[: max(len(row) - _DECODED, 1)]
        request = Request(tuple(prompt), Sampling(len(row) - len(prompt)))
        sequence = Sequence(Pending(request, False, lambda *_: None), index, prompt)
        starts[sequence] = sum(map(len, rows[:index]))
        scheduler.add(sequence)
    places: list[int] = []
    hidden = []
    while any(sequence.alive for sequence in starts):
        if chunks := scheduler.next_step():
            hidden.append(runner.run(chunks).clone())
        for chunk in chunks:
            sequence, row = chunk.sequence, rows[chunk.sequence.index]
            places += range(starts[sequence] + chunk.start, starts[sequence] + chunk.end)
            sequence.pending.closed = chunk.end == len(row)
            if chunk.end == len(sequence.tokens) < len(row):
                sequence.tokens.append(row[chunk.end])
    return Outputs(places, torch.cat(hidden))


class Reference:
    """The plain forward pass on each row alone, taken before the model is taken apart."""

    def __init__(self, model: Any, info: ModelInfo, rows: list[list[int]]) -> None:
        self._info = info
        self._ends = torch.tensor([len(row) for row in rows]).cumsum(0) - 1
        ids = [torch.tensor([row], device=model.device) for row in rows]
        outputs = [model(input_ids=row, use_cache=False)[0] for row in ids]
        self._by_row = outputs[0].dim() == 2  # a classifier's
        self._expected = torch.cat([output if self._by_row else output[0] for output in outputs])

    def require(self, outputs: Outputs, head: Callable[[Tensor], Tensor]) -> None:
        """`head` makes of hidden states what the plain model returns."""
        if self._by_row:
            last = [outputs.places.index(end) for end in self._ends.tolist()]
            ours, theirs = head(outputs.hidden[last]).flatten()[None], self._expected.flatten()[None]
        else:
            ours, theirs = head(outputs.hidden), self._expected[outputs.places]
        if gap := excess(ours, theirs, self._info):
            raise Obstacle(f"packed, it differs from its plain forward pass by {gap:.1%}")


def excess(ours: Tensor, theirs: Tensor, info: ModelInfo) -> float:
    """The rows' relative error if it is more than rounding, and otherwise 0."""
    limit, share = _TOLERANCE["bfloat16" if info.quantize == "int8" else info.dtype]
    errors = (ours.float() - theirs.float()).norm(dim=1) / theirs.float().norm(dim=1).clamp(min=1e-6)
    error = float(errors.quantile(share))
    return 0.0 if error <= limit else error
