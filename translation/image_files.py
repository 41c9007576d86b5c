"""An image's bytes as pixels, the way that transformers' `load_image` reads them. The header comes first."""

import io
from collections.abc import Iterator
from contextlib import contextmanager

from PIL import Image, ImageOps, UnidentifiedImageError

from ..protocol.errors import RequestError
from ..protocol.images import TYPE_NAMES, bad_image, media_type
from ..protocol.limits import past_limit


def opened(data: bytes, max_pixels: int) -> Image.Image:
    """Not yet decoded. Only the reader of its own type sees it: Pillow has others that start programs."""
    if (kind := media_type(data)) is None:
        found = f"it starts with {data[:12]!r}" if data else "it is empty"
        raise bad_image(f"its type is unknown ({found}); convert it to {TYPE_NAMES}", "unsupported_image")
    with _reading(name := kind.removeprefix("image/").upper(), max_pixels):
        image = Image.open(io.BytesIO(data), formats=[name])
    if image.width * image.height > max_pixels:
        raise _too_large(f"it has {image.width:,} by {image.height:,} pixels", max_pixels)
    return image


def has_more_frames(image: Image.Image) -> bool:
    """A camera's JPEG may hold a preview as a second frame, which nobody misses."""
    with _reading(image.format, 0):
        return image.format != "MPO" and bool(getattr(image, "is_animated", False))


def decoded(image: Image.Image) -> Image.Image:
    with _reading(image.format, 0):
        ImageOps.exif_transpose(image, in_place=True)
        return image if image.mode == "RGB" else image.convert("RGB")


@contextmanager
def _reading(name: str | None, max_pixels: int) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # a reader may raise anything on a damaged file
        if max_pixels and isinstance(error, Image.DecompressionBombError):
            raise _too_large("it has too many pixels", max_pixels) from None
        cause = "" if isinstance(error, UnidentifiedImageError) else f" ({error!s:.100})"
        raise bad_image(f"the {name} file is damaged or cut short{cause}") from None


def _too_large(fact: str, max_pixels: int) -> RequestError:
    return bad_image(
        past_limit(f"{fact}, so scale it down", "max_image_pixels", max_pixels), "image_too_large"
    )
