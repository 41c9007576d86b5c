"""How an embedder makes its vector and a reranker its score, as in sentence-transformers."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from ..model_info import PAIR_ROLES, Kind, ModelError
from ..networks.families import is_causal
from ..networks.heads import HIDDEN, LOGITS, Pooler
from . import layers
from .files import ModelFiles
from .framing import Framing, read_framing
from .labels import classifier_facts
from .layers import CAUSAL_LOGITS, SCORES, TOKENS, VECTOR, Layer
from .transformer import SETTINGS_FILE, USAGE_FILE, Transformer

GENERATION, FEATURES, CLASSIFICATION = "text-generation", "feature-extraction", "sequence-classification"
IMAGE_TEXT = "image-text-to-text"

_TASKS = {  # what is read from the forward pass unless the files say, and its name among the modules
    FEATURES: ("last_hidden_state", TOKENS),
    CLASSIFICATION: ("logits", SCORES),
    GENERATION: ("logits", CAUSAL_LOGITS),
    "any-to-any": ("logits", CAUSAL_LOGITS),
}
_UNSTATED_LENGTH = 2**24  # a tokenizer that knows no length states a huge one


@dataclass(frozen=True, slots=True)
class Recipe:
    kind: Kind
    task: str  # which of transformers' heads is loaded
    max_length: int | None  # the length that the model's authors use
    facts: Mapping[str, Any] = field(default_factory=dict)  # fields of ModelInfo
    pooler: Pooler | None = None
    label_ids: tuple[int, ...] = ()  # the language head is cut down to these tokens
    obstacle: str | None = None  # to the packed back end

    @property
    def pools_tokens(self) -> bool:
        """Then a body's own pooler, such as BERT's, is never read."""
        return bool(self.task == FEATURES and self.pooler and self.pooler.modes)


def read_recipe(
    files: ModelFiles, kind: Kind, transformer: Transformer, route: str | None, device: torch.device
) -> Recipe:
    config, stated_length = transformer.config, transformer.tokenizer.model_max_length
    # A decoder's tokenizer often states a length that has nothing to do with the model's.
    trusted = transformer.declared or config.is_encoder_decoder or kind == "embedding"
    trusted = trusted or (kind == "reward" and not is_causal(config))
    length = stated_length if trusted and stated_length < _UNSTATED_LENGTH else None
    routed = any(module.routed for module in files.modules)
    routed = routed or "task" in str(transformer.tokenizer.chat_template)
    if route and not (kind == "embedding" and (routed or route in PAIR_ROLES)):
        raise ModelError(f"{files.name} has no route {route}; leave out --route")
    if kind == "generation":
        return Recipe(kind, GENERATION, length)

    framing = read_framing(files, kind, transformer, route)
    length = framing.max_length or length
    facts = {**framing.facts, **_prompts(files, transformer.usage, route), "route": route}
    facts["lower_case"] = transformer.settings.get("do_lower_case", False)
    task, reads, chain = (_declared if transformer.declared else _usual)(files, kind, transformer, framing)
    if task == CLASSIFICATION and not chain:
        return Recipe(
            kind, task, length, facts | {"output_size": config.num_labels} | classifier_facts(config)
        )

    pooler, pooled = _pooler(files, task, reads, chain)
    width = len(pooled.label_ids) if pooled and pooled.label_ids else _width(config, task)
    facts["output_size"] = _output_size(files, pooler, width)
    facts["normalized"] = bool(chain) and isinstance(chain[-1].function, layers.Normalize)
    facts["pool_prompt"] = pooled.pool_prompt if pooled else True
    for layer in chain:
        layer.function.requires_grad_(False).eval().to(device)
    if reads[0] == "hidden_states":
        config.output_hidden_states = config.get_text_config().output_hidden_states = True
    packs = pooled and reads in (HIDDEN, LOGITS)
    obstacle = None if packs else f"its modules read the {reads[0]} of its forward pass"
    return Recipe(kind, task, length, facts, pooler, pooled.label_ids if pooled else (), obstacle)


_Plan = tuple[str, tuple[str | int, ...], list[Layer]]  # the task, what is read of it, and the layers


def _usual(files: ModelFiles, kind: Kind, transformer: Transformer, framing: Framing) -> _Plan:
    """What sentence-transformers makes of a plain checkpoint."""
    config, tokenizer = transformer.config, transformer.tokenizer
    decoder = any(name.endswith("ForCausalLM") for name in config.architectures or [])
    if kind == "embedding":
        causal = decoder and getattr(config, "is_causal", True)
        return FEATURES, HIDDEN, [layers.pooling("lasttoken" if causal else "mean")]
    if not (decoder and framing.as_messages):
        return CLASSIFICATION, LOGITS, []
    yes, no = ids = tokenizer.convert_tokens_to_ids(["yes", "no"])
    if None in ids or tokenizer.unk_token_id in ids:
        raise ModelError(f'{files.name} has no head, and no tokens "yes" and "no" to score by')
    return GENERATION, LOGITS, [layers.logit_score(yes, no)]


def _declared(files: ModelFiles, kind: Kind, transformer: Transformer, framing: Framing) -> _Plan:
    settings = transformer.settings
    task = settings.get("transformer_task", FEATURES)
    if task not in _TASKS:
        raise files.refusal(f"the transformer_task {task} of {SETTINGS_FILE}")
    output, name = _TASKS[task]
    if modalities := settings.get("modality_config"):
        call = modalities.get("message" if framing.as_messages else "text", {})
        output, name = call.get("method_output_name"), settings.get("module_output_name", name)
        if call.get("method") != "forward":
            raise files.refusal(f"the method {call.get('method')} for text in its modality_config")
    reads = tuple(output) if isinstance(output, list) else (output,)
    outputs = ["last_hidden_state", "pooler_output"] if task == FEATURES else ["logits"]
    if not (reads in [(known,) for known in outputs] or (reads[0] == "hidden_states" and len(reads) == 2)):
        raise files.refusal(f"the method_output_name {output} in its modality_config")

    # From the answer back to the transformer. A module whose output nobody reads has no effect.
    wanted, chain = VECTOR if kind == "embedding" else SCORES, []
    if kind == "embedding" and (dimensions := transformer.usage.get("truncate_dim")):
        chain.append(Layer(VECTOR, VECTOR, layers.Truncate(dimensions)))
    for module in reversed(files.modules[1:]):
        if module.name != "Dropout" and (layer := layers.read_layer(files, module)).writes == wanted:
            wanted = layer.reads
            chain.insert(0, layer)
    if wanted != name:
        raise ModelError(f"{files.name}: nothing in its modules.json makes the {wanted} that it needs")
    return task, HIDDEN if reads == ("last_hidden_state",) else reads, chain


def _pooler(
    files: ModelFiles, task: str, reads: tuple[str | int, ...], chain: list[Layer]
) -> tuple[Pooler, Layer | None]:
    """Also the layer that pools, unless the forward pass has done that."""
    pools = [index for index, layer in enumerate(chain) if layer.modes]
    pooled_already = reads == ("pooler_output",) or (task, reads) == (CLASSIFICATION, LOGITS)
    over_vocabulary = reads == LOGITS and not pooled_already
    scores_labels = [bool(layer.label_ids) for layer in chain]
    if len(pools) != (not pooled_already) or sum(scores_labels) != over_vocabulary or any(scores_labels[1:]):
        names = ", ".join(module.name for module in files.modules)
        raise files.refusal(f"the modules {names} on the {reads[0] or 'last_hidden_state'} of {task}")
    functions = nn.Sequential(*(layer.function for layer in chain))
    if pooled_already:
        return Pooler((), functions, reads=reads), None
    at, pooled = pools[0], chain[pools[0]]
    if pooled.modes in (("cls",), ("lasttoken",)):  # the other tokens need not go through any layer
        at = 0
    return Pooler(pooled.modes, functions[at:], reads=reads, token_head=functions[:at] or None), pooled


def _width(config: Any, task: str) -> int:
    text = config.get_text_config()
    width: int = getattr(text, "word_embed_proj_dim", None) or text.hidden_size
    return config.num_labels if task == CLASSIFICATION else width


def _output_size(files: ModelFiles, pooler: Pooler, width: int) -> int:
    try:
        states = torch.zeros(1, width)
        states = pooler.token_head(states) if pooler.token_head else states
        return pooler.head(states.repeat(1, len(pooler.modes) or 1)).shape[1]
    except RuntimeError as error:
        raise ModelError(f"{files.name}: the sizes of its modules do not fit together: {error}") from None


def _prompts(files: ModelFiles, usage: Mapping[str, Any], route: str | None) -> dict[str, Any]:
    prompts = {name: text or "" for name, text in (usage.get("prompts") or {}).items()}
    default = route if route in PAIR_ROLES else usage.get("default_prompt_name")
    if default not in (None, *prompts, *PAIR_ROLES):
        raise ModelError(f"{files.name}: the default_prompt_name of {USAGE_FILE} is none of its prompts")
    return {"prompts": prompts, "default_prompt_name": default}
