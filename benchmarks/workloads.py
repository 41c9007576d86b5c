"""The CPU workloads, built from GSM8K's test set and the STS Benchmark's."""

import csv
import json
from pathlib import Path
from typing import Any, NamedTuple

GENERATOR = "HuggingFaceTB/SmolLM2-135M-Instruct"
EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
ONNX_INT8 = ("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx")
PEERS = {
    "chat": ["engine-no-reproducible", "transformers", "vllm"],
    "few-shot": ["vllm"],
    "moe": ["engine-no-reproducible", "vllm"],
    "hybrid": ["engine-no-reproducible", "vllm"],
    "embed": ["sentence-transformers", "vllm", "service-int8", "onnxruntime-int8"],
    "reward": ["transformers", "vllm"],
    "small-jobs": ["service-one-row-jobs"],
}
_SEEDED = {"num_hidden_layers": 12, "hidden_size": 768, "intermediate_size": 2048}
_SEEDED |= {
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 128,
    "max_position_embeddings": 8192,
}
_EXPERTS = {"num_experts": 32, "num_experts_per_tok": 4, "moe_intermediate_size": 384}
_DELTA = {"linear_num_key_heads": 4, "linear_num_value_heads": 8}
SEEDED = {
    "moe": {"model_type": "qwen3_moe", **_SEEDED, **_EXPERTS, "norm_topk_prob": True},
    "hybrid": {"model_type": "qwen3_5_text", **_SEEDED, **_DELTA},
}


class Workload(NamedTuple):
    kind: str
    model: str
    dtype: str
    rows: list[Any]  # conversations, or texts to embed
    max_tokens: int = 0


def build(name: str, data: Path, dtype: str, scratch: Path, chat_rows: int = 128) -> Workload:
    problems = [json.loads(line) for line in (data / "gsm8k-test.jsonl").read_bytes().splitlines()]
    questions = [problem["question"] for problem in problems]
    match name:
        case "chat":
            return Workload("generation", GENERATOR, dtype, [*map(_turns, questions[:chat_rows])], 128)
        case "moe" | "hybrid":
            folder = seeded_model(SEEDED[name], scratch / name)
            return Workload("generation", folder, dtype, [_turns(text) for text in questions[:128]], 64)
        case "small-jobs":
            return Workload("generation", GENERATOR, dtype, [_turns(text) for text in questions[:1000]], 16)
        case "few-shot":
            shots = [
                f"Question: {problem['question']}\nAnswer: {problem['answer']}\n\n" for problem in problems
            ]
            prefixes = ["".join(shots[-20:][5 * group : 5 * group + 5]) for group in range(4)]
            prompts = [f"{prefixes[row % 4]}Question: {questions[row]}\nAnswer:" for row in range(64)]
            return Workload("generation", GENERATOR, dtype, [_turns(prompt) for prompt in prompts], 64)
        case "embed":
            sentences = [sentence for row in sts_pairs(data) for sentence in row[:2]]
            return Workload("embedding", EMBEDDER, dtype, list(dict.fromkeys(sentences + questions)))
        case "reward":
            rows = [_turns(questions[row // 4], problems[row]["answer"]) for row in range(96)]
            return Workload("reward", _reward_model(scratch), dtype, rows)
    raise ValueError(name)


def sts_pairs(data: Path) -> list[list[str]]:
    """Two sentences, and how alike people found them."""
    with (data / "stsb-en-test.csv").open(encoding="utf-8", newline="") as file:
        return list(csv.reader(file))


def _turns(*texts: str) -> list[dict[str, str]]:
    return [{"role": role, "content": text} for role, text in zip(("user", "assistant"), texts, strict=False)]


def seeded_model(settings: dict[str, Any], folder: Path) -> str:
    """Random weights, with the generator's tokenizer."""
    import torch
    import transformers

    torch.manual_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(GENERATOR)
    config = transformers.AutoConfig.for_model(
        **settings, vocab_size=len(tokenizer), eos_token_id=tokenizer.eos_token_id
    )
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def _reward_model(scratch: Path) -> str:
    """The generator, with a seeded one-label head."""
    import torch
    import transformers

    torch.manual_seed(0)
    folder = scratch / "reward-model"
    transformers.AutoModelForSequenceClassification.from_pretrained(GENERATOR, num_labels=1).save_pretrained(
        folder
    )
    transformers.AutoTokenizer.from_pretrained(GENERATOR).save_pretrained(folder)
    return str(folder)
