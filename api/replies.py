"""JSON replies, and OpenAI's error envelope for everything that can go wrong."""

import logging
from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from ..protocol import strict_json
from ..protocol.errors import RequestError
from ..store.database import UNAVAILABLE
from ..store.errors import NotFound, StoreError

log = logging.getLogger(__name__)

EXPECTED = (
    RequestError,
    StoreError,
    RequestValidationError,
    HTTPException,
    ClientDisconnect,
    OSError,
    *UNAVAILABLE,
)


class JsonReply(JSONResponse):
    """ASCII, because users' text may hold a lone surrogate, which UTF-8 cannot."""

    def render(self, content: Any) -> bytes:
        return strict_json.dumps(content)


def handle_errors(app: FastAPI) -> None:
    for kind in (*EXPECTED, Exception):
        app.add_exception_handler(kind, error_reply)


async def error_reply(request: Request, exception: Exception) -> JsonReply:
    error = _as_request_error(request, exception)
    return JsonReply(error.body(), error.status_code, error.headers)


def _as_request_error(request: Request, exception: Exception) -> RequestError:
    match exception:
        case RequestError():
            return exception
        case StoreError(message=message, code=code, param=param):
            status_code = 404 if isinstance(exception, NotFound) else 400
            return RequestError(message, status_code=status_code, code=code, param=param)
        case RequestValidationError():
            return RequestError.from_pydantic(
                [{**error, "loc": error["loc"][1:]} for error in exception.errors()]
            )
        case HTTPException(status_code=status_code, detail=detail, headers=headers):
            message = f"{request.method} {request.scope['path']}: {detail}"
            return RequestError(message, status_code=status_code, headers=headers)
        case ClientDisconnect():
            return RequestError("the request ended before its body did")
    if isinstance(exception, (OSError, *UNAVAILABLE)):
        log.warning("storage is unavailable: %s", getattr(exception, "orig", exception))
        message = "the service cannot reach its storage, or has run out of space; try again"
        return RequestError(message, status_code=503, code="unavailable", headers={"Retry-After": "5"})
    return RequestError("the service has a fault; its log has the details", status_code=500)
