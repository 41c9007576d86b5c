"""The rows that `verify` runs: short and long ones, and some that begin alike."""

import base64
import io
import random
from bisect import bisect_right
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import cycle
from typing import Any

from ..model_info import ModelInfo

NEW_TOKENS = 16
LONGEST_WINDOW = 8192  # past this, the reference's attention outgrows the memory of most machines

_SHORT = (
    "Hello",
    "What is 17 times 23? Explain each step.",
    "Translate into French: the river freezes in January.",
    "def median(values):\n    # naïve, but correct ☃\n",
)
_QUESTIONS = ("What did the keeper write first?", "Describe the sea in one sentence.")
_PHRASES = (
    ("On Monday", "At dawn", "In March", "After the storm", "Before supper", "That night", "Much later"),
    ("the keeper", "a pilot", "her brother", "the cook", "an old diver", "the mayor", "a stranger"),
    ("counted", "painted", "lost", "sold", "mended", "dreamt of", "hid"),
    ("nine lamps.", "the red buoy.", "a box of maps.", "two anchors.", "the tide table.", "forty herring."),
)
_POOLED_ROWS = 24  # each gives as little as one number, and rounding must be measured on them
_IMAGE_ROW_TOKENS = 96  # room for the text around an image
_SEAM_TOKENS = 4  # a text may take a few more tokens inside its prompt than alone


@dataclass(frozen=True, slots=True)
class Row:
    # A text, a conversation, or a prompt and a response.
    content: str | list[dict[str, Any]] | tuple[str, str]
    prompt_name: str | None = None

    def shown(self) -> tuple[list[dict[str, Any]], list[str]]:
        """A conversation with `image` parts, as chat templates take them, and those images' URLs."""
        urls: list[str] = []

        def plain(part: dict[str, Any]) -> dict[str, Any]:
            if (image := part.get("image_url")) is None:
                return part
            urls.append(image if isinstance(image, str) else image["url"])
            return {"type": "image"}

        messages = [
            each | {"content": list(map(plain, parts))}
            if isinstance(parts := each.get("content"), list)
            else each
            for each in (self.content if isinstance(self.content, list) else [])
        ]
        return messages, urls


def windows_of(config: Any) -> list[int]:
    """The lengths past which the model attends or counts positions differently."""
    text = config.get_text_config()
    lengths = [
        getattr(text, name, None) for name in ("sliding_window", "attention_chunk_size", "window_size")
    ]
    rope = getattr(text, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":
        lengths.append(rope.get("original_max_position_embeddings"))
    return sorted({length for length in lengths if isinstance(length, int) and length > 0})


def built_in(
    info: ModelInfo,
    long_tokens: int,
    text_tokens: Callable[[str], int],
    row_tokens: Callable[[Row], int],
    shows_images: bool,
) -> list[Row]:
    """The last two have `long_tokens` if the model takes that many, and differ only at their ends."""
    room = info.max_length - _SEAM_TOKENS - NEW_TOKENS * (info.kind == "generation")

    def row(words: list[str], tokens: int, ending: str = "", prompt_name: str | None = None) -> Row:
        def wrap(text: str) -> Row:
            return Row((_QUESTIONS[0], text) if info.kind == "reward" else text, prompt_name)

        allowed = min(tokens, room - row_tokens(wrap("x")) - text_tokens(ending))
        count = bisect_right(
            range(1, len(words)), allowed, key=lambda n: text_tokens(" ".join(words[: n + 1]))
        )
        return wrap(" ".join(words[: count + 1]) + ending)

    rows = [row(text.split(" "), long_tokens) for text in _SHORT]
    rows += [row(_story(0, 60), 60, f" {question}") for question in _QUESTIONS]
    if info.kind != "generation":
        names = cycle([None, *info.prompts])
        seeds = range(1, _POOLED_ROWS - len(rows) - 1)
        rows += [row(_story(seed, 5 * seed), 5 * seed, prompt_name=next(names)) for seed in seeds]
    if shows_images and info.image_tokens * 5 // 4 + _IMAGE_ROW_TOKENS <= room:
        rows += _image_rows()
    return rows + [row(_story(-1, long_tokens), long_tokens, f" {question}") for question in _QUESTIONS]


def _image_rows() -> list[Row]:
    """They differ only in their image."""
    question = {"type": "text", "text": "Describe the picture."}
    images = [{"type": "image_url", "image_url": {"url": _drawing(seed)}} for seed in range(2)]
    return [Row([{"role": "user", "content": [image, question]}]) for image in images]


def _drawing(seed: int) -> str:
    """A wide strip, of which a processor makes few tiles."""
    from PIL import Image, ImageDraw

    rng, image = random.Random(seed), Image.new("RGB", (384, 96), "white")
    for left in range(0, image.width, 48):
        top, colour = rng.randrange(48), tuple(rng.choices(range(256), k=3))
        ImageDraw.Draw(image).ellipse((left, top, left + 60, top + 48), fill=colour)
    image.save(file := io.BytesIO(), "PNG")
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"


def _story(seed: int, words: int) -> list[str]:
    """It does not repeat itself, or what lies behind a window would also lie within it."""

    def endless(rng: random.Random) -> Iterator[str]:
        for choices in cycle(_PHRASES):
            yield from rng.choice(choices).split()

    return [word for _, word in zip(range(words), endless(random.Random(f"story {seed}")), strict=False)]
