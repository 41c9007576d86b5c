"""A PIL image, or an image's bytes, as a cell of JSON."""

import io
import sys
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..protocol.images import data_url, media_type
from ..protocol.limits import past_limit
from .environment import read_settings

if TYPE_CHECKING:
    from PIL.Image import Image


def is_pil_image(value: object) -> bool:
    return "PIL.Image" in sys.modules and isinstance(value, sys.modules["PIL.Image"].Image)


def image_cell(value: Any) -> str | dict[str, Any] | None:
    """None if it is no image."""
    if isinstance(value, bytes | bytearray):
        return data_url(bytes(value)) if media_type(bytes(value[:64])) else None
    if not is_pil_image(value):
        return None
    try:
        url = data_url(_own_file(value) or _as_png(value))
    except (OSError, ValueError, SyntaxError) as error:  # which is then its row's
        return {"bytes": None, "error": f"the image cannot be read ({error})"}
    if len(url) > (limit := read_settings().max_line_bytes):
        fault = "the image has too many bytes, so scale it down or give its file"
        return {"bytes": None, "error": past_limit(fault, "max_line_bytes", limit)}
    return url


def _own_file(image: "Image") -> bytes | None:
    """If it is still what its file holds. A photograph would be several times as large without loss."""
    from PIL.Image import open as open_image

    with suppress(OSError, AttributeError):
        data = Path(image.filename).read_bytes()  # type: ignore[attr-defined]
        with open_image(io.BytesIO(data)) as stored:
            alike = (stored.size, stored.mode, 0) == (image.size, image.mode, image.tell())
            if not (media_type(data) and alike):
                return None
            unread = getattr(image, "tile", None)  # so unchanged; reading it would keep it in memory
            if unread or (stored.getexif() == image.getexif() and _pixels(stored) == _pixels(image)):
                return data
    return None


def _pixels(image: "Image") -> tuple[bytes, Any]:
    return image.tobytes(), image.getpalette()


def _as_png(image: "Image") -> bytes:
    from PIL.ImageOps import exif_transpose

    upright, file = exif_transpose(image).convert("RGB"), io.BytesIO()
    upright.info = {}
    upright.save(file, "PNG", compress_level=1)
    return file.getvalue()
