"""A stand-in for the engine, for faults and scale. It sleeps instead of computing, and needs no torch.

An answer depends on the prompt, the seed and the choice, as a real one does. Words in a prompt cause faults:
CRASH kills the engine, HANG stops it, and HOLD keeps that row running while the file `gate` exists.
"""

import json
import os
import signal
import sys
import time
import zlib
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np
from batchyard.engine.model_info import EngineOptions, ModelInfo
from batchyard.engine.requests import Choice, Generated, Pooled, Stats
from tokenizers import Tokenizer, decoders, models

EOS = 256  # every other token is a byte
ANSWER_TOKENS = 8
EMBEDDING_SIZE = 8


@dataclass(frozen=True)
class StandIn:
    """An engine loader. Each step answers up to `capacity` requests."""

    kind: str = "generation"
    step_seconds: float = 0
    capacity: int = 16
    dtype: str = "float32"
    gate: str | None = None

    def __call__(self, options):
        return StandInEngine(self)

    @property
    def info(self):
        return ModelInfo(
            self.kind,
            revision="stand-in",
            dtype=self.dtype,
            backend="packed",
            max_length=4096,
            vocab_size=EOS + 1,
            template_hash="stand-in",
            stop_token_ids=[EOS],
            output_size={"generation": 0, "embedding": EMBEDDING_SIZE, "reward": 1}[self.kind],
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


class StandInEngine:
    def __init__(self, config):
        self.config = config
        self.info = config.info
        self.tokenizer_files = tokenizer_files
        self.requests = {}
        self.steps = self.prompt_tokens = 0

    @property
    def pending(self):
        return len(self.requests)

    def add(self, key, request, urgent=False):
        entry = request, bytes(token % 256 for token in request.token_ids)
        if urgent:
            self.requests = {key: entry} | self.requests
        self.requests[key] = entry

    def abort(self, key):
        self.requests.pop(key, None)

    def step(self):
        self.steps += 1
        batch = list(islice(self.requests.items(), self.config.capacity))
        if any(b"CRASH" in prompt for _, (_, prompt) in batch):
            os.kill(os.getpid(), signal.SIGKILL)
        if any(b"HANG" in prompt for _, (_, prompt) in batch):
            time.sleep(3600)
        if self.config.gate and Path(self.config.gate).exists():
            batch = [(key, (request, prompt)) for key, (request, prompt) in batch if b"HOLD" not in prompt]
        time.sleep(self.config.step_seconds if batch else 0.05)
        for key, (request, _) in batch:
            del self.requests[key]
            self.prompt_tokens += len(request.token_ids)
        return [(key, self.answer(request, prompt)) for key, (request, prompt) in batch]

    def answer(self, request, prompt):
        sampling = request.sampling
        if sampling is None:
            return Pooled(np.full(self.info.output_size, zlib.crc32(prompt) / 2**32, np.float32))
        texts = [b"%08x" % zlib.crc32(b"%s %d %d" % (prompt, sampling.seed, n)) for n in range(sampling.n)]
        if sampling.max_tokens <= ANSWER_TOKENS:
            return Generated(tuple(Choice(tuple(text[: sampling.max_tokens]), "length") for text in texts))
        return Generated(tuple(Choice((*text, EOS), "stop") for text in texts))

    def stats(self):
        running = min(self.pending, self.config.capacity)
        load = {"running": running, "waiting": self.pending - running, "capacity": self.config.capacity}
        return Stats(steps=self.steps, prompt_tokens=self.prompt_tokens, **load)


if __name__ == "__main__":  # python -m support.stand_in NAME '{"kind": "reward"}'
    from batchyard.settings import Settings
    from batchyard.workers.worker import run_worker

    run_worker(Settings(), sys.argv[1], EngineOptions(sys.argv[1]), StandIn(**json.loads(sys.argv[2])))
