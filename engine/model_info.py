"""What the operator asks of a model, and what the rest of the service may know about it. Needs no torch."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Literal

Kind = Literal["generation", "embedding", "reward"]
Backend = Literal["packed", "padded"]
Dtype = Literal["float32", "float16", "bfloat16"]


class ModelError(Exception):
    """The model cannot be served as asked. The message is one line that names the cause and the remedy."""


@dataclass(frozen=True, slots=True)
class EngineOptions:
    """Which model to load and how. None leaves the choice to the model's files and the machine."""

    model: str  # a hub name or a folder
    kind: Kind | None = None
    revision: str | None = None
    device: str | None = None
    dtype: Dtype | None = None
    backend: Backend | None = None
    max_model_len: int | None = None
    chat_template: str | None = None  # Jinja source, in place of the model's own
    stop_token_ids: tuple[int, ...] = ()  # beside the model's own
    trust_remote_code: bool = False
    memory_fraction: float = 0.9  # of a GPU's memory, weights included; on a CPU, scales the KV cache
    eager: bool = False  # no CUDA graphs
    max_sequences: int | None = None
    max_step_tokens: int | None = None
    cache_tokens: int | None = None  # size of the KV cache


@dataclass(frozen=True, slots=True)
class ModelInfo:
    """A loaded model's facts. Every field survives a trip through JSON."""

    kind: Kind
    revision: str  # the hub's commit, or a digest of a folder's files
    dtype: Dtype
    backend: Backend
    max_length: int  # prompt and answer together; each on its own for an encoder-decoder
    vocab_size: int
    template_hash: str | None = None  # None without a chat template
    encoder_decoder: bool = False
    stop_token_ids: list[int] = field(default_factory=list)
    # What generation_config.json states, under Sampling's names; do_sample=false gives temperature 0.
    sampling_defaults: Mapping[str, float] = field(default_factory=dict)
    output_size: int = 0  # an embedding's dimensions, or a head's labels
    normalized: bool = False  # embeddings have unit length
    prompts: Mapping[str, str] = field(default_factory=dict)  # an embedder's named prefixes
    default_prompt_name: str | None = None
    pool_prompt: bool = True  # False: set Request.pool_from past the prefix
    lower_case: bool = False  # an embedder wants its text in lower case

    @property
    def fingerprint(self) -> str:
        """Equal for two workers only if their answers may be mixed within one job."""
        return hashlib.sha256(json.dumps(asdict(self), sort_keys=True).encode()).hexdigest()[:16]
