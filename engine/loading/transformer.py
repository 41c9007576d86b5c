"""A model's configuration and tokenizer, with what sentence-transformers' files change in them."""

import importlib.metadata
import logging
import platform
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import transformers
from packaging.specifiers import InvalidSpecifier, SpecifierSet
from tokenizers import normalizers

from ..model_info import EngineOptions, Kind, ModelError
from .files import ModelFiles

log = logging.getLogger(__name__)

USAGE_FILE, SETTINGS_FILE = "config_sentence_transformers.json", "sentence_bert_config.json"

_KINDS: dict[str, Kind] = {"SentenceTransformer": "embedding", "CrossEncoder": "reward"}
# Older versions named SETTINGS_FILE for the family.
_FAMILIES = ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
_OLD_NAMES = {
    "model_args": "model_kwargs",
    "tokenizer_args": "processor_kwargs",
    "config_args": "config_kwargs",
}
_SETTINGS = {
    *("transformer_task", "modality_config", "module_output_name", "processing_kwargs", "do_lower_case"),
    *("max_seq_length", "query_length", "document_length", "query_expansion", *_OLD_NAMES.values()),
    *("unpad_inputs", "backend"),  # which change no answer
}
_USAGE = {
    *("model_type", "prompts", "default_prompt_name", "truncate_dim", "requirements"),
    # These change no vector and no raw logit.
    *("__version__", "similarity_fn_name", "activation_fn", "keep_in_fp32_modules"),
}
# Where files come from, which code runs and in what precision is for the operator to say, not for a model.
_OPERATORS = {
    *("trust_remote_code", "revision", "code_revision", "subfolder", "token", "cache_dir"),
    *("dtype", "torch_dtype", "attn_implementation", "device_map", "low_cpu_mem_usage", "use_safetensors"),
    *("local_files_only", "proxies", "force_download"),
}
_VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt", "spiece.model", "spm.model")
_LIBRARIES = ("transformers", "tokenizers", "torch")  # those of a model's requirements that we run it with


@dataclass(frozen=True, slots=True)
class Transformer:
    config: Any
    tokenizer: Any
    declared: bool  # modules.json describes the kind of model that is served
    settings: Mapping[str, Any]  # SETTINGS_FILE; like the next, empty unless `declared`
    usage: Mapping[str, Any]  # USAGE_FILE


def declared_kind(files: ModelFiles) -> Kind | None:
    if not files.modules:
        return None
    model_type = files.read_json(USAGE_FILE, "").get("model_type", "SentenceTransformer")
    if model_type not in _KINDS:
        raise files.refusal(f"the model_type {model_type} of {USAGE_FILE}")
    return _KINDS[model_type]


def read_transformer(files: ModelFiles, kind: Kind, options: EngineOptions) -> Transformer:
    declared = kind != "generation" and declared_kind(files) == kind
    settings, usage = (_settings(files), _usage(files)) if declared else ({}, {})
    changes = _arguments(settings, "config_kwargs")
    base = files.base or files
    with explained(files):
        config = transformers.AutoConfig.from_pretrained(base.name, **changes, **base.source)
        tokenizer = (
            _adapters_tokenizer(files, base, settings, config) if files.base else _tokenizer(files, settings)
        )
    # A model that also takes images may keep its template with its processor.
    own = tokenizer.chat_template or files.read_json("chat_template.json").get("chat_template")
    tokenizer.chat_template = options.chat_template or own
    return Transformer(config, tokenizer, declared, settings, usage)


def own_template(files: ModelFiles) -> Any:
    """A chat template that is not its base's, or several by their names."""
    if path := files.find_own("chat_template.jinja"):
        return path.read_text(encoding="utf-8-sig")
    stated = files.read_own_json("tokenizer_config.json").get("chat_template")
    stated = {each["name"]: each["template"] for each in stated} if isinstance(stated, list) else stated
    return stated or files.read_own_json("chat_template.json").get("chat_template")


def refuse_others(files: ModelFiles, stated: Iterable[str], known: Iterable[str], place: str) -> None:
    if others := set(stated).difference(known):
        raise files.refusal(f"{', '.join(sorted(others))} in {place}")


@contextmanager
def explained(files: ModelFiles) -> Iterator[None]:
    """One line of ours in place of transformers' reports and tracebacks."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        yield
    except (OSError, ValueError, ImportError) as error:
        if "trust_remote_code" in str(error):
            raise ModelError(
                f"{files.name} brings its own code; allow that with --trust-remote-code"
            ) from error
        reason = str(error).strip().partition("\n")[0]
        raise ModelError(f"cannot load {files.name}: {reason}") from error
    finally:
        transformers.logging.set_verbosity(verbosity)


def _settings(files: ModelFiles) -> dict[str, Any]:
    if files.modules[0].name != "Transformer":
        raise files.refusal(f"the module {files.modules[0].name}")
    stated: dict[str, Any] = next(
        filter(None, (files.read_json(f"sentence_{family}_config.json") for family in _FAMILIES)), {}
    )
    settings = {_OLD_NAMES.get(key, key): value for key, value in stated.items() if value is not None}
    refuse_others(files, settings, _SETTINGS, SETTINGS_FILE)
    place = f"the model_kwargs of {SETTINGS_FILE}"
    refuse_others(files, _arguments(settings, "model_kwargs"), ["add_pooling_layer"], place)
    return settings


def _arguments(settings: Mapping[str, Any], key: str) -> dict[str, Any]:
    return {name: value for name, value in settings.get(key, {}).items() if name not in _OPERATORS}


def _usage(files: ModelFiles) -> dict[str, Any]:
    usage: dict[str, Any] = files.read_json(USAGE_FILE, "")
    if others := usage.keys() - _USAGE:  # on which sentence-transformers does not act either
        log.warning("%s: %s in %s is not applied", files.name, ", ".join(sorted(others)), USAGE_FILE)
    installed = {name: importlib.metadata.version(name) for name in _LIBRARIES}
    installed |= {"pytorch": installed["torch"], "python": platform.python_version()}
    for name, wanted in (usage.get("requirements") or {}).items():
        versions = wanted.get("specifier", "") if isinstance(wanted, dict) else wanted
        try:
            met = name not in installed or SpecifierSet(str(versions), True).contains(installed[name])
        except InvalidSpecifier:
            log.warning("%s: cannot read the requirement %s %s", files.name, name, versions)
            continue
        if not met:
            raise ModelError(
                f"{files.name} has {name}{versions} among the requirements of {USAGE_FILE}, "
                f"but {installed[name]} is installed"
            )
    return usage


def _adapters_tokenizer(files: ModelFiles, base: ModelFiles, settings: Mapping[str, Any], config: Any) -> Any:
    if any(map(files.find_own, _VOCABULARIES)):
        tokenizer = _tokenizer(files, settings, config=config)
        tokenizer.chat_template = tokenizer.chat_template or own_template(files) or own_template(base)
        return tokenizer
    own = files.read_own_json("special_tokens_map.json") | files.read_own_json("tokenizer_config.json")
    tokens = {
        name: own[name]
        for name in transformers.PreTrainedTokenizerBase.SPECIAL_TOKENS_ATTRIBUTES
        if own.get(name)
    }
    texts = {name: token["content"] if isinstance(token, dict) else token for name, token in tokens.items()}
    tokenizer = _tokenizer(base, settings, **texts)
    tokenizer.chat_template = own_template(files) or tokenizer.chat_template
    return tokenizer


def _tokenizer(files: ModelFiles, settings: Mapping[str, Any], **given: Any) -> Any:
    arguments = _arguments(settings, "processor_kwargs") | files.source | given
    if length := settings.get("max_seq_length"):
        arguments.setdefault("model_max_length", length)
    tokenizer = transformers.AutoTokenizer.from_pretrained(files.name, **arguments)
    if not settings.get("do_lower_case"):
        return tokenizer
    if not tokenizer.is_fast:
        return transformers.AutoTokenizer.from_pretrained(files.name, **arguments | {"do_lower_case": True})
    # Unlike str.lower, a normalizer leaves special tokens whole.
    backend = tokenizer.backend_tokenizer
    others = [] if backend.normalizer is None else [backend.normalizer]
    backend.normalizer = normalizers.Sequence([normalizers.Lowercase(), *others])
    return tokenizer
