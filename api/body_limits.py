"""Holds every request body to the limits before a route sees it: uploads by size, the rest as JSON too."""

import re

from starlette.concurrency import run_in_threadpool
from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ..protocol import strict_json
from ..protocol.errors import RequestError
from ..protocol.limits import past_limit
from ..settings import Settings
from .replies import EXPECTED, error_reply

UPLOAD_PATH = re.compile(r"/v1/files|/v1/uploads/[^/]+/parts")
FORM_BYTES = 16_384  # room for a form's boundaries and small fields
SMALL_BYTES = 65_536  # checked faster than a thread could be asked to


def too_large(what: str, setting: str, limit: int) -> RequestError:
    return RequestError(
        past_limit(f"{what} has too many bytes", setting, limit), status_code=413, code="too_large"
    )


class BodyLimits:
    def __init__(self, app: ASGIApp, settings: Settings) -> None:
        self._app = app
        self._settings = settings

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope["type"] == "http" and scope["method"] == "POST":
            request = Request(scope, receive)
            try:
                receive = await self._checked(request)
            except EXPECTED as error:
                app = await error_reply(request, error)
        await app(scope, receive, send)

    async def _checked(self, request: Request) -> Receive:
        if UPLOAD_PATH.fullmatch(request.scope["path"]):
            limit = self._settings.max_file_bytes
            return _bounded(request, limit + FORM_BYTES, too_large("the file", "max_file_bytes", limit))
        limit = self._settings.max_request_bytes
        receive = _bounded(request, limit, too_large("the request", "max_request_bytes", limit))
        body = await Request(request.scope, receive).body()
        if len(body) > SMALL_BYTES:
            await run_in_threadpool(strict_json.loads, body, self._settings.max_json_depth)
        elif body:
            strict_json.loads(body, self._settings.max_json_depth)
        # It is JSON, whatever `curl -d` calls it.
        MutableHeaders(scope=request.scope)["content-type"] = "application/json"
        unread: list[Message] = [{"type": "http.request", "body": body}]

        async def replay() -> Message:
            return unread.pop() if unread else await request.receive()

        return replay


def _bounded(request: Request, limit: int, refusal: RequestError) -> Receive:
    if int(request.headers.get("content-length", 0)) > limit:
        raise refusal
    size = 0

    async def receive() -> Message:
        nonlocal size
        message = await request.receive()
        if (size := size + len(message.get("body", b""))) > limit:
            raise refusal
        return message

    return receive
