"""Sends one body down the queue, and waits for as long as the caller does."""

import asyncio
from dataclasses import dataclass
from typing import Annotated, Any

from fastapi import Depends, Request

from ...protocol.bodies import Endpoint, parse_body
from ...protocol.errors import RequestError
from ..dependencies import Caller, ThisService

_CLIENT_CLOSED_REQUEST = 499


@dataclass(frozen=True, slots=True)
class _Call:
    request: Request
    owner: Caller
    service: ThisService

    async def __call__(self, endpoint: Endpoint, body: dict[str, Any]) -> dict[str, Any]:
        """The route's reply. A refusal is raised, whether it comes from here or from the worker."""
        model = parse_body(endpoint, body, self.service.settings.max_n).model
        answer = asyncio.create_task(self.service.calls.call(self.owner, model, endpoint, body))
        hang_up = asyncio.create_task(self._until_disconnect())
        try:
            await asyncio.wait([answer, hang_up], return_when=asyncio.FIRST_COMPLETED)
        finally:
            hang_up.cancel()
            answer.cancel()
            await asyncio.wait([answer])  # it deletes the call on its way out
        if answer.cancelled():
            raise RequestError("the caller hung up", status_code=_CLIENT_CLOSED_REQUEST)
        status_code, reply = answer.result()
        if status_code != 200:
            error = reply["error"]
            raise RequestError(
                error["message"], status_code=status_code, code=error["code"], param=error["param"]
            )
        return reply

    async def _until_disconnect(self) -> None:
        while (await self.request.receive())["type"] != "http.disconnect":
            pass


Call = Annotated[_Call, Depends()]
