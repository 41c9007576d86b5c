"""Runs the model's own processor on images, ahead of the engine, and makes room for them in a prompt."""

import functools
import hashlib
import json
import tempfile
import threading
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import NDArray

from ..model_info import ModelInfo
from ..pictures import Picture
from .processors import PROCESSOR_FILE, build_processor

if TYPE_CHECKING:
    from PIL.Image import Image

_KEPT_BYTES = 64 * 2**20  # of the latest pictures, beside those that rows still hold
_MARKS = ("mm_token_type_ids", "token_type_ids")
_OF_THE_TEXT = ("input_ids", "attention_mask", "text_replacement_offsets", *_MARKS)
# These only rearrange pixels after scaling them, so the scaling can wait for the device. One image's tiles
# are all of one size, so a mask of their padding would be all ones.
_SCALED_LATER: dict[str, dict[str, Any]] = {
    **{f"{name}ImageProcessorPil": {} for name in ("Qwen2VL", "Gemma3", "Gemma4")},
    **{f"{name}ImageProcessorPil": {"do_pad": False} for name in ("Idefics3", "SmolVLM")},
}


class PictureError(ValueError):
    """This image, or this prompt with its images, cannot be given to the model."""


class Preparer:
    """For any number of threads. Only the first image loads the processor, and with it torch."""

    def __init__(self, tokenizer_files: Mapping[str, bytes], info: ModelInfo) -> None:
        self._files, self._info = tokenizer_files, info
        # One engine's adapters may each have a processor of their own.
        self._settings = hashlib.sha256(tokenizer_files.get(PROCESSOR_FILE, b"")).hexdigest()[:16]
        self._lock = threading.Lock()
        self._known: WeakValueDictionary[str, Picture] = WeakValueDictionary()
        self._latest: deque[Picture] = deque()

    def prepare(self, digest: str, decode: Callable[[], "Image"]) -> Picture:
        """`decode` is not called for an image that a row still holds, or that was prepared just now."""
        if self._info.image_token_id is None:
            raise PictureError("this model takes no images")
        with self._lock:
            if known := self._known.get(digest):
                return known
            processor = self._processor
        picture = process(processor, self._info.image_token_id, f"{digest}/{self._settings}", decode())
        with self._lock:
            picture = self._known.setdefault(digest, picture)
            self._latest.append(picture)
            while sum(each.nbytes for each in self._latest) > _KEPT_BYTES:
                self._latest.popleft()
        return picture

    def expand(self, prompt: str, pictures: Sequence[Picture]) -> str:
        """A rendered prompt with each placeholder in turn made into its picture's tokens, still as text."""
        if not pictures:
            return prompt
        first, *rest = prompt.split(self._info.image_placeholder)
        if len(rest) != len(pictures):
            raise PictureError(
                f"the prompt has {len(rest)} of {self._info.image_placeholder} for {len(pictures)} images; "
                "take it out of the text, and give images only where the chat template shows them"
            )
        return first + "".join(picture.text + after for picture, after in zip(pictures, rest, strict=True))

    @functools.cached_property
    def _processor(self) -> Any:
        import transformers

        with tempfile.TemporaryDirectory() as folder:
            for name, content in self._files.items():
                Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
                Path(folder, name).write_bytes(content)
            tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        return build_processor(json.loads(self._files[PROCESSOR_FILE]), tokenizer)


def process(processor: Any, token_id: int, digest: str, image: "Image") -> Picture:
    levels, changes = _levels(processor.image_processor), {}
    if levels is not None:
        changes = _SCALED_LATER[type(processor.image_processor).__name__]
        changes = changes | {"do_rescale": False, "do_normalize": False}
    try:
        made = processor(
            text=[processor.image_token],
            images=[[image]],
            add_special_tokens=False,
            return_text_replacement_offsets=True,
            **changes,
        )
    except (ValueError, ArithmeticError) as error:
        raise PictureError(
            f"the model's processor refused an image of {image.width}x{image.height}: {error}"
        ) from None
    arrays = {name: np.asarray(value) for name, value in made.items() if name not in _OF_THE_TEXT}
    if levels is not None:
        arrays["pixel_values"] = arrays["pixel_values"].astype(np.uint8, order="C", copy=False)
    text = made["text_replacement_offsets"][0][0]["replacement"]
    marks = next((name for name in _MARKS if name in made and any(made[name][0])), None)
    return Picture(digest, text, list(made["input_ids"][0]).count(token_id), token_id, arrays, levels, marks)


def _levels(images: Any) -> NDArray[np.float32] | None:
    """What the image processor makes of each byte, if that is the same in every channel."""
    if type(images).__name__ not in _SCALED_LATER:
        return None
    ramp: NDArray[Any] = np.tile(np.arange(256, dtype=np.uint8), (3, 1, 1))
    if images.do_rescale:
        ramp = images.rescale(ramp, images.rescale_factor)
    if images.do_normalize:
        ramp = images.normalize(ramp, images.image_mean, images.image_std)
    return ramp[0, 0].astype(np.float32) if (ramp == ramp[0]).all() else None
