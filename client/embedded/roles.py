"""Starts each role of the service. Imports come late, so that a process loads only what its role needs."""

import errno
import os
import socket
import sys
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from typing import TYPE_CHECKING, Any

from ...engine.model_info import EngineOptions
from ...engine.slow_imports import slow_imports
from ...protocol.errors import RequestError
from ...settings import Settings
from ..errors import OptionError, StackError

if TYPE_CHECKING:
    from ...store.database import Database


@contextmanager
def open_database(settings: Settings, *, migrate: bool = False) -> Iterator["Database"]:
    """The embedded database migrates itself. A shared one waits until its operator says so."""
    from sqlalchemy.exc import ArgumentError

    from ...store import schema
    from ...store.database import UNAVAILABLE, Database
    from ...store.errors import StoreError

    try:
        with closing(Database(settings)) as database:
            (schema.migrate if migrate or database.embedded else schema.check)(database)
            yield database
    except ArgumentError:
        raise OptionError("The database URL should look like postgresql://USER@HOST/NAME.") from None
    except UNAVAILABLE as error:
        cause = str(getattr(error, "orig", error)).splitlines()[0]
        raise StackError(f"Cannot use the database: {cause}") from None
    except (schema.SchemaError, StoreError, RequestError) as error:
        raise StackError(str(error)) from None


def check_database(settings: Settings) -> None:
    with open_database(settings):
        pass


def listen(settings: Settings) -> socket.socket:
    from ...api.server import check_exposure

    with open_database(settings):
        check_exposure(settings)
    family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
    try:
        listener = socket.create_server(
            (settings.host, settings.port), family=family, backlog=socket.SOMAXCONN
        )
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise StackError(f"Port {settings.port} is in use. Choose another with `port`.") from None
        raise StackError(
            f"Cannot listen on {settings.host}, port {settings.port}: {error.strerror}"
        ) from None
    # asyncio sets this only on sockets of its own. Without it, each reply's body waits 40 ms for an ACK.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
    return listener


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def api(settings: Settings, descriptor: int) -> None:
    from ...api.server import serve
    from ...processes import logs

    logs.configure(settings)
    serve(settings, socket.socket(fileno=descriptor))


def coordinator(settings: Settings) -> None:
    with slow_imports():
        from ...coordinator.sweep import run_coordinator

    run_coordinator(settings)


def worker(
    settings: Settings, name: str, options: EngineOptions, exit_after_idle: float | None = None
) -> None:
    with slow_imports():
        from ...workers.worker import after_idle, run_worker

    _spare_logs_the_bars()
    run_worker(
        settings, name, options, leaves=None if exit_after_idle is None else after_idle(exit_after_idle)
    )


def any_worker(
    settings: Settings, flags: Mapping[str, Any], exit_after_idle: float | None = None, alone: bool = False
) -> None:
    with slow_imports():
        from ...workers.on_demand import OnDemand, run_on_demand

    _spare_logs_the_bars()
    run_on_demand(settings, OnDemand(flags, exit_after_idle, alone))


def list_models(settings: Settings, models: Mapping[str, EngineOptions], for_this_host: bool = True) -> None:
    from ...engine.loading.files import ModelFiles

    with open_database(settings) as database:
        for options in models.values():
            ModelFiles(options)  # names a mistyped model before the slow imports
        with slow_imports():
            from .listing import list_model

        for name, options in models.items():
            list_model(database, name, options, for_this_host)


def _spare_logs_the_bars() -> None:
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
