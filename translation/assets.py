"""A decision's images: the model sees each wherever a text has the name that `assets` gives it."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ..engine.pictures import Picture
from ..protocol.bodies.decisions import Asset
from ..protocol.images import data_url, is_url, media_type_of_base64
from .images import ImageReader


def url_of(asset: Asset | str) -> str:
    text = asset if isinstance(asset, str) else asset.data_base64
    is_bare = media_type_of_base64(text) if isinstance(asset, str) else not is_url(text)
    return data_url(text) if is_bare else text


class Assets:
    def __init__(self, pictures: Mapping[str, Picture], image_reader: ImageReader) -> None:
        self._pictures, self._image_reader = pictures, image_reader
        self._names = re.compile(f"({'|'.join(map(re.escape, sorted(pictures, key=len, reverse=True)))})")
        self.unused = dict.fromkeys(pictures)

    def count_in(self, text: str) -> int:
        return len(self._names.findall(text))

    def parts_of(self, text: str, shown: list[Picture]) -> list[dict[str, str]]:
        """As a chat template takes them. The images are added to `shown`."""
        self._image_reader.check_count(len(shown) + self.count_in(text))
        parts = []
        for at, piece in enumerate(self._names.split(text)):
            if at % 2:
                shown.append(self._pictures[piece])
                self.unused.pop(piece, None)
            if piece:
                parts.append({"type": "image"} if at % 2 else {"type": "text", "text": piece})
        return parts

    def placed_in(self, value: Any, shown: list[Picture]) -> Any:
        """For a model's own decision template: each text that names an image becomes parts."""
        if isinstance(value, dict):
            return {key: self.placed_in(item, shown) for key, item in value.items()}
        if isinstance(value, list):
            return [self.placed_in(item, shown) for item in value]
        return self.parts_of(value, shown) if isinstance(value, str) and self.count_in(value) else value

    def expanding(self, shown: Sequence[Picture]) -> Callable[[str], str]:
        return lambda prompt: self._image_reader.expand(prompt, shown)
