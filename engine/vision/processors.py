"""Builds a model's own processor, for still images and without torchvision."""

import inspect
from collections.abc import Mapping
from typing import Any

PROCESSOR_FILE = "processor_config.json"

# It writes the same prompts, and needs no package for the words that introduce a video.
_STAND_INS = {"SmolVLMProcessor": "Idefics3Processor"}


def build_processor(settings: Mapping[str, Any], tokenizer: Any) -> Any:
    """`settings` is PROCESSOR_FILE, with the image processor's within it. The tokenizer may be changed."""
    import transformers  # its processors import torch

    name, images = settings["processor_class"], dict(settings["image_processor"])
    whole = _find(_STAND_INS.get(name, name))
    kind = images.pop("image_processor_type").removesuffix("Fast").removesuffix("Pil")
    parts = dict.fromkeys(whole.get_attributes())  # those for video and sound stay empty
    parts |= {"tokenizer": tokenizer, "image_processor": _find(f"{kind}Pil").from_dict(images)}
    own = {key: settings[key] for key in inspect.signature(whole.__init__).parameters if key in settings}
    assert issubclass(whole, transformers.ProcessorMixin)
    stills = type(whole.__name__, (whole,), {"check_argument_for_proper_class": lambda *_: None})
    return stills(**own | parts)


def _find(name: str) -> Any:
    import transformers

    if not hasattr(transformers, name):
        raise ValueError(f"transformers has no {name}")
    return getattr(transformers, name)
