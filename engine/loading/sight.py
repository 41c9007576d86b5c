"""Whether a model takes images, and with which processor."""

import copy
import json
import logging
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

from ..model_info import ModelError
from ..vision.preparing import process
from ..vision.processors import PROCESSOR_FILE, build_processor
from .files import ModelFiles

log = logging.getLogger(__name__)

_USUAL_SIZE = (640, 480)


@dataclass(frozen=True, slots=True)
class Sight:
    facts: Mapping[str, Any] = field(default_factory=dict)  # fields of ModelInfo
    files: Mapping[str, bytes] = field(default_factory=dict)  # which travel with the tokenizer's


def read_sight(files: ModelFiles, config: Any, tokenizer: Any) -> Sight:
    """Ask after the revision is known: one of a folder covers only what decides the answers to text."""
    whole = MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.get(config.model_type)
    if whole is None or whole not in (config.architectures or [whole]):
        return Sight()
    try:
        settings = _settings(files, config)
        return Sight(_tried(settings, config, tokenizer), {PROCESSOR_FILE: json.dumps(settings).encode()})
    except Exception as error:  # a processor may fail in any way, and the model still answers text
        log.warning("%s takes no images here: %s", files.name, str(error).strip().partition("\n")[0])
        return Sight()


def _settings(files: ModelFiles, config: Any) -> dict[str, Any]:
    from transformers.models.auto.processing_auto import PROCESSOR_MAPPING_NAMES

    settings: dict[str, Any] = files.read_json(PROCESSOR_FILE)
    images = settings.get("image_processor") or files.read_json("preprocessor_config.json")
    if not images:
        raise ModelError(f"it has no image processor in {PROCESSOR_FILE} or preprocessor_config.json")
    name = settings.get("processor_class") or images.get("processor_class")
    name = name or PROCESSOR_MAPPING_NAMES[config.model_type]
    return settings | {"processor_class": name, "image_processor": images}


def _tried(settings: Mapping[str, Any], config: Any, tokenizer: Any) -> dict[str, Any]:
    """We prepare each image on its own, which must come to the prompt that the processor makes."""
    from PIL import Image

    token_id = getattr(config, "image_token_id", None)
    if token_id is None or config.is_encoder_decoder:
        raise ModelError("its images are not tokens of its prompt")
    processor = build_processor(settings, copy.deepcopy(tokenizer))
    picture = process(processor, token_id, "", Image.new("RGB", _USUAL_SIZE))
    ids = tokenizer(picture.text, add_special_tokens=False).input_ids
    if not 0 < picture.tokens == ids.count(token_id):
        raise ModelError(f"its processor does not write the image token {token_id} of config.json")
    return {"image_placeholder": processor.image_token, "image_token_id": token_id, "image_tokens": len(ids)}
