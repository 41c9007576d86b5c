"""Random-weight models in well-known shapes, the work given to them, and the least time that it can take."""

import random
from typing import Any, NamedTuple

import torch
import transformers
import triton

QWEN3 = {"vocab_size": 151936, "num_key_value_heads": 8, "head_dim": 128, "max_position_embeddings": 40960}
CONFIGS = {
    "Qwen3-0.6B": transformers.Qwen3Config(
        **QWEN3, hidden_size=1024, intermediate_size=3072, num_hidden_layers=28, num_attention_heads=16
    ),
    "Qwen3-8B": transformers.Qwen3Config(
        **QWEN3, hidden_size=4096, intermediate_size=12288, num_hidden_layers=36, num_attention_heads=32
    ),
    "BERT-base": transformers.BertConfig(),
}


class Workload(NamedTuple):
    shape: str
    rows: int
    own_tokens: int  # the most, for an encoder; its rows are spread evenly from 8 up
    new_tokens: int = 0
    prefixes: int = 0
    prefix_tokens: int = 0

    def prompts(self, seed: int) -> list[list[int]]:
        rng = random.Random(seed)

        def ids(count: int) -> list[int]:
            return rng.choices(range(1000, 30000), k=count)

        if not self.new_tokens:
            return [ids(8 + row % (self.own_tokens - 7)) for row in range(self.rows)]
        prefixes = [ids(self.prefix_tokens) for _ in range(self.prefixes)] or [[]]
        return [prefixes[row % len(prefixes)] + ids(self.own_tokens) for row in range(self.rows)]


WORKLOADS = {
    "0.6B": Workload("Qwen3-0.6B", 1024, 128, 256),
    "8B": Workload("Qwen3-8B", 256, 1024, 1024),
    "8B-short": Workload("Qwen3-8B", 128, 128, 128),
    "8B-prefix": Workload("Qwen3-8B", 256, 32, 256, prefixes=4, prefix_tokens=4096),
    "BERT": Workload("BERT-base", 20000, 256),
}


def build_model(shape: str) -> Any:
    auto = transformers.AutoModel if shape == "BERT-base" else transformers.AutoModelForCausalLM
    torch.manual_seed(0)
    with torch.device("cuda"):
        return auto.from_config(CONFIGS[shape], dtype=torch.bfloat16).eval().requires_grad_(False)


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
        config = CONFIGS[work.shape]
        width, layers = config.hidden_size, config.num_hidden_layers
        if not work.new_tokens:
            weights = layers * (4 * width**2 + 2 * width * config.intermediate_size)
            return (
                sum(2 * weights * len(p) + 4 * layers * width * len(p) ** 2 for p in work.prompts(0))
                / self.flops
            )
        queries, keys = (
            config.num_attention_heads * config.head_dim,
            config.num_key_value_heads * config.head_dim,
        )
        weights = layers * width * (2 * queries + 2 * keys + 3 * config.intermediate_size)
        shared, length = work.prefixes * work.prefix_tokens, work.prefix_tokens + work.own_tokens
        pairs = shared * work.prefix_tokens / 2 + work.rows * work.own_tokens * (length - work.own_tokens / 2)
        seconds = (
            2 * weights * (shared + work.rows * work.own_tokens) + 4 * layers * queries * pairs
        ) / self.flops
        weights += width * config.vocab_size
        for step in range(1, work.new_tokens):
            read = 2 * weights + 4 * layers * keys * (shared + work.rows * (work.own_tokens + step))
            computed = work.rows * (2 * weights + 4 * layers * queries * (length + step))
            seconds += max(read / self.bytes_per_second, computed / self.flops)
        return seconds
