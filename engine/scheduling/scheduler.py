"""Decides what each step computes: continuous batching, chunked prefill, shared prefixes and preemption."""

import itertools
from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

from ..cache.cache import Cache, Holding, Match
from ..cache.prefixes import Names, name_prefixes
from ..pictures import Run, end_outside, runs_of
from .sequences import Sequence


@dataclass(eq=False, slots=True)
class Seat:
    """All that the scheduler knows of a sequence, which it reads and never changes."""

    sequence: Sequence
    runs: list[Run] = field(default_factory=list)  # of its prompt's image tokens
    stretched: bool = False
    names: Names | None = None
    borrows: bool = True  # may start from what other sequences computed
    started: bool = False


class Chunk(NamedTuple):
    """The positions of one sequence that a step computes."""

    seat: Seat
    start: int
    end: int
    holding: Holding
    states: tuple[int, int]

    @property
    def sequence(self) -> Sequence:
        return self.seat.sequence

    @property
    def stands(self) -> bool:
        """False once the sequence has ended, or has to start again."""
        return self.holding.computed == self.end and self.sequence.alive


class Scheduler:
    def __init__(
        self,
        cache: Cache,
        max_sequences: int,
        max_step_tokens: int,
        short_length: int = 0,
        run_tokens: int = 0,
    ) -> None:
        """Past `short_length`, if there is one, a sequence is stretched: LongRoPE changes all its keys.

        With `run_tokens`, up to that many image tokens see one another, and a step grows to hold them.
        """
        self.cache = cache
        self.max_sequences = max_sequences
        self.max_step_tokens = max_step_tokens
        self.running: dict[Seat, Holding] = {}  # oldest first
        self.waiting: deque[Seat] = deque()
        self.urgent: deque[Seat] = deque()
        self._short_length = short_length
        self._run_tokens = run_tokens
        self._usual_answer_tokens = 256.0  # a moving average

    def add(self, sequence: Sequence) -> None:
        seat = Seat(sequence, runs_of(sequence.tokens, sequence.pending.request.images))
        self._queue(seat).append(seat)

    def next_step(self) -> list[Chunk]:
        """Chunks of one token come first, and an adapter's lie together."""
        self.cache.states.settle()
        self._retire()
        chunks: list[Chunk] = []
        budget = self.max_step_tokens
        running_before = len(self.running)
        for seat in list(self.running):
            if seat in self.running and (chunk := self._advance(seat, budget)):
                budget -= chunk.end - chunk.start
                chunks.append(chunk)
        if len(self.running) == running_before:  # nobody was preempted
            chunks += self._admit(budget)
        return sorted(chunks, key=lambda c: (c.end - c.start > 1, c.sequence.pending.request.adapter or ""))

    def preempt(self, seat: Seat) -> None:
        """Take a running sequence's pages away. It keeps its tokens, and is the next to run again."""
        self.cache.release(self.running.pop(seat))
        self._queue(seat).appendleft(seat)

    def distrust(self, seat: Seat) -> bool:
        """Share no more of what it has computed or borrowed. False if it has already run on its own."""
        self.cache.forget(self._names(seat))
        borrowed, seat.borrows = seat.borrows, False
        if borrowed and seat in self.running:
            self.preempt(seat)
        return borrowed

    def start_over(self) -> None:
        """Trust nothing in the cache: a scheduled step did not run."""
        for seat in reversed(list(self.running)):
            self.preempt(seat)
        self.cache.forget_all()

    def _queue(self, seat: Seat) -> deque[Seat]:
        return self.urgent if seat.sequence.pending.urgent else self.waiting

    def _retire(self) -> None:
        for seat in list(self.running):
            sequence = seat.sequence
            if not sequence.alive:
                self.cache.release(self.running.pop(seat))
                if sequence.finished:
                    answer_tokens = len(sequence.tokens) - sequence.prompt_length
                    self._usual_answer_tokens += (answer_tokens - self._usual_answer_tokens) / 64
            elif self._short_length and seat.stretched != self._is_stretched(sequence):
                self.preempt(seat)

    def _admit(self, budget: int) -> list[Chunk]:
        chunks: list[Chunk] = []
        passed: list[Seat] = []  # they wait for a snapshot, and keep their places
        while budget > 0 and len(self.running) + len(passed) < self.max_sequences:
            if not (queue := self.urgent or self.waiting):
                break
            seat = queue.popleft()
            if not seat.sequence.alive:
                continue
            match = self.cache.match(reusable := self._reusable(seat))
            if self.cache.will_hold_more(reusable, match):
                passed.append(seat)
            elif self._start(seat, match):
                chunk = self._advance(seat, budget)
                assert chunk, "its pages were set aside"
                budget -= chunk.end - chunk.start
                chunks.append(chunk)
            else:
                passed.append(seat)
                break
        for seat in reversed(passed):
            self._queue(seat).appendleft(seat)
        return chunks

    def _start(self, seat: Seat, match: Match) -> bool:
        sequence, length = seat.sequence, len(seat.sequence.tokens)
        if sequence.awaited_row >= 0:
            return False
        most = max(self.max_step_tokens, self._run_tokens if seat.runs else 0)
        chunk = min(length - match.pages * self.cache.layout.page_size, most)
        holding = self.cache.claim(self._names(seat), match, length, self._likely_length(sequence), chunk)
        if holding is None:
            assert self.running, "the cache holds any one sequence"
            return False
        self.running[seat] = holding
        self.cache.expect(holding, match, map(self._reusable, itertools.chain(self.urgent, self.waiting)))
        if not seat.started and sequence.index == 0:
            sequence.pending.cached_tokens = holding.computed
        seat.started = True
        return True

    def _advance(self, seat: Seat, budget: int) -> Chunk | None:
        """Its next chunk, for which the youngest sequences give up their pages, itself if need be."""
        holding = self.running[seat]
        start, branches = holding.computed, holding.thread.branches
        end = min(branches[-1].length if branches else seat.sequence.next_length, start + budget)
        if end <= start:
            return None
        if self._run_tokens:
            end = end_outside(seat.runs, start, end)
        while not self.cache.grow(holding, end, self.max_step_tokens):
            self.preempt(youngest := next(reversed(self.running)))
            if youngest is seat:
                return None
        return Chunk(seat, start, end, holding, self.cache.commit(holding, end))

    def _likely_length(self, sequence: Sequence) -> int:
        sampling = sequence.pending.request.sampling
        if sampling and (sampling.stop_token_ids or sampling.stop):
            return min(sequence.max_length, len(sequence.tokens) + round(self._usual_answer_tokens))
        return sequence.max_length

    def _is_stretched(self, sequence: Sequence) -> bool:
        return 0 < self._short_length < max(sequence.next_length, len(sequence.pending.request.token_ids))

    def _names(self, seat: Seat) -> Names:
        sequence = seat.sequence
        if seat.names is None or seat.stretched != self._is_stretched(sequence):
            seat.stretched = self._is_stretched(sequence)
            context, prompt = (
                (sequence.pending.request.scope, sequence.pending.request.adapter, seat.stretched),
                sequence.tokens[: sequence.prompt_length],
            )
            seat.names = name_prefixes(context, prompt, self.cache.layout.page_size, seat.runs)
        return seat.names

    def _reusable(self, seat: Seat) -> Names:
        """The leading pages that may come from the cache, which holds no hidden states."""
        sequence = seat.sequence
        tokens, scored = len(sequence.tokens) - 1, len(sequence.pending.prompt_logprobs)
        if sequence.scores_prompt and scored < sequence.prompt_length - 1:
            tokens = scored
        return self._names(seat)[: tokens // self.cache.layout.page_size if seat.borrows else 0]
