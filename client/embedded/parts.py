"""Starts each part of the service. Imports come late, so that a process loads only its own part."""

import errno
import os
import socket
import sys
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from typing import TYPE_CHECKING

from ...engine.model_info import EngineOptions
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
    from ...coordinator.sweep import run_coordinator

    run_coordinator(settings)


def worker(settings: Settings, name: str, options: EngineOptions) -> None:
    from ...workers.worker import run_worker

    if not sys.stderr.isatty():  # a log has no use for bars
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    run_worker(settings, name, options)


def register(settings: Settings, models: Mapping[str, EngineOptions]) -> None:
    from ...engine.loading.devices import claim_device
    from ...engine.loading.loader import describe
    from ...engine.loading.tokenizer_files import saved_files
    from ...store import models as registry

    with open_database(settings) as database:
        for name, options in models.items():
            found = describe(registry.resuming(database, name, options), claim_device(options.device))
            registry.register(database, name, found.info, saved_files(found.tokenizer))
