"""The work that `gpu.py` gives its models, and the least time that it can take."""

import random
from typing import Any, NamedTuple

import torch
import triton
from shapes import SHAPES

_CHAT = {"temperature": 0.7, "top_k": 20, "top_p": 0.8}  # as Qwen's models ask by default
SAMPLINGS: dict[str, dict[str, Any]] = {
    "greedy": {"temperature": 0},
    "chat": _CHAT,
    "penalties": _CHAT | {"repetition_penalty": 1.05, "presence_penalty": 1.5, "frequency_penalty": 0.1},
}


class Workload(NamedTuple):
    shape: str
    rows: int
    own_tokens: int  # the most, for an encoder; its rows are spread evenly from 8 up
    new_tokens: int = 0
    prefixes: int = 0
    prefix_tokens: int = 0
    sampling: str = "greedy"
    dtype: str = "bfloat16"
    reproducible: bool = False
    shares_attention: bool = True
    repeats: int = 1
    against: str | None = None  # the workload that it varies

    def prompts(self, seed: int) -> list[list[int]]:
        rng = random.Random(seed)

        def ids(count: int) -> list[int]:
            return rng.choices(range(1000, 30000), k=count)

        if not self.new_tokens:
            return [ids(8 + row % (self.own_tokens - 7)) for row in range(self.rows)]
        prefixes = [ids(self.prefix_tokens) for _ in range(self.prefixes)] or [[]]
        return [prefixes[row % len(prefixes)] + ids(self.own_tokens) for row in range(self.rows)]


WORKLOADS = {
    "0.6B": Workload("Qwen3-0.6B", 1024, 128, 256, repeats=3),
    "0.6B-prompts": Workload("Qwen3-0.6B", 256, 1536, 256),  # a penalty reads the whole prompt
    "8B": Workload("Qwen3-8B", 256, 1024, 1024),
    "8B-short": Workload("Qwen3-8B", 128, 128, 128, repeats=3),
    "8B-long": Workload("Qwen3-8B", 6, 30000, 256),
    "8B-prefix": Workload("Qwen3-8B", 256, 32, 256, prefixes=4, prefix_tokens=4096),
    "experts": Workload("Qwen3-30B-A3B", 256, 256, 128),
    "hybrid": Workload("Qwen3.5-35B-A3B", 256, 256, 128),
    "gemma4": Workload("gemma-4-26B-A4B", 128, 1280, 128),  # longer than its window
    "gpt-oss": Workload("gpt-oss-20b", 256, 256, 128),
    "nemotron": Workload("Nemotron-3-Nano", 256, 256, 128),
    "BERT": Workload("BERT-base", 20000, 256, repeats=3),
    "BERT-float32": Workload("BERT-base", 4000, 256, dtype="float32"),
}
_VARIANTS: dict[str, tuple[str, dict[str, Any]]] = {
    "0.6B-sampled": ("0.6B", {"sampling": "chat"}),
    "0.6B-penalties": ("0.6B-prompts", {"sampling": "penalties"}),
    "8B-sampled": ("8B-short", {"sampling": "penalties"}),
    "8B-unshared": ("8B-prefix", {"shares_attention": False}),
    **{
        f"{name}-reproducible": (name, {"reproducible": True}) for name in ("8B", "8B-long", "hybrid", "BERT")
    },
}
WORKLOADS |= {
    name: WORKLOADS[plain]._replace(against=plain, **how) for name, (plain, how) in _VARIANTS.items()
}


class Costs(NamedTuple):
    """A decoder's sizes, in numbers and not bytes."""

    dense: int  # weights that every token uses, without the embeddings and the language head
    experts: int
    chosen: float  # the share of the experts that one token uses
    head: int
    attentions: list[tuple[int, int, int]]  # the widths of queries and of keys, and any window
    state: int  # recurrent, for one row

    @classmethod
    def of(cls, model: Any) -> "Costs":
        config, body = model.config, model.base_model
        modules = list(body.modules())
        stacks = [w for m in modules if hasattr(m, "is_concatenated") for w in m.parameters()]
        experts = sum(weight.numel() for weight in stacks)
        chosen = getattr(config, "top_k_experts", None) or getattr(config, "num_experts_per_tok", 0)
        head = config.vocab_size * config.hidden_size
        attentions = [
            (m.o_proj.in_features, m.k_proj.out_features, getattr(m, "sliding_window", None) or 0)
            for m in modules
            if hasattr(m, "k_proj")
        ]
        state = sum(
            m.value_dim * m.head_k_dim if hasattr(m, "value_dim") else m.intermediate_size * m.ssm_state_size
            for m in modules
            if hasattr(m, "A_log")
        )
        dense = sum(weight.numel() for weight in body.parameters()) - experts - head
        return cls(dense, experts, chosen / len(stacks[0]) if stacks else 0.0, head, attentions, state)


class Ceilings(NamedTuple):
    flops: float
    bytes_per_second: float

    @classmethod
    def measure(cls) -> "Ceilings":
        a, b = torch.randn(2, 8192, 8192, device="cuda", dtype=torch.bfloat16)
        source, target = torch.randn(2, 2**29, device="cuda")
        product = triton.testing.do_bench(lambda: a @ b.T, warmup=5, rep=20, return_mode="median")
        copy = triton.testing.do_bench(lambda: target.copy_(source), return_mode="median")
        return cls(2e3 * 8192**3 / product, 2e3 * source.nbytes / copy)

    def roofline_seconds(self, work: Workload) -> float:
        """Prefill at the matrix rate. Each decode step, with every row in it, at the tighter ceiling."""
        shape = SHAPES[work.shape]
        if shape.encoder:
            config = shape.config()
            width, layers = config.hidden_size, config.num_hidden_layers
            weights = layers * (4 * width**2 + 2 * width * config.intermediate_size)
            lengths = [len(prompt) for prompt in work.prompts(0)]
            return sum(2 * weights * n + 4 * layers * width * n**2 for n in lengths) / self.flops
        costs = Costs.of(shape.build("meta"))
        used = costs.dense + costs.experts * costs.chosen

        def products(first: int, end: int) -> float:
            """For one row's tokens at these positions."""
            seen = sum(
                queries * min(position + 1, window or end)
                for queries, _, window in costs.attentions
                for position in range(first, end)
            )
            return 2 * used * (end - first) + 4 * seen

        shared, length = work.prefix_tokens, work.prefix_tokens + work.own_tokens
        seconds = (work.prefixes * products(0, shared) + work.rows * products(shared, length)) / self.flops
        weights = costs.dense + costs.head + costs.experts * (1 - (1 - costs.chosen) ** work.rows)
        for end in range(length + 1, length + work.new_tokens):
            held = work.prefixes * shared + work.rows * (end - shared)
            cached = sum(keys * min(held, work.rows * window or held) for _, keys, window in costs.attentions)
            read = 2 * weights + 4 * cached + 8 * work.rows * costs.state  # a state is also written
            computed = work.rows * (products(end - 1, end) + 2 * costs.head)
            seconds += max(read / self.bytes_per_second, computed / self.flops)
        return seconds
