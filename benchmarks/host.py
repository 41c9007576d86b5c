"""What the host spends on each generated token, plain and with penalties, stop texts or a schema.

python benchmarks/host.py [--profile CASE]

The real scheduler, packing and sampler serve 256 rows with prompts of 2,048 tokens, on a real tokenizer. No
model runs, and each row "draws" a written answer. Figures are CPU time, the least of a few runs.

host    As if a GPU held the logits. Each upload costs a copy, as pinning does, and each of torch's
        operations is dispatched, on one logit.
on CPU  Logits are in memory, and the C++ kernels adjust them and draw from them on one thread, for 16 rows.
"""

import argparse
import cProfile
import json
import pstats
import random
import re
import time
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import bare  # noqa: F401
import numpy as np
import torch
from batchyard.engine.backends.packing import pack_chunks
from batchyard.engine.backends.paged import PagedStepper
from batchyard.engine.backends.readers import Reader
from batchyard.engine.cache.cache import Cache
from batchyard.engine.cache.layout import Layout
from batchyard.engine.cache.specs import Paged
from batchyard.engine.kernels import cpu, twins
from batchyard.engine.kernels.interface import Adjusting, Entries, Tiling
from batchyard.engine.model_info import ModelInfo
from batchyard.engine.requests import Request, Sampling
from batchyard.engine.sampling.rules import Rules
from batchyard.engine.sampling.sampler import Sampler
from batchyard.engine.scheduling.scheduler import Scheduler
from batchyard.engine.scheduling.sequences import Pending
from batchyard.translation.constraints import json_rule
from llguidance import LLMatcher
from llguidance.hf import from_tokenizer
from torch.utils._pytree import tree_leaves
from transformers import AutoTokenizer
from workloads import GENERATOR

ANSWER_TOKENS = 96
LAYER = Paged(32, 8, 128)
FIELDS = {
    "explanation": {"type": "string"},
    "sentiment_label": {"enum": ["positive", "negative", "neutral"]},
    "confidence_percent": {"type": "integer"},
    "needs_human_review": {"type": "boolean"},
    "key_phrases": {"type": "array", "items": {"type": "string"}},
}
SCHEMA = {"type": "object", "properties": FIELDS, "required": list(FIELDS), "additionalProperties": False}
GRAMMAR = f"start: {json_rule(SCHEMA, lenient=False)}"
STOPS = ("\n\nQuestion:", "<|im_start|>", "THE END")
CASES: dict[str, dict[str, Any]] = {
    "plain": {},
    "repetition": {"repetition_penalty": 1.1},
    "presence": {"presence_penalty": 0.5, "frequency_penalty": 0.5},
    "bias": {"logit_bias": tuple((token, -2.0) for token in range(1000, 1100))},
    "stops": {"stop": STOPS},
    "reasoning": {"stop": ("\n",), "asides": (("", "</think>"), ("<think>", "</think>"))},
    "schema": {"grammar": GRAMMAR},
}
_ONE, _ZERO = torch.tensor([[1], [0]], dtype=torch.int32)
LEAST = Adjusting(*[Entries(_ONE, _ZERO, torch.ones(1))] * 3, torch.ones(1, 1, dtype=torch.uint8), _ZERO)


class Row(NamedTuple):
    prompt: tuple[int, ...]
    prose: list[int]
    record: list[int]  # fits the schema


def make_rows(tokenizer: Any, count: int, prompt_tokens: int) -> list[Row]:
    """Of this project's manual."""
    text = "\n".join(path.read_text() for path in sorted((Path(__file__).parents[1] / "docs").glob("*.md")))
    text = re.sub("<|Question|THE END", "", text)  # no answer meets a stop text
    tokens, words, rng = tokenizer.encode(text, verbose=False), text.split(), random.Random(0)
    words = [word for word in words if word.isascii() and word.rstrip(".,").isalpha()]
    start = LLMatcher(from_tokenizer(tokenizer), GRAMMAR)

    def some(source: list[Any], length: int) -> list[Any]:
        return source[(first := rng.randrange(len(source) - length)) : first + length]

    def record() -> list[int]:
        label, phrases = (
            rng.choice(FIELDS["sentiment_label"]["enum"]),
            [" ".join(some(words, 2)) for _ in "abc"],
        )
        values = [" ".join(some(words, 30)), label, rng.randrange(100), rng.random() < 0.5, phrases]
        return _as_allowed(tokenizer, start, json.dumps(dict(zip(FIELDS, values, strict=True))))

    return [
        Row(tuple(some(tokens, prompt_tokens)), some(tokens, ANSWER_TOKENS), record()) for _ in range(count)
    ]


def _as_allowed(tokenizer: Any, matcher: LLMatcher, text: str) -> list[int]:
    """The text's own tokens, except where the grammar forces others."""
    matcher.reset()
    tokens: list[int] = []
    while text:
        tokens += matcher.compute_ff_tokens()[:1] or tokenizer.encode(text[:40], add_special_tokens=False)[:1]
        assert matcher.consume_token(tokens[-1]), matcher.get_error()
        text = text.removeprefix(tokenizer.decode(tokens[-1:]))
    return tokens


def adjust_apart(logits: torch.Tensor, adjusting: Adjusting) -> torch.Tensor:
    """Masks are written straight to pinned memory."""
    for part in tree_leaves(adjusting[:3]):
        if part is not None:
            part.clone()
    twins.adjust(
        torch.zeros(1, 1),
        Adjusting(
            *(least if part is not None else None for part, least in zip(adjusting, LEAST, strict=True))
        ),
    )
    return logits


class Scripted(Sampler):
    """Does all of a draw, and then takes each row's written token."""

    def __init__(self, tokenizer: Any, in_memory: bool) -> None:
        info = ModelInfo("generation", "", "bfloat16", "packed", 2**20, len(tokenizer))
        kernels = SimpleNamespace(adjust=cpu.adjust if in_memory else adjust_apart, choose=self._choose)
        super().__init__(kernels, tokenizer, info, Rules())
        self.answers: dict[Pending, list[int]] = {}
        self._in_memory = in_memory
        self._drawing: list[Any] = []

    def draw(self, logits: torch.Tensor, sequences: list[Any]) -> Any:
        self._drawing = sequences
        return super().draw(logits, sequences)

    def _choose(self, logits: torch.Tensor, choosing: Any) -> torch.Tensor:
        if self._in_memory:
            cpu.choose(logits, choosing)
        tokens = [self.answers[each.pending][len(each.tokens) - each.prompt_length] for each in self._drawing]
        return torch.from_numpy(np.array(tokens, np.int32))


class Run(NamedTuple):
    microseconds: float  # for each token
    steps_saved: float  # the share of tokens for which their row took no step


@torch.inference_mode()
def run(sampler: Scripted, rows: list[Row], settings: dict[str, Any], logits: torch.Tensor) -> Run:
    """Counts what the sampler does to start a row, and every step after the prompts' own."""
    prompt_tokens, results, row_steps = len(rows[0].prompt), [], 0
    layout = Layout([LAYER], 16, 2**20, torch.bfloat16)
    pages = len(rows) * layout.pages_for(prompt_tokens + 2 * ANSWER_TOKENS)
    scheduler = Scheduler(Cache(layout, pages, 0), len(rows), len(rows) * prompt_tokens)
    hidden = torch.empty(len(rows) * prompt_tokens, 0)

    def compute(chunks: list[Any], *_: Any) -> torch.Tensor:
        nonlocal row_steps
        row_steps += len(chunks)
        pack_chunks(chunks, layout, {LAYER: Tiling(64, 264, 256)})
        return hidden

    runner = SimpleNamespace(run=compute, remember=lambda _: None)
    stepper = PagedStepper(
        scheduler, runner, {None: Reader(lambda states: logits[: len(states)], None, sampler)}, overlap=False
    )
    sampler.answers = {}
    for seed, row in enumerate(rows):
        answer = row.record if "grammar" in settings else row.prose
        request = Request(row.prompt, Sampling(len(answer), seed=seed, temperature=0.7, **settings))
        sampler.answers[Pending(request, False, lambda *pair: results.append(pair))] = answer

    began = time.process_time()
    for pending in sampler.answers:
        stepper.add(pending)
    seconds = time.process_time() - began
    stepper.step()
    began = time.process_time()
    while len(results) < len(rows):
        stepper.step()
    seconds += time.process_time() - began
    assert all(list(result.choices[0].token_ids) == sampler.answers[pending] for pending, result in results)
    tokens = sum(map(len, sampler.answers.values()))
    return Run(1e6 * seconds / (tokens - len(rows)), 1 - row_steps / tokens)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--tokenizer", default=GENERATOR)
    parser.add_argument("--rows", type=int, default=256)
    parser.add_argument("--prompt-tokens", type=int, default=2048)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--profile", choices=CASES, help="show where this case's host time goes")
    options = parser.parse_args()
    torch.set_num_threads(1)
    tokenizer = AutoTokenizer.from_pretrained(options.tokenizer)
    rows = make_rows(tokenizer, options.rows, options.prompt_tokens)
    logits = (torch.randn(len(rows), len(tokenizer)) * 4).bfloat16()
    apart, here = Scripted(tokenizer, False), Scripted(tokenizer, True)
    if options.profile:
        run(apart, rows, CASES[options.profile], logits)
        with cProfile.Profile() as profile:
            run(apart, rows, CASES[options.profile], logits)
        pstats.Stats(profile).sort_stats("tottime").print_stats(15)
        return

    turns = [{name: run(apart, rows, CASES[name], logits) for name in CASES} for _ in range(options.runs)]
    host = {name: min(turn[name] for turn in turns) for name in CASES}
    print(f"{len(rows)} rows, {len(tokenizer):,} tokens in the vocabulary; microseconds for each token")
    print(f"{'':12}{'host':>8}{'x plain':>9}{'on CPU':>9}{'steps saved':>13}")
    for name, (spent, saved) in host.items():
        run(here, rows[:1], CASES[name], logits)  # compiles the kernels and the grammar
        in_memory = run(here, rows[:16], CASES[name], logits).microseconds
        print(f"{name:12}{spent:8.1f}{spent / host['plain'].microseconds:9.2f}{in_memory:9.0f}{saved:13.1%}")


if __name__ == "__main__":
    main()
