"""A request's images, from their URLs to the pictures that the engine takes."""

import hashlib
import os
import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from weakref import WeakValueDictionary

from ..engine.model_info import ModelInfo
from ..engine.pictures import Picture
from ..engine.vision.preparing import PictureError, Preparer
from ..protocol.errors import RequestError
from ..protocol.images import bad_image, bytes_of, is_web_url
from ..protocol.limits import past_limit
from ..protocol.warnings import Remark
from ..settings import Settings
from .batching import Tokenizing
from .tokenizer import Expand

IMAGES_AT_ONCE = 8
_FIRST_FRAME = Remark(
    "first_frame_only", "an image has several pages or frames, and the model sees the first"
)


@dataclass(frozen=True, slots=True)
class Seen:
    """The pictures of one prompt, in its order."""

    pictures: tuple[Picture, ...] = ()
    remarks: tuple[Remark, ...] = ()
    expand: Expand | None = None  # None without pictures


def no_images(model_name: str) -> RequestError:
    message = f'"{model_name}" takes no images; leave them out, or use a model that does'
    return RequestError(message, code="unsupported_model", param="model")


class ImageReader:
    """Works on several images at a time, of whichever rows are being prepared together."""

    def __init__(self, info: ModelInfo, tokenizer_files: Mapping[str, bytes], settings: Settings) -> None:
        self._settings = settings
        self._preparer = Preparer(tokenizer_files, info)
        self._threads = ThreadPoolExecutor(IMAGES_AT_ONCE, "images")
        self._cores = threading.Semaphore(max((os.cpu_count() or 1) // 2, 1))  # the rest are the engine's
        self._begun: WeakValueDictionary[tuple[str, str], Future[Seen]] = WeakValueDictionary()

    def see(self, urls: Sequence[str], scope: str) -> Tokenizing[Seen]:
        self.check_count(len(urls))
        begun = [self._begin(url, scope) for url in urls]
        yield [], 0  # so that the other rows begin theirs
        seen = [_outcome(future, number) for number, future in enumerate(begun, 1)]
        pictures = tuple(picture for each in seen for picture in each.pictures)
        remarks = tuple(remark for each in seen for remark in each.remarks)
        return Seen(pictures, remarks, partial(self.expand, pictures=pictures))

    def check_count(self, count: int) -> None:
        if count > (limit := self._settings.max_images):
            message = past_limit(f"the request has {count:,} images", "max_images", limit)
            raise bad_image(message, "too_many_images")

    def expand(self, prompt: str, pictures: Sequence[Picture]) -> str:
        try:
            return self._preparer.expand(prompt, pictures)
        except PictureError as error:
            raise RequestError(str(error), code="invalid_value") from None

    def _begin(self, url: str, scope: str) -> Future[Seen]:
        if (future := self._begun.get((scope, url))) is None:
            future = self._begun[scope, url] = self._threads.submit(self._see_one, url, scope)
        return future

    def _see_one(self, url: str, scope: str) -> Seen:
        from . import image_files  # only a process that is given an image loads Pillow

        data = self._fetch(url) if is_web_url(url) else bytes_of(url)
        digest = hashlib.sha256(b"%a " % scope + data).hexdigest()
        with self._cores, image_files.opened(data, self._settings.max_image_pixels) as image:
            remarks = (_FIRST_FRAME,) * image_files.has_more_frames(image)
            try:
                return Seen((self._preparer.prepare(digest, lambda: image_files.decoded(image)),), remarks)
            except PictureError as error:
                raise bad_image(str(error)) from None

    def _fetch(self, url: str) -> bytes:
        from ..locations.web_images import fetch_image

        settings = self._settings
        limits = settings.max_line_bytes, settings.image_timeout_seconds
        return fetch_image(url, settings.image_hosts, settings.webhook_allow, *limits)


def _outcome(future: Future[Seen], number: int) -> Seen:
    if isinstance(error := future.exception(), RequestError):
        raise RequestError(f"image {number}: {error.message}", code=error.code)
    return future.result()


def check_whole(info: ModelInfo, token_ids: Sequence[int], pictures: Sequence[Picture]) -> None:
    if pictures and token_ids.count(info.image_token_id or 0) < sum(each.tokens for each in pictures):
        raise would_cut()


def would_cut() -> RequestError:
    message = 'the input is too long, and "truncate" would cut an image; shorten it, or give fewer images'
    return RequestError(message, code="context_length_exceeded")
