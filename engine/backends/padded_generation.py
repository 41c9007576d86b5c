"""Generation on transformers' own forward pass and cache, in a padded batch, with our sampler."""

import math
from collections import deque
from typing import Any

import torch
from torch import Tensor, nn

from ..networks.families import restarts, short_length
from ..networks.label_head import LabelHead
from ..sampling import logprobs
from ..sampling.sampler import Sampler
from ..scheduling.sequences import NOT_FINITE, Pending, Sequence
from ..vision.padding import PaddedImages
from .padded import accepted_inputs, pad, take_alike
from .padded_batch import PaddedBatch
from .stepper import Occupancy, pooled_results

_UNMASKED = ("recurrent_gemma",)  # its convolution reads the padding
_HELD_STEPS = 4  # a batch takes in rows until its padded prompts come to this many steps' tokens
_LEAST_FREE = 1 / 8  # of a batch, before rows join it: their prompts take a forward pass of their own


class PaddedGeneration:
    def __init__(
        self,
        model: Any,
        labels: LabelHead,
        sampler: Sampler,
        max_rows: int,
        max_step_tokens: int,
        image_axis: int = 0,
    ) -> None:
        self._images = PaddedImages(model, image_axis)
        self._model = model
        self._labels = labels
        self._sampler = sampler
        self._max_rows = self._full_rows = max_rows
        self._max_step_tokens = max_step_tokens
        self._accepted = accepted_inputs(model)
        names = ("cache", "past_key_values", "cache_params")
        self._cache_name = next((name for name in names if name in self._accepted), None)
        config = model.config
        self._seq2seq = config.is_encoder_decoder
        # Padding on the left is harmless only to a model that can be told its positions, and masks it.
        pads = self._seq2seq or ("position_ids" in self._accepted and config.model_type not in _UNMASKED)
        self._same_length = bool(short_length(config)) or not pads
        self._restart_length = config.original_max_position_embeddings if restarts(config) else 0
        # A stateful model keeps something of its rows outside the cache's keys and values.
        self._regroups = not (self._same_length or self._seq2seq or getattr(model, "_is_stateful", False))
        self._waiting: deque[Pending] = deque()
        self._unstarted: dict[Pending, list[Sequence]] = {}
        self._taken: list[Sequence] = []  # in this step, and not yet in the batch
        self._batch: PaddedBatch | None = None

    def add(self, pending: Pending) -> None:
        self._unstarted[pending] = self._sampler.start(pending)
        if pending.urgent:
            self._waiting.appendleft(pending)
        else:
            self._waiting.append(pending)

    def step(self) -> None:
        """A token for each row of the batch, and the first for some newcomers if it has room."""
        if not self._running():
            self._batch = None
        newcomers = self._take_newcomers()
        if batches := [batch for batch in (self._batch, newcomers) if batch]:
            logits = torch.cat([self._next_logits(batch) for batch in batches])
            sequences = [sequence for batch in batches for sequence in batch.sequences]
            rows = [row for row, sequence in enumerate(sequences) if sequence.alive]
            draw = self._sampler.draw(logits[rows], [sequences[row] for row in rows])
            for sequence in self._sampler.accept(draw):
                sequence.pending.finish(NOT_FINITE)
            self._batch = batches[0]
            if newcomers is self._batch:
                self._regroups = self._regroups and self._batch.has_plain_cache()
            if self._regroups and any(sequence.alive for sequence in sequences):
                self._batch.regroup(*batches[1:])
        self._taken = []

    def shrink(self) -> bool:
        """The batch starts again from its prompts. Seeds make it draw the same tokens."""
        sequences = dict.fromkeys([*(self._batch.sequences if self._batch else ()), *self._taken])
        pendings = dict.fromkeys(sequence.pending for sequence in sequences)
        self._max_rows = max(1, len(sequences) // 2)
        self._batch, self._taken = None, []
        for pending in pendings:
            pending.choices.clear()
            self.add(pending)
        return len(pendings) > 1

    def grow(self) -> None:
        self._max_rows = min(2 * self._max_rows, self._full_rows)

    def occupancy(self) -> Occupancy:
        return Occupancy(len(self._running()), len(self._waiting), self._max_rows)

    def _running(self) -> list[Sequence]:
        return [sequence for sequence in self._batch.sequences if sequence.alive] if self._batch else []

    def _room(self) -> int:
        """The rows that may start now. None overtakes the oldest, so a long prompt's turn comes."""
        if self._batch is None:
            return self._max_rows
        if not self._regroups:
            return 0
        running, oldest = self._running(), self._waiting[0]
        widest = max(len(oldest.request.token_ids), *(sequence.prompt_length for sequence in running))
        most = min(self._max_rows, _HELD_STEPS * self._max_step_tokens // widest)
        least = 0 if oldest.urgent else min(len(self._waiting), most * _LEAST_FREE)
        room = most - len(running)
        return room if room >= max(least, oldest.sequence_count) else 0

    def _take_newcomers(self) -> PaddedBatch | None:
        while self._waiting and self._waiting[0].closed:
            del self._unstarted[self._waiting.popleft()]
        if not (self._waiting and (room := self._room())):
            return None
        taken = take_alike(self._waiting, room, self._max_step_tokens, same_length=self._same_length)
        self._taken = [sequence for pending in taken for sequence in self._unstarted.pop(pending)]
        if labelled := [each for each in self._taken if each.alive and each.pending.request.labels]:
            self._read_labels(labelled)
        for sequence in self._taken:
            if sequence.scores_prompt and sequence.alive and len(sequence.tokens) > 1:
                self._score_prompt(sequence)
            if sequence.alive and sequence.max_length == len(sequence.tokens):
                sequence.finish("length")
        sequences = [sequence for sequence in self._taken if sequence.alive]
        if not sequences:
            return None
        prompts = [sequence.tokens for sequence in sequences]
        ids, mask = pad(prompts, 0, self._model.device, left=not self._seq2seq)
        if not self._seq2seq:
            return PaddedBatch(sequences, ids, mask)
        states = self._model.get_encoder()(input_ids=ids, attention_mask=mask)
        openings = ids.new_tensor([self._sampler.rules.opening] * len(prompts))
        return PaddedBatch(sequences, openings, mask, {"encoder_outputs": states, "attention_mask": mask})

    def _next_logits(self, batch: PaddedBatch) -> Tensor:
        if batch is self._batch:
            batch.append_drawn()
        if self._restart_length and batch.ids.shape[1] == self._restart_length + 1:
            batch.cache = None
        start = 0 if batch.cache is None else -1
        if self._seq2seq:
            inputs = {"decoder_input_ids": batch.ids[:, start:], **batch.encoded}
        else:
            inputs = {"input_ids": batch.ids[:, start:]}
            if not self._same_length:
                positions = (batch.mask.cumsum(1) - 1).clamp(min=0)
                inputs |= {"attention_mask": batch.mask, "position_ids": positions[:, start:]}
            inputs |= self._images.inputs(batch.sequences, batch.ids, batch.mask, start)
        options: dict[str, Any] = (
            {self._cache_name: batch.cache, "use_cache": True} if self._cache_name else {}
        )
        if "logits_to_keep" in self._accepted:
            options["logits_to_keep"] = 1
        output = self._model(**inputs, **options)
        batch.cache = output.get(self._cache_name)
        logits: Tensor = output.logits[:, -1]
        return logits

    def _read_labels(self, sequences: list[Sequence]) -> None:
        ids, mask = pad([sequence.tokens for sequence in sequences], 0, self._model.device, left=True)
        pendings = [sequence.pending for sequence in sequences]
        values = self._labels.read(
            lambda: self._next_logits(PaddedBatch(sequences, ids, mask)), [each.request for each in pendings]
        )
        for pending, result in zip(pendings, pooled_results(values.cpu().numpy(), pendings), strict=True):
            pending.finish(result)

    def _score_prompt(self, sequence: Sequence) -> None:
        sampling = sequence.pending.request.sampling
        assert sampling
        whole = bool(sequence.pending.request.images)  # the last token may be an image's
        ids = torch.tensor([sequence.tokens[: None if whole else -1]], device=self._model.device)
        images = self._images.inputs([sequence], ids, torch.ones_like(ids), 0)
        logits = self._model(input_ids=ids, **images).logits[0, : len(sequence.tokens) - 1]
        entries = logprobs.read(
            logprobs.of_prompt(nn.Identity(), logits, sequence.tokens[1:], sampling.logprobs or 0)
        )
        sequence.pending.prompt_logprobs = entries
        if not all(math.isfinite(entry.logprob) for entry in entries):
            sequence.pending.finish(NOT_FINITE)
