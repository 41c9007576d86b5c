"""The API as a process."""

import socket
import sys
from contextlib import closing

import uvicorn

from ..engine.slow_imports import slow_imports
from ..protocol.errors import RequestError
from ..settings import Settings
from ..store import keys
from ..store.database import Database
from .guard import is_loopback

SHUTDOWN_SECONDS = 5
# A poll gives up the interpreter at each query and socket call. An export would keep it 5 ms each time.
SWITCH_SECONDS = 0.0005


def check_exposure(settings: Settings) -> None:
    if is_loopback(settings.host) or settings.allow_no_key:
        return
    with closing(Database(settings)) as database:
        if not keys.any_exist(database):
            raise RequestError(
                f"listening on {settings.host} would let anyone in; run `batchyard keys create NAME` first, "
                "or pass --allow-no-key (BATCHYARD_ALLOW_NO_KEY)"
            )


def serve(settings: Settings, listener: socket.socket) -> None:
    """Answers on `listener` until SIGTERM or SIGINT. Call `check_exposure` before binding it."""
    with slow_imports():  # a supervisor that only checks the exposure has no need of the routes
        from .app import create_app

    sys.setswitchinterval(SWITCH_SECONDS)
    config = uvicorn.Config(
        create_app(settings),
        log_config=None,
        log_level="warning",
        access_log=settings.log_level == "DEBUG",
        timeout_graceful_shutdown=SHUTDOWN_SECONDS,
        timeout_keep_alive=65,  # longer than clients and proxies keep theirs, so that they hang up first
    )
    uvicorn.Server(config).run(sockets=[listener])
