"""From logits to each sequence's next token, and whether it ends there. Every back end samples here."""

import hashlib
import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ..kernels.interface import Adjusting, Choosing, Entries, Kernels
from ..kernels.transfers import Download, upload
from ..model_info import ModelInfo
from ..requests import Failed, Logprobs, Sampling
from ..scheduling.penalties import NO_PENALTIES, Marks, Penalties
from ..scheduling.sequences import Pending, Sequence
from ..scheduling.stops import Spellings, StopTexts
from . import logprobs
from .grammar import Grammars
from .rules import Rules

_Rows = list[tuple[Sequence, Sampling]]


class Draw(NamedTuple):
    """Tokens that the device may still be choosing."""

    rows: _Rows
    tokens: Tensor
    download: Download
    logprobs: Download | None  # for the rows that want them


class Sampler:
    def __init__(self, kernels: Kernels, tokenizer: Any, info: ModelInfo, rules: Rules) -> None:
        self.generated_tokens = 0
        self.rules = rules
        self._kernels = kernels
        self._vocab_size = info.vocab_size
        self._spellings = Spellings(tokenizer)
        self._grammars = Grammars(tokenizer, info.vocab_size, info.stop_token_ids)

    def start(self, pending: Pending) -> list[Sequence]:
        """The request's sequences; none if it has failed."""
        request, sampling = pending.request, pending.request.sampling
        if sampling is None:
            return [Sequence(pending, 0, list(request.token_ids))]
        sequences = [
            Sequence(pending, index, list(request.token_ids)) for index in range(pending.sequence_count)
        ]
        for sequence in sequences:
            digest = hashlib.blake2b(f"{sampling.seed}/{sequence.index}".encode(), digest_size=8).digest()
            sequence.noise_seed = int.from_bytes(digest, "little")
            sequence.penalties = Penalties.of(sampling, self.rules.context(request.token_ids))
            if sampling.stop:
                sequence.stop_texts = StopTexts(self._spellings, sampling, sequence.prompt_length)
            if sampling.grammar:
                sequence.matcher = self._grammars.start(sampling.grammar)
                sequence.takes_forced = self._may_take_forced(sampling)
                if _grammar_failed(sequence):
                    return []
        return sequences

    def draw(self, logits: Tensor, sequences: list[Sequence]) -> Draw:
        """Start choosing a token for each sequence, whose earlier tokens must all have been accepted."""
        rows = [
            (sequence, sampling) for sequence in sequences if (sampling := sequence.pending.request.sampling)
        ]
        logits = _whole_rows(logits, self._vocab_size)
        adjusted, left = self._process(logits, rows)
        tokens = self._kernels.choose(adjusted, _choosing(adjusted, left))
        safe_tokens = tokens.clamp(min=0)
        measured = None
        if tops := {
            row: top for row, (_, sampling) in enumerate(rows) if (top := sampling.logprobs) is not None
        }:
            chosen = upload(list(tops), np.int64, logits.device)
            measured = logprobs.of_tokens(logits[chosen], safe_tokens[chosen], max(tops.values()))
        return Draw(rows, safe_tokens, Download(tokens), measured)

    def accept(self, draw: Draw, with_forced: bool = False) -> list[Sequence]:
        """Append the tokens and finish the sequences that end. Returns those that had no finite logits.

        `with_forced` also appends the tokens that a grammar forces next. It is for a back end that can
        compute several new tokens of a sequence in one step.
        """
        spoiled = []
        measured = iter(logprobs.read(draw.logprobs) if draw.logprobs else ())
        for (sequence, sampling), token in zip(draw.rows, draw.download.wait()[0].tolist(), strict=True):
            sequence.awaited_row = -1
            entry = None if sampling.logprobs is None else next(measured)
            if not sequence.alive:
                continue
            if token < 0:
                spoiled.append(sequence)
                continue
            if entry:
                sequence.logprobs.append(Logprobs(entry.logprob, entry.top[: sampling.logprobs]))
            self._append(sequence, sampling, token)
            while with_forced and sequence.takes_forced and sequence.alive:
                assert sequence.matcher
                if (token := self._grammars.forced(sequence.matcher)) is None:
                    break
                self._append(sequence, sampling, token)
        return spoiled

    def _may_take_forced(self, sampling: Sampling) -> bool:
        """Not if the row wants the token's logprob, or if something else may forbid the token."""
        ruled = sampling.model_rules and (self.rules.forbid_any or self.rules.processors)
        bans = not all(math.isfinite(bias) for _, bias in sampling.logit_bias)
        return sampling.logprobs is None and not (sampling.prompt_logprobs or ruled or bans)

    def _append(self, sequence: Sequence, sampling: Sampling, token: int) -> None:
        self.generated_tokens += 1
        sequence.tokens.append(token)
        if sequence.penalties:
            sequence.penalties.count(token)
        matcher = sequence.matcher
        if matcher and not matcher.consume_token(token) and _grammar_failed(sequence):
            return
        if (
            token in sampling.stop_token_ids
            or (matcher and matcher.is_stopped())
            or (sequence.stop_texts and sequence.stop_texts.are_met(sequence.tokens))
        ):
            sequence.finish("stop")
        elif len(sequence.tokens) == sequence.max_length:
            sequence.finish("length")

    def _process(self, logits: Tensor, rows: _Rows) -> tuple[Tensor, _Rows]:
        """The logits to draw from, and what is left to do of each row's sampling."""
        processors = self.rules.processors
        if not processors:
            return self._adjust(logits, rows), rows
        logits, left = logits.to(torch.float32, copy=True), list(rows)
        ruled = {row: sequence for row, (sequence, sampling) in enumerate(rows) if sampling.model_rules}
        prompts = {row: sequence.pending.request.token_ids for row, sequence in ruled.items()}
        read = {row: [*self.rules.context(prompts[row]), *sequence.answer] for row, sequence in ruled.items()}
        for row in ruled:
            logits[row] = processors.before_penalties(logits[row], prompts[row], read[row])
        logits = self._adjust(logits, rows)
        for row, sequence in ruled.items():
            answered, sampling = len(sequence.answer), rows[row][1]
            logits[row], rest = processors.after_penalties(logits[row], read[row], answered, sampling)
            left[row] = (sequence, rest)
        return logits, left

    def _adjust(self, logits: Tensor, rows: _Rows) -> Tensor:
        """Apply biases, bans, penalties and grammars, in that order, to a copy of the logits."""
        device = logits.device
        penalties = [sequence.penalties or NO_PENALTIES for sequence, _ in rows]
        biases = [each.biases for each in penalties]
        for row, (sequence, sampling) in enumerate(rows) if self.rules.forbid_any else ():
            if sampling.model_rules:
                forbidden = self.rules.forbidden(sequence.pending.request.token_ids, sequence.answer)
                bans, own = [token for token in forbidden if token < logits.shape[1]], biases[row]
                biases[row] = Marks([*own.tokens, *bans], [*own.values, *[-math.inf] * len(bans)])
        adjusting = Adjusting(
            _entries(biases, device),
            _entries([each.repeats for each in penalties], device),
            _entries([each.shifts for each in penalties], device),
            *self._grammars.masks([sequence.matcher for sequence, _ in rows], device),
        )
        changes = any(part is not None for part in adjusting)
        return self._kernels.adjust(logits, adjusting) if changes else logits


def _whole_rows(logits: Tensor, vocab_size: int) -> Tensor:
    """A model may cut its logits short. Kernels take rows end to end, with a place for any biased token."""
    missing = vocab_size - logits.shape[1]
    return functional.pad(logits, (0, missing), value=-math.inf) if missing > 0 else logits.contiguous()


def _grammar_failed(sequence: Sequence) -> bool:
    if sequence.matcher and sequence.matcher.is_error():
        reason = sequence.matcher.get_error().partition("\n")[0]
        sequence.pending.finish(Failed("invalid_grammar", f"the output format cannot be enforced: {reason}"))
    return sequence.pending.closed


def _entries(rows: list[Marks], device: torch.device) -> Entries | None:
    lists = [marks.tokens for marks in rows]
    if not any(lists):
        return None
    tokens, values = bytearray().join(lists), bytearray().join([marks.values for marks in rows])
    return Entries(
        upload(list(map(len, lists)), np.int32, device),
        upload(np.frombuffer(tokens, np.int32), np.int32, device),
        upload(np.frombuffer(values, np.float32), np.float32, device),
    )


def _choosing(logits: Tensor, rows: _Rows) -> Choosing:
    device, vocabulary = logits.device, logits.shape[1]
    settings = upload([(s.temperature, s.top_p, s.min_p, -np.inf) for _, s in rows], np.float32, device)
    if limits := {
        row: s.top_k for row, (_, s) in enumerate(rows) if s.temperature and 0 < s.top_k < vocabulary
    }:
        limited, ranks = upload([list(limits), list(limits.values())], np.int64, device)
        candidates = logits if len(limits) == len(rows) else logits[limited]
        floors = candidates.topk(max(limits.values())).values.gather(1, ranks[:, None] - 1)
        settings[:, 3].index_copy_(0, limited, floors[:, 0].float())

    # SplitMix64 of (seed, position): a draw never depends on its neighbours or on earlier tries.
    seeds = np.array([sequence.noise_seed for sequence, _ in rows], np.uint64)
    positions = np.array([len(sequence.tokens) for sequence, _ in rows], np.uint64)
    keys = seeds + positions * np.uint64(0x9E3779B97F4A7C15)
    keys = (keys ^ keys >> 30) * np.uint64(0xBF58476D1CE4E5B9)
    keys = (keys ^ keys >> 27) * np.uint64(0x94D049BB133111EB)
    return Choosing(settings, upload((keys ^ keys >> 31).view(np.int64), np.int64, device))
