"""Steps a packed causal model over its cache, to generate, or to score and embed at the last token."""

import functools
import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..kernels.transfers import Download, upload
from ..networks.heads import Pooler
from ..requests import Failed, Request
from ..sampling import logprobs
from ..sampling.sampler import Draw, Sampler
from ..scheduling.scheduler import Chunk, Scheduler
from ..scheduling.sequences import NOT_FINITE, Pending, Sequence
from .readers import Reader
from .runner import Runner
from .stepper import Occupancy, pooled_results


class _InFlight(NamedTuple):
    """What a step will have to say once the device has run it."""

    scored: list[tuple[Chunk, Download]]  # prompt logprobs
    read: list[Chunk]  # have nothing to generate, and end with this step
    pooled: list[tuple[list[Chunk], Download]]  # those of them that have no `sampling`
    drawn: list[tuple[list[Chunk], Sampler, Draw]]


class PagedStepper:
    def __init__(
        self, scheduler: Scheduler, runner: Runner, readers: Mapping[str | None, Reader], overlap: bool
    ) -> None:
        """`readers` are by the adapter's name."""
        self._scheduler = scheduler
        self._full = (scheduler.max_sequences, scheduler.max_step_tokens)
        self._runner = runner
        self._readers = readers
        self._overlap = overlap
        self._in_flight: _InFlight | None = None

    def add(self, pending: Pending) -> None:
        head, _, sampler = self._readers[pending.request.adapter]
        if isinstance(head, Pooler):
            tokens = pending.request.token_ids[: head.read_length(pending.request)]
            self._scheduler.add(Sequence(pending, 0, list(tokens)))
            return
        for sequence in sampler.start(pending):
            self._scheduler.add(sequence)

    def step(self) -> None:
        """With overlap, a step's layers are queued before the last step is read, and its sampling after.

        The device never waits for the host, yet penalties and grammars see every earlier token. The price
        is one wasted token for each sequence that stops early.
        """
        chunks = self._scheduler.next_step()
        hidden = self._runner.run(chunks, _read_tokens(chunks)) if chunks else None
        self._collect()
        if hidden is not None:
            self._in_flight = self._launch_heads(chunks, hidden)
        if not self._overlap:
            self._collect()

    def shrink(self) -> bool:
        self._collect()
        scheduler = self._scheduler
        scheduler.start_over()
        if scheduler.max_step_tokens == 1:
            return False
        scheduler.max_step_tokens //= 2
        scheduler.max_sequences = min(scheduler.max_sequences, scheduler.max_step_tokens)
        return True

    def grow(self) -> None:
        scheduler, (sequences, tokens) = self._scheduler, self._full
        scheduler.max_step_tokens = min(2 * scheduler.max_step_tokens, tokens)
        scheduler.max_sequences = min(2 * scheduler.max_sequences, sequences)

    def occupancy(self) -> Occupancy:
        scheduler = self._scheduler
        running = sum(seat.sequence.alive for seat in scheduler.running)
        return Occupancy(running, len(scheduler.waiting) + len(scheduler.urgent), scheduler.max_sequences)

    def _launch_heads(self, chunks: list[Chunk], hidden: Tensor) -> _InFlight:
        scored = []
        read: dict[int, Chunk] = {}  # by the row of its last token
        drawn: dict[int, Chunk] = {}
        next_row = 0
        for chunk in chunks:
            sequence, start, end = chunk.sequence, chunk.start, chunk.end
            row, next_row = next_row, next_row + end - start
            if not chunk.stands:  # the step before has ended or restarted it
                continue
            if sequence.scores_prompt and (
                following := sequence.tokens[start + 1 : min(end + 1, sequence.prompt_length)]
            ):
                request = sequence.pending.request
                sampling, head = request.sampling, self._readers[request.adapter].head
                assert sampling and not isinstance(head, Pooler)
                states = hidden[row : row + len(following)]
                scored.append((chunk, logprobs.of_prompt(head, states, following, sampling.logprobs or 0)))
            if end == len(sequence.tokens):
                (drawn if end < sequence.max_length else read)[next_row - 1] = chunk

        pooled = []
        for reader, own in self._by_reader({row: chunk for row, chunk in read.items() if _pools(chunk)}):
            requests = [chunk.sequence.pending.request for chunk in own.values()]
            pooled.append((list(own.values()), Download(_pool(reader, _rows(hidden, list(own)), requests))))
        draws: list[tuple[list[Chunk], Sampler, Draw]] = []
        for (head, _, sampler), own in self._by_reader(drawn):
            assert not isinstance(head, Pooler)
            draw = sampler.draw(head(_rows(hidden, list(own))), [chunk.sequence for chunk in own.values()])
            draws.append((list(own.values()), sampler, draw))
        if draws:
            self._runner.remember(torch.cat([draw.tokens for _, _, draw in draws]))
            for row, chunk in enumerate(chunk for own, _, _ in draws for chunk in own):
                chunk.sequence.awaited_row = row
        return _InFlight(scored, list(read.values()), pooled, draws)

    def _by_reader(self, chunks: dict[int, Chunk]) -> list[tuple[Reader, dict[int, Chunk]]]:
        groups: dict[int, tuple[Reader, dict[int, Chunk]]] = {}
        for row, chunk in chunks.items():
            reader = self._readers[chunk.sequence.pending.request.adapter]
            groups.setdefault(id(reader), (reader, {}))[1][row] = chunk
        return list(groups.values())

    def _collect(self) -> None:
        if self._in_flight is None:
            return
        (scored, read, pooled, drawn), self._in_flight = self._in_flight, None
        for chunk, download in scored:
            pending = chunk.sequence.pending
            entries = logprobs.read(download)[len(pending.prompt_logprobs) - chunk.start :]  # the first stand
            pending.prompt_logprobs += entries
            if not all(math.isfinite(entry.logprob) for entry in entries):
                self._scheduler.distrust(chunk.seat)
                pending.finish(NOT_FINITE)
        for asked, download in pooled:
            results = pooled_results(download.wait()[0], [chunk.sequence.pending for chunk in asked])
            for chunk, result in zip(asked, results, strict=True):
                if isinstance(result, Failed):
                    self._spoil(chunk)
                else:
                    chunk.sequence.pending.finish(result)
        for chunk in read:
            if not _pools(chunk):
                chunk.sequence.finish("length")
        for chunks, sampler, draw in drawn:
            spoiled = sampler.accept(draw, with_forced=True)
            for chunk in chunks if spoiled else ():
                if chunk.sequence in spoiled:
                    self._spoil(chunk)

    def _spoil(self, chunk: Chunk) -> None:
        """A NaN reaches earlier tokens too (0 times NaN), so it may have come in another row's pages."""
        if not self._scheduler.distrust(chunk.seat):
            chunk.sequence.pending.finish(NOT_FINITE)


def _read_tokens(chunks: list[Chunk]) -> list[int]:
    """Those of the step's tokens whose last states a head may read."""
    read: list[int] = []
    end = 0
    for chunk in chunks:
        start, end = end, end + chunk.end - chunk.start
        read += range(start if chunk.sequence.scores_prompt else end - 1, end)
    return read


def _pool(reader: Reader, states: Tensor, requests: list[Request]) -> Tensor:
    if isinstance(reader.head, Pooler):
        return reader.head.head(states.float())
    return reader.labels.read(functools.partial(reader.head, states), requests)


def _pools(chunk: Chunk) -> bool:
    return chunk.sequence.pending.request.sampling is None


def _rows(hidden: Tensor, indices: list[int]) -> Tensor:
    if indices[-1] == len(indices) - 1:
        return hidden[: len(indices)]
    return torch.index_select(hidden, 0, upload(indices, np.int64, hidden.device))
