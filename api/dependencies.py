"""What routes ask for by annotation. Each is async, so that FastAPI hands it over without a thread."""

from collections import Counter
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from typing import Annotated

from fastapi import Depends, Query, Request

from ..protocol.errors import RequestError
from ..protocol.limits import past_limit
from ..settings import Settings
from ..store.database import Database
from .calls import Calls
from .intake import Intake


@dataclass(frozen=True, slots=True)
class Service:
    settings: Settings
    database: Database
    intake: Intake
    calls: Calls
    calls_in_flight: Counter[str] = field(default_factory=Counter)  # by owner


async def _service(request: Request) -> Service:
    service: Service = request.app.state.service
    return service


async def _owner(request: Request) -> str:
    owner: str = request.state.owner  # set by the guard
    return owner


async def _outranks(request: Request) -> bool:
    outranks: bool = request.state.outranks  # set by the guard
    return outranks


ThisService = Annotated[Service, Depends(_service)]
Owner = Annotated[str, Depends(_owner)]
Outranks = Annotated[bool, Depends(_outranks)]  # whether the key's priorities count against other owners


async def _settings(service: ThisService) -> Settings:
    return service.settings


async def _database(service: ThisService) -> Database:
    return service.database


async def _caller(service: ThisService, owner: Owner) -> AsyncIterator[str]:
    limit = service.settings.max_calls_in_flight
    if service.calls_in_flight[owner] >= limit:
        message = past_limit("you have too many calls in flight", "max_calls_in_flight", limit)
        raise RequestError(message, status_code=429, code="rate_limit_exceeded", headers={"Retry-After": "1"})
    service.calls_in_flight[owner] += 1
    try:
        yield owner
    finally:
        service.calls_in_flight[owner] -= 1


Config = Annotated[Settings, Depends(_settings)]
Db = Annotated[Database, Depends(_database)]
Caller = Annotated[str, Depends(_caller, scope="function")]  # the owner, holding one of its call slots

After = Annotated[str | None, Query(description="The last id of the page before.")]
Limit = Annotated[int, Query(ge=1, le=1000)]
