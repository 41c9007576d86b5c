"""What the operator asks of a model, and what the rest of the service may know about it. Needs no torch."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

Kind = Literal["generation", "embedding", "reward"]
Backend = Literal["packed", "padded"]
Dtype = Literal["float32", "float16", "bfloat16"]
Quantization = Literal["int8", "fp8"]
InputFormat = Literal["text", "flat", "structured"]  # bare; or as messages, whose content is a text or parts
PAIR_ROLES = ("query", "document")  # of the messages that a reranker reads


class ModelError(Exception):
    """The model cannot be served as asked. The message is one line that names the cause and the remedy."""


@dataclass(frozen=True, slots=True)
class EngineOptions:
    """Which model to load and how. None leaves the choice to the model's files and the machine."""

    model: str  # a hub name or a folder
    kind: Kind | None = None
    revision: str | None = None
    device: str | None = None
    tensor_parallel: int = 1  # ranks that it is split over: GPUs from `device` on, or processes on a CPU
    dtype: Dtype | None = None
    quantize: Quantization | None = None
    reproducible: bool | None = None  # results have the same bits whatever the batch
    backend: Backend | None = None
    max_model_len: int | None = None
    chat_template: str | None = None  # Jinja source, in place of the model's own
    stop_token_ids: tuple[int, ...] = ()  # beside the model's own
    trust_remote_code: bool = False
    route: str | None = None  # sentence-transformers' `task`, for a model that treats queries differently
    lora: tuple[tuple[str, str], ...] = ()  # each adapter's name, and its folder or hub name
    ignore_weights: tuple[str, ...] = ()  # patterns for stored weights that may stay unused
    memory_fraction: float = 0.9  # of a GPU's memory, weights included; on a CPU, scales the KV cache
    eager: bool = False  # no CUDA graphs
    max_sequences: int | None = None
    max_step_tokens: int | None = None
    cache_tokens: int | None = None  # size of the KV cache
    former_revision: str | None = None  # what version 0.1 recorded, which digested a folder in another way


@dataclass(frozen=True, slots=True)
class ModelInfo:
    """A loaded model's facts. Every field survives a trip through JSON."""

    kind: Kind
    revision: str  # the hub's commit, or a digest of the files that are read from a folder
    dtype: Dtype
    backend: Backend
    max_length: int  # that this engine holds: prompt and answer together, or each for an encoder-decoder
    vocab_size: int
    quantize: Quantization | None = None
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
    lower_case: bool = False  # an embedder wants its text in lower case; its tokenizer sees to that
    # How sentence-transformers shows the model a text, or a query and its document. None: an embedder reads
    # bare text, and a reward model a user's and an assistant's turn, or with no template a sentence pair.
    input_format: InputFormat | None = None
    template_variables: Mapping[str, Any] = field(default_factory=dict)  # for those messages
    keeps_template_end: bool = True  # when those messages are cut
    add_special_tokens: bool = True  # to bare text, unless the request says
    route: str | None = None
    stop_texts: list[str] = field(default_factory=list)
    labels: list[str] | None = None  # a classifier's, in the order of its logits
    label_function: Literal["softmax", "sigmoid"] | None = None  # from those logits to probabilities
    # A generation model's decision.json, with its template as `chat_template`, and any file of a `head`.
    decision: Mapping[str, Any] | None = None
    unapplied: list[str] = field(default_factory=list)  # settings of generation_config.json that we lack
    set_length: int | None = None  # the operator's length, where that is not the model's own
    own_code: bool = False  # it runs code that it brought
    former_revision: str | None = None  # that of EngineOptions, if it stands for these very files
    image_placeholder: str | None = None  # what its chat template writes for an image; None if it takes none
    image_token_id: int | None = None  # of the tokens that an image fills
    image_tokens: int = 0  # that an image of 640x480 adds to a prompt

    @property
    def identity(self) -> dict[str, Any]:
        """The facts that decide answers."""
        return {name: value for name, value in asdict(self).items() if name not in _INCIDENTAL}

    @property
    def fingerprint(self) -> str:
        """Equal for two workers only if their answers may be mixed within one job."""
        return hashlib.sha256(json.dumps(self.identity, sort_keys=True).encode()).hexdigest()[:16]


_INCIDENTAL = (
    *("backend", "max_length", "unapplied", "former_revision"),  # one model's workers may differ here
    *("image_placeholder", "image_token_id", "image_tokens"),  # these change no answer to text
)


def as_message(role: str, text: str, input_format: InputFormat) -> dict[str, Any]:
    return {"role": role, "content": text if input_format == "flat" else [{"type": "text", "text": text}]}
