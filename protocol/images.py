"""Images as JSON carries them: in base64, bare or as a `data:` URL. An image's type is told by its bytes."""

import base64
import re
from collections.abc import Iterator
from urllib.parse import unquote_to_bytes

from .errors import RequestError

TYPE_NAMES = "JPEG, PNG, WebP, GIF, BMP, TIFF or AVIF"
_TYPES = {
    "image/jpeg": re.compile(rb"\xff\xd8\xff"),
    "image/png": re.compile(rb"\x89PNG\r\n\x1a\n"),
    "image/webp": re.compile(rb"RIFF....WEBP", re.DOTALL),
    "image/gif": re.compile(rb"GIF8[79]a"),
    "image/bmp": re.compile(rb"BM....\0\0\0\0", re.DOTALL),
    "image/tiff": re.compile(rb"II[*+]\0|MM\0[*+]"),
    "image/avif": re.compile(rb"\0\0\0.ftyp(avi[fs]|mif1.{4,12}avif)", re.DOTALL),
}
_STARTS = (b"/9j", b"iVBORw0KGg", b"UklGR", b"R0lGOD", b"Qk", b"SUk", b"TU0A", b"AAAA")  # those, in base64
_START_CHARACTERS = 48
_LEAST_CHARACTERS = 256  # a shorter one is not worth finding
_RUN = re.compile(rb"[A-Za-z0-9+/\\]{%d,}={0,2}" % _LEAST_CHARACTERS)
_OPENING = re.compile(rb'(?:"|base64,)(\\?/9j|%s)' % b"|".join(_STARTS[1:]))
_DATA_URL = re.compile(r"data:([^,]{0,200}),", re.IGNORECASE)
_WEB_URL = re.compile(r"https?://", re.IGNORECASE)


def media_type(data: bytes) -> str | None:
    return next((name for name, start in _TYPES.items() if start.match(data)), None)


def media_type_of_base64(text: str | bytes) -> str | None:
    try:
        return media_type(base64.b64decode(text[:_START_CHARACTERS], validate=True))
    except ValueError:
        return None


def data_url(data: bytes | str) -> str:
    """Of an image's bytes, or of their base64."""
    text = data if isinstance(data, str) else base64.b64encode(data).decode()
    return f"data:{media_type_of_base64(text) or 'application/octet-stream'};base64,{text}"


def is_web_url(text: str) -> bool:
    return bool(_WEB_URL.match(text))


def is_url(text: str) -> bool:
    return bool(_DATA_URL.match(text) or _WEB_URL.match(text))


def bytes_of(url: str) -> bytes:
    if not (head := _DATA_URL.match(url)):
        raise bad_image(
            f"{url!r:.100} is neither a data: URL nor an http(s) one, and the service reads no path; "
            "send the bytes, as the client does with `image_column` (--image-column)"
        )
    try:
        data = unquote_to_bytes(url[head.end() :])
        is_base64 = head[1].lower().endswith(";base64")
        return base64.urlsafe_b64decode(data + b"==") if is_base64 else data  # which takes both alphabets
    except ValueError:
        raise bad_image("its data: URL is not valid base64, or is cut short") from None


def bad_image(message: str, code: str = "invalid_image") -> RequestError:
    return RequestError(message, code=code)


def spans_in(line: bytes) -> Iterator[tuple[int, int]]:
    """Where some JSON holds images in base64. Its slashes may be escaped, as pandas writes them."""
    if len(line) < _LEAST_CHARACTERS or not any(start in line for start in _STARTS):
        return
    end = 0
    while opening := _OPENING.search(line, end):
        start, end = opening.span(1)
        if run := _RUN.match(line, start):
            end = run.end()
            if media_type_of_base64(line[start : start + 2 * _START_CHARACTERS].replace(b"\\", b"")):
                yield start, start + len(run[0].rstrip(b"\\"))


def abridged(line: bytes) -> bytes:
    """The same JSON for people to read, with each image's size in place of its base64."""
    pieces, done = [], 0
    for start, end in spans_in(line):
        pieces += [line[done:start], b"... %d characters" % (end - start)]
        done = end
    return b"".join([*pieces, line[done:]])
