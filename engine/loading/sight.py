"""Whether a model takes images, and with which processor."""

import copy
import functools
import json
import logging
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from safetensors import safe_open
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

from ..model_info import ModelError
from ..pictures import Picture
from ..vision.plain import joined
from ..vision.preparing import process
from ..vision.processors import PROCESSOR_FILE, build_processor
from ..vision.towers import TOWERS
from .files import ModelFiles

log = logging.getLogger(__name__)

_USUAL_SIZE = (640, 480)
_SMALL_SIZES = ((120, 90), (100, 420))


@dataclass(frozen=True, slots=True)
class Sight:
    facts: Mapping[str, Any] = field(default_factory=dict)  # fields of ModelInfo
    files: Mapping[str, bytes] = field(default_factory=dict)  # which travel with the tokenizer's
    axis: int = 0  # along which its processor joins the arrays of several images
    sample: tuple[Picture, list[int]] | None = None  # with its tokens, on which an unlisted family is tried


def read_sight(files: ModelFiles, config: Any, tokenizer: Any) -> Sight:
    """Ask before the revision is made, so that a folder's covers its processor too."""
    whole = MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.get(config.model_type)
    if whole is None or whole not in (config.architectures or [whole]):
        return Sight()
    try:
        settings = _settings(files, config)
        if config.model_type in TOWERS and not _has_tower(files, config):
            raise ModelError("it has no vision tower")
        return _tried(settings, config, tokenizer)
    except Exception as error:  # a processor may fail in any way, and the model still answers text
        log.warning("%s takes no images here: %s", files.name, str(error).strip().partition("\n")[0])
        return Sight()


def _has_tower(files: ModelFiles, config: Any) -> bool:
    """A copy for text alone may keep its other files. Only a small file, or one at hand, is asked."""
    names = files.read_json("model.safetensors.index.json").get("weight_map")
    if not names and (files.base or files).folder and (path := files.find("model.safetensors")):
        with safe_open(path, "pt") as stored:
            names = stored.keys()
    stored_too = not names or any("vision" in name or "visual" in name for name in names)
    return config.vision_config is not None and stored_too


def _settings(files: ModelFiles, config: Any) -> dict[str, Any]:
    from transformers.models.auto.processing_auto import PROCESSOR_MAPPING_NAMES  # type: ignore[attr-defined]

    settings: dict[str, Any] = files.read_json(PROCESSOR_FILE)
    images = settings.get("image_processor") or files.read_json("preprocessor_config.json")
    if not images:
        raise ModelError(f"it has no image processor in {PROCESSOR_FILE} or preprocessor_config.json")
    name = settings.get("processor_class") or images.get("processor_class")
    name = name or PROCESSOR_MAPPING_NAMES[config.model_type]
    return settings | {"processor_class": name, "image_processor": images}


def _tried(settings: Mapping[str, Any], config: Any, tokenizer: Any) -> Sight:
    """We prepare each image on its own, which must come to what the processor makes of a whole prompt."""
    token_id = getattr(config, "image_token_id", None)
    if token_id is None or config.is_encoder_decoder:
        raise ModelError("its images are not tokens of its prompt")
    if token_id >= config.get_text_config().vocab_size:
        raise ModelError(f"its image token {token_id} is not in its vocabulary")
    processor = build_processor(settings, copy.deepcopy(tokenizer))
    encode = functools.partial(tokenizer.encode, add_special_tokens=False, verbose=False)
    picture = process(processor, token_id, "", _noise(_USUAL_SIZE))
    if not 0 < picture.tokens == (ids := encode(picture.text)).count(token_id):
        raise ModelError(f"its processor does not write the image token {token_id} of config.json")
    facts = {"image_placeholder": processor.image_token, "image_token_id": token_id, "image_tokens": len(ids)}
    sight = Sight(facts, {PROCESSOR_FILE: json.dumps(settings).encode()})
    if tower := TOWERS.get(config.model_type):
        return replace(sight, axis=tower.axis)

    images = [_noise(size) for size in _SMALL_SIZES]
    pictures = [process(processor, token_id, f"trial {n}", image) for n, image in enumerate(images)]
    together = processor(
        text=["a".join([processor.image_token] * 2)], images=[images], add_special_tokens=False
    )
    if list(together["input_ids"][0]) == encode("a".join(picture.text for picture in pictures)):
        for axis in range(2):
            if _are_joined(pictures, axis, together):
                return replace(sight, axis=axis, sample=(pictures[0], encode(pictures[0].text)))
    raise ModelError("what its processor makes of an image depends on the rest of the prompt")


def _are_joined(pictures: list[Picture], axis: int, together: Mapping[str, Any]) -> bool:
    if any(array.ndim <= axis for array in pictures[0].arrays.values()):
        return False
    pairs = ((ours, np.asarray(together[name])) for name, ours in joined(pictures, axis).items())
    return all(ours.shape == theirs.shape and np.allclose(ours, theirs, atol=1e-6) for ours, theirs in pairs)


def _noise(size: tuple[int, int]) -> Any:
    from PIL import Image

    return Image.fromarray(np.random.default_rng(0).integers(0, 256, (*size[::-1], 3), np.uint8))
