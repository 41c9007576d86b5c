"""A stand-in for the engine, for faults and scale. It sleeps instead of computing, and needs no torch.

An answer depends on the prompt, the seed and the choice, as a real one does. Words in a prompt cause faults:
CRASH kills the engine, FATAL kills its worker, HANG stops it, and HOLD keeps that row running while the file
`gate` exists. They work only with the stand-in's own tokenizer.
"""

import functools
import json
import os
import signal
import sys
import time
import zlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from batchyard.engine.model_info import EngineOptions, ModelInfo
from batchyard.engine.requests import Choice, Generated, Logprobs, Pooled, Request, Stats
from tokenizers import Tokenizer, decoders, models

EOS = 256  # every other token is a byte
ANSWER_TOKENS = 8
EMBEDDING_SIZE = 8
NOISE_SIZE = 2**16


@dataclass(frozen=True)
class StandIn:
    """An engine loader. Each step answers up to `capacity` sequences, so a large `n` takes several."""

    kind: str = "generation"
    step_seconds: float = 0
    capacity: int = 16
    dtype: str = "float32"
    gate: str | None = None
    max_length: int = 4096
    dimensions: int | None = None  # of vectors that look real; unset, a vector is one number eight times
    answer_tokens: int = ANSWER_TOKENS  # before the token that stops an answer
    tokenizer: str | None = None  # a hub name; unset, a token is a byte
    pause: str | None = None  # while this file exists, no row is answered
    mark: int = 0  # is each answer's `cached_tokens`, which so tells whose answer was stored
    pulse: str | None = None  # after each step, this file's length is the number of requests in the engine

    def __call__(self, options):
        return StandInEngine(self)

    def tokenizer_files(self):
        return hub_tokenizer_files(self.tokenizer) if self.tokenizer else tokenizer_files()

    @property
    def info(self):
        sizes = {"generation": 0, "embedding": self.dimensions or EMBEDDING_SIZE, "reward": 1}
        vocabulary = Tokenizer.from_buffer(self.tokenizer_files()["tokenizer.json"])
        return ModelInfo(
            self.kind,
            revision="stand-in",
            dtype=self.dtype,
            backend="packed",
            max_length=self.max_length,
            vocab_size=vocabulary.get_vocab_size(),
            template_hash="stand-in",
            stop_token_ids=[EOS],
            output_size=sizes[self.kind],
        )


def tokenizer_files():
    vocabulary = {f"<0x{byte:02X}>": byte for byte in range(256)}
    tokenizer = Tokenizer(models.BPE(vocabulary, [], byte_fallback=True))
    tokenizer.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    tokenizer.add_special_tokens(["</s>"])
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "</s>"}
    return {
        "tokenizer.json": tokenizer.to_str().encode(),
        "tokenizer_config.json": json.dumps(config).encode(),
        "chat_template.jinja": b"{% for message in messages %}{{ message.content }}\n{% endfor %}",
    }


@functools.cache
def hub_tokenizer_files(name):
    from huggingface_hub import hf_hub_download

    files = ("tokenizer.json", "tokenizer_config.json")
    return {file: Path(hf_hub_download(name, file)).read_bytes() for file in files}


@functools.cache
def _noise():
    return np.random.default_rng(0).standard_normal(2 * NOISE_SIZE, np.float32)


def vector(prompt, dimensions):
    """Of about unit length, and no more compressible than a model's. A fresh draw would take longer."""
    first, second = divmod(zlib.crc32(prompt), NOISE_SIZE)
    mixed = _noise()[first : first + dimensions] + _noise()[second : second + dimensions]
    return mixed * np.float32((2 * dimensions) ** -0.5)


def logprobs(token_ids, rivals):
    """Each token is the likeliest, and its rivals are other printable bytes."""
    gaps = np.random.default_rng(token_ids[:8]).exponential(size=(len(token_ids), max(rivals, 1)))
    return tuple(
        Logprobs(values[0], tuple(zip((token, *others), values[:rivals], strict=False)))
        for token, values in zip(token_ids, (-gaps.cumsum(1, np.float32)).tolist(), strict=True)
        for others in [(other for other in range(65, 127) if other != token)]
    )


@dataclass(slots=True)
class Entry:
    request: Request
    prompt: bytes
    sequences: int  # that have yet to run


class StandInEngine:
    def __init__(self, config):
        self.config = config
        self.info = config.info
        self.tokenizer_files = config.tokenizer_files
        self.entries = {}
        self.steps = self.prompt_tokens = 0

    @property
    def pending(self):
        return len(self.entries)

    def add(self, key, request, urgent=False):
        prompt = bytes([token % 256 for token in request.token_ids])
        entry = Entry(request, prompt, request.sampling.n if request.sampling else 1)
        if urgent:
            self.entries = {key: entry} | self.entries
        self.entries[key] = entry

    def abort(self, key):
        self.entries.pop(key, None)

    def step(self):
        self.steps += 1
        batch = [] if self.config.pause and Path(self.config.pause).exists() else list(self._next_batch())
        if not self.config.tokenizer:
            self._obey(b" ".join(entry.prompt for _, entry, _ in batch))
        if self.config.gate and Path(self.config.gate).exists():
            batch = [(key, entry, count) for key, entry, count in batch if b"HOLD" not in entry.prompt]
        time.sleep(self.config.step_seconds if batch else 0.05)
        results = []
        for key, entry, count in batch:
            entry.sequences -= count
            if not entry.sequences:
                del self.entries[key]
                self.prompt_tokens += len(entry.request.token_ids)
                results.append((key, self.answer(entry.request, entry.prompt)))
        if self.config.pulse:
            Path(self.config.pulse).touch()
            os.truncate(self.config.pulse, self.pending)
        return results

    def answer(self, request, prompt):
        sampling = request.sampling
        if request.labels:
            return Pooled(vector(prompt, len(request.labels)) * 4)
        if sampling is None and self.config.dimensions:
            return Pooled(vector(prompt, self.config.dimensions))
        if sampling is None:
            return Pooled(np.full(self.info.output_size, zlib.crc32(prompt) / 2**32, np.float32))
        choices = tuple(self._choice(prompt, sampling, index) for index in range(sampling.n))
        scored = logprobs(request.token_ids[1:], sampling.logprobs) if sampling.prompt_logprobs else None
        return Generated(choices, scored, self.config.mark)

    def stats(self):
        sequences, capacity = sum(entry.sequences for entry in self.entries.values()), self.config.capacity
        load = {"running": min(sequences, capacity), "waiting": max(sequences - capacity, 0)}
        return Stats(steps=self.steps, prompt_tokens=self.prompt_tokens, capacity=capacity, **load)

    def _next_batch(self):
        room = self.config.capacity
        for key, entry in self.entries.items():
            if room <= 0:
                return
            yield key, entry, min(entry.sequences, room)
            room -= entry.sequences

    def _obey(self, prompts):
        if b"FATAL" in prompts:
            os.kill(os.getppid(), signal.SIGKILL)
        if b"FATAL" in prompts or b"CRASH" in prompts:
            os.kill(os.getpid(), signal.SIGKILL)
        if b"HANG" in prompts:
            time.sleep(3600)

    def _choice(self, prompt, sampling, index):
        length = min(self.config.answer_tokens, sampling.max_tokens)
        digest, text = zlib.crc32(b"%s %d %d" % (prompt, sampling.seed, index)), bytearray()
        while len(text) < length:
            text += b"%08x" % digest
            digest = zlib.crc32(text[-8:], digest)
        stops = length < sampling.max_tokens
        token_ids = (*text[:length], *[EOS] * stops)
        scores = None if sampling.logprobs is None else logprobs(token_ids, sampling.logprobs)
        return Choice(token_ids, "stop" if stops else "length", scores)


if __name__ == "__main__":  # python -m support.stand_in NAME '{"kind": "reward"}'
    from batchyard.settings import Settings
    from batchyard.workers.worker import run_worker

    run_worker(Settings(), sys.argv[1], EngineOptions(sys.argv[1]), StandIn(**json.loads(sys.argv[2])))
