"""The model as its users run it, one row at a time: plain transformers, or sentence-transformers.

It reads the model's files by itself, and must import nothing that the engine computes with. Its options name
a whole model, and in `lora` at most one adapter, as a folder. One with no name was given as MODEL.
"""

import functools
import inspect
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
import transformers
from numpy.typing import NDArray
from torch import Tensor
from transformers.image_utils import load_image
from transformers.models.auto.processing_auto import PROCESSOR_MAPPING_NAMES  # type: ignore[attr-defined]
from transformers.utils.hub import cached_file

from ..model_info import Dtype, EngineOptions, Kind, ModelError
from .adapted import adapted, adapted_tokenizer, rebased
from .rows import Row

_GREEDY: dict[str, Any] = {  # whatever the checkpoint says of searching, of lengths and of stop texts
    "do_sample": False,
    "num_beams": 1,
    "num_return_sequences": 1,
    "token_healing": False,
    **dict.fromkeys(("penalty_alpha", "guidance_scale", "dola_layers", "force_words_ids", "constraints")),
    **dict.fromkeys(("max_length", "max_time", "forced_eos_token_id", "stop_strings", "watermarking_config")),
}


@dataclass(frozen=True, slots=True)
class Expected:
    token_ids: tuple[int, ...]
    values: NDArray[np.float32]  # a vector, or logits; or for each token of an answer, all logprobs
    leads: tuple[float, ...] = ()  # by how much `generate` preferred another token to each of the answer's
    ends: frozenset[int] = frozenset()


class Reference(Protocol):
    def expect(self, row: Row, answer: tuple[int, ...]) -> Expected: ...


def load_reference(options: EngineOptions, kind: Kind, dtype: Dtype, sees: bool = False) -> Reference:
    try:
        if kind == "generation":
            return _Generator(options, dtype, sees)
        if kind == "embedding" or _is_cross_encoder(options):
            return _SentenceModel(options, kind, dtype)
        return _Classifier(options, dtype)
    except (OSError, ValueError, ImportError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise ModelError(f"{options.model} cannot be verified, as the reference fails: {reason}") from error


class _Generator:
    """`generate` is made to follow the engine's tokens, so one near-tie does not spoil the rest of a row."""

    def __init__(self, options: EngineOptions, dtype: Dtype, sees: bool) -> None:
        config = transformers.AutoConfig.from_pretrained(options.model, **_source(options))
        auto: Any = transformers.AutoModelForCausalLM
        if config.is_encoder_decoder:
            auto = transformers.AutoModelForSeq2SeqLM
        elif sees or not (
            type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING or hasattr(config, "auto_map")
        ):
            auto = transformers.AutoModelForImageTextToText
        self._tokenizer = _tokenizer(options)
        self._processor: Any = load_processor(options) if sees else None
        self._model = _placed(_pretrained(auto, options, dtype), options)
        settings = self._model.generation_config
        stated = settings.eos_token_id if isinstance(settings.eos_token_id, list) else [settings.eos_token_id]
        self._ends = frozenset({*stated, self._tokenizer.eos_token_id, *options.stop_token_ids} - {None})
        forced = settings.forced_bos_token_id if config.is_encoder_decoder else None
        self._opening = () if forced is None else (forced,)
        self._marks = []  # `generate` would apply a watermark after our own processor
        if isinstance(settings.watermarking_config, transformers.WatermarkingConfig):
            size = config.get_text_config().vocab_size
            self._marks.append(settings.watermarking_config.construct_processor(size, self._model.device))
        for name, value in _GREEDY.items():
            setattr(settings, name, value)
        settings.eos_token_id = sorted(self._ends) or None
        if settings.min_new_tokens is not None:
            settings.min_length = None

    def expect(self, row: Row, answer: tuple[int, ...]) -> Expected:
        content, tokenizer = row.content, self._tokenizer
        (messages, urls), images = row.shown(), {}
        if urls:
            text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
            made = self._processor(
                text=[text],
                images=[list(map(load_image, urls))],
                add_special_tokens=False,
                return_tensors="pt",
            )
            images = dict(made.to(self._model.device, self._model.dtype))
            ids = images.pop("input_ids")[0].tolist()
        elif isinstance(content, str) and not tokenizer.chat_template:
            ids = tokenizer.encode(content)
        else:
            turns = [{"role": "user", "content": content}] if isinstance(content, str) else content
            ids = tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_dict=False)
        tokens, leads = (*self._opening, *answer), list[float]()

        def follow(_: Tensor, scores: Tensor) -> Tensor:
            token = tokens[len(leads)]
            leads.append(float(scores.max() - scores[0, token]))
            only = torch.full_like(scores, -torch.inf)
            only[0, token] = 0
            return only

        prompt = torch.tensor([ids], device=self._model.device)
        output = self._model.generate(
            prompt,
            **images | {"attention_mask": torch.ones_like(prompt)},
            max_new_tokens=len(tokens),
            logits_processor=transformers.LogitsProcessorList([*self._marks, follow]),
            output_logits=True,
            return_dict_in_generate=True,
        )
        start = len(self._opening)
        logprobs = torch.cat(output.logits)[start:].float().log_softmax(-1)
        return Expected(tuple(ids), logprobs.cpu().numpy(), tuple(leads[start:]), self._ends)


class _Classifier:
    def __init__(self, options: EngineOptions, dtype: Dtype) -> None:
        auto = transformers.AutoModelForSequenceClassification
        self._tokenizer = _tokenizer(options)
        self._model = _placed(_pretrained(auto, options, dtype), options)

    def expect(self, row: Row, answer: tuple[int, ...]) -> Expected:
        row = row if self._tokenizer.chat_template else _as_pair(row)
        inputs = _tokenized(self._tokenizer, row).to(self._model.device)
        return _expected(inputs, self._model(**inputs).logits)


class _SentenceModel:
    def __init__(self, options: EngineOptions, kind: Kind, dtype: Dtype) -> None:
        from sentence_transformers import CrossEncoder, SentenceTransformer  # a bare GPU image has none

        load: Any = functools.partial(
            SentenceTransformer if kind == "embedding" else CrossEncoder,
            device="cpu",
            local_files_only=Path(options.model).is_dir() and not options.trust_remote_code,
            model_kwargs=_exact(dtype),
            processor_kwargs={"chat_template": options.chat_template} if options.chat_template else None,
            **_source(options),
        )
        if (adapter := _adapter(options)) and (adapter / "modules.json").exists():
            with rebased(adapter, options.model) as folder:
                model = load(folder)
        else:
            model = load(options.model)
            if adapter:
                model.load_adapter(str(adapter))
                model[0].processor = adapted_tokenizer(model.tokenizer, adapter, options.trust_remote_code)
        if options.max_model_len:
            model.max_seq_length = options.max_model_len
        self._model, self._embeds = _placed(model, options), kind == "embedding"
        self._task = {"task": options.route} if options.route else {}
        self._default = options.route if options.route in ("query", "document") else model.default_prompt_name

    def expect(self, row: Row, answer: tuple[int, ...]) -> Expected:
        model, row = self._model, _as_pair(row)
        if not (self._embeds or isinstance(row.content, tuple)):  # `predict` takes only pairs
            inputs = _tokenized(model.tokenizer, row).to(model.device)
            return _expected(inputs, model(dict(inputs))["scores"])
        settings = {"prompt": model.prompts.get(row.prompt_name or self._default), **self._task}
        how = {"convert_to_tensor": True, "show_progress_bar": False, **settings}
        if self._embeds:
            values = model.encode([row.content], **how)
        else:
            values = model.predict([row.content], activation_fn=torch.nn.Identity(), **how)
        return _expected(model.preprocess([row.content], **settings), values)


def _is_cross_encoder(options: EngineOptions) -> bool:
    if _json(options, "config_sentence_transformers.json").get("model_type") == "CrossEncoder":
        return True
    template = str(_tokenizer(options).chat_template)
    return all(f"'{role}'" in template.replace('"', "'") for role in ("query", "document"))


def _as_pair(row: Row) -> Row:
    """A conversation, for a model that takes two texts: the turns before its last answer, and that."""
    if not (isinstance(row.content, list) and row.content[1:] and row.content[-1]["role"] == "assistant"):
        return row
    *asked, answer = (message["content"] for message in row.content)
    return Row(("\n\n".join(asked), answer))


def _tokenized(tokenizer: Any, row: Row) -> Any:
    content = row.content
    if isinstance(content, tuple) and tokenizer.chat_template:
        content = [{"role": "user", "content": content[0]}, {"role": "assistant", "content": content[1]}]
    if isinstance(content, list):
        return tokenizer.apply_chat_template(content, return_dict=True, return_tensors="pt")
    return tokenizer([content], return_tensors="pt")


def _expected(inputs: Any, values: Tensor) -> Expected:
    read = (
        inputs["input_ids"][0][inputs["attention_mask"][0].bool()]
        if "attention_mask" in inputs
        else inputs["input_ids"][0]
    )
    return Expected(tuple(read.tolist()), values.float().flatten().cpu().numpy())


def _tokenizer(options: EngineOptions) -> Any:
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model, **_source(options))
    processors = _json(options, "chat_template.json").get("chat_template")
    tokenizer.chat_template = options.chat_template or tokenizer.chat_template or processors
    if adapter := _adapter(options):
        tokenizer = adapted_tokenizer(tokenizer, adapter, options.trust_remote_code)
        tokenizer.chat_template = (
            not options.lora[0][0] and options.chat_template
        ) or tokenizer.chat_template
    return tokenizer


def _pretrained(auto: Any, options: EngineOptions, dtype: Dtype) -> Any:
    how, adapter = _source(options) | _exact(dtype), _adapter(options)
    return (
        adapted(auto, options.model, adapter, **how)
        if adapter
        else auto.from_pretrained(options.model, **how)
    )


def _adapter(options: EngineOptions) -> Path | None:
    return Path(options.lora[0][1]) if options.lora else None


def load_processor(options: EngineOptions) -> Any:
    """The model's own, but for its parts for video and sound, which need other packages."""
    images = transformers.AutoImageProcessor.from_pretrained(options.model, backend="pil", **_source(options))
    settings = _json(options, "preprocessor_config.json") | _json(options, "processor_config.json")
    family = transformers.AutoConfig.from_pretrained(options.model, **_source(options)).model_type
    name = settings.get("processor_class") or PROCESSOR_MAPPING_NAMES[family]
    whole = getattr(transformers, name.replace("SmolVLM", "Idefics3"))  # the same, without video
    arguments = {key: settings[key] for key in inspect.signature(whole).parameters if key in settings}
    arguments |= dict.fromkeys(whole.get_attributes())
    lenient = type(name, (whole,), {"check_argument_for_proper_class": lambda *_: None})
    return lenient(**arguments | {"image_processor": images, "tokenizer": _tokenizer(options)})


def _json(options: EngineOptions, name: str) -> Any:
    if (adapter := _adapter(options)) and (adapter / name).exists():
        return json.loads((adapter / name).read_bytes())
    path = cached_file(
        options.model, name, revision=options.revision, _raise_exceptions_for_missing_entries=False
    )
    return json.loads(Path(path).read_bytes()) if path else {}


def _source(options: EngineOptions) -> dict[str, Any]:
    return {"revision": options.revision, "trust_remote_code": options.trust_remote_code}


def _exact(dtype: Dtype) -> dict[str, Any]:
    return {"dtype": getattr(torch, dtype), "attn_implementation": "eager"}  # sdpa drops softcaps


def _placed(model: Any, options: EngineOptions) -> Any:
    try:
        return model.to(options.device or ("cuda" if torch.cuda.is_available() else "cpu")).eval()
    except torch.OutOfMemoryError:  # in float32 it takes twice what the engine did
        return model.to("cpu").eval()
