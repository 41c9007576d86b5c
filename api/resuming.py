"""Leaves out the start of a download that the client has already, once that is known to be the same."""

import re
import zlib

from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ..protocol.errors import RequestError
from ..protocol.resuming import RESUME_HEADER
from .replies import error_reply

DOWNLOAD_PATH = re.compile(r"/v1/jobs/[^/]+/(?:export|memo)|/v1/files/[^/]+/content")


class Resuming:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_download = scope["type"] == "http" and DOWNLOAD_PATH.fullmatch(scope["path"])
        if not is_download or (had := Request(scope).headers.get(RESUME_HEADER)) is None:
            return await self._app(scope, receive, send)
        if match := re.fullmatch(r"([0-9]{1,18}),([0-9]{1,10})", had):
            rest = _Rest(send, had, int(match[1]), int(match[2]))
            try:
                await self._app(scope, receive, rest.send)
            except Exception:  # the framework hands ours on in wrappings of its own
                if not rest.changed:
                    raise
            if not rest.changed:
                return None
            message = "the results have changed since the download began; download them again"
            refusal = RequestError(message, status_code=409, code="download_changed")
        else:
            refusal = RequestError(f"write {RESUME_HEADER} as BYTES,CRC32, both in decimal")
        return await (await error_reply(Request(scope), refusal))(scope, receive, send)


class _Rest:
    """Holds the reply's head back until the bytes that the client has are past."""

    def __init__(self, send: Send, had: str, size: int, checksum: int) -> None:
        self.changed = False
        self._send = send
        self._had = had
        self._left = size
        self._expected = checksum
        self._checksum = 0
        self._head: Message | None = None

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start" and message["status"] == 200:
            self._head = message
            return
        if self._head is not None:
            body = message.get("body", b"")
            known, message["body"] = body[: self._left], body[self._left :]
            self._left -= len(known)
            self._checksum = zlib.crc32(known, self._checksum)
            if self._left and message.get("more_body"):
                return
            if self._left or self._checksum != self._expected:
                self.changed = True
                raise ValueError("the download has changed")  # which stops the export
            headers = MutableHeaders(scope=self._head)
            headers[RESUME_HEADER] = self._had
            del headers["content-length"]
            await self._send(self._head)
            self._head = None
        await self._send(message)
