"""Starts each part of the service. Imports come late, so that a process loads only its own part."""

import errno
import os
import socket
import sys
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from functools import partial
from typing import TYPE_CHECKING

from ...engine.model_info import EngineOptions
from ...protocol.errors import RequestError
from ...settings import Settings
from .sharing import in_waves
from .supervisor import Supervisor
from ...cli.terminal import CommandError, say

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
        raise CommandError("The database URL should look like postgresql://USER@HOST/NAME.") from None
    except UNAVAILABLE as error:
        cause = str(getattr(error, "orig", error)).splitlines()[0]
        raise CommandError(f"Cannot use the database: {cause}") from None
    except (schema.SchemaError, StoreError, RequestError) as error:
        raise CommandError(error) from None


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
            raise CommandError(f"Port {settings.port} is in use. Choose another with --port.") from None
        raise CommandError(
            f"Cannot listen on {settings.host}, port {settings.port}: {error.strerror}"
        ) from None
    # asyncio sets this only on sockets of its own. Without it, each reply's body waits 40 ms for an ACK.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
    return listener


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def api(settings: Settings, listener: socket.socket) -> None:
    from ...api.server import serve
    from ...processes import logs

    logs.configure(settings)
    serve(settings, listener)


def coordinator(settings: Settings) -> None:
    from ...coordinator.sweep import run_coordinator

    run_coordinator(settings)


def worker(settings: Settings, name: str, options: EngineOptions) -> None:
    from ...workers.worker import run_worker

    if not sys.stderr.isatty():  # a log has no use for bars
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    run_worker(settings, name, options)


@contextmanager
def embedded_stack(
    settings: Settings, listener: socket.socket, models: Mapping[str, EngineOptions]
) -> Iterator[Supervisor]:
    """Every part under one supervisor, once each model's worker has registered."""
    from ...store.reports import list_workers

    parts = {"API": partial(api, settings, listener), "coordinator": partial(coordinator, settings)}
    if models:
        say(f"Loading {', '.join(models)} ...")
    with Supervisor(parts) as supervisor:
        with open_database(settings) as database:
            for wave in in_waves(models):
                earlier = {other.id for other in list_workers(database)}  # a dead one's pid may be used again
                added = {f"worker for {name}": partial(worker, settings, name, wave[name]) for name in wave}
                supervisor.add(added)
                while {(socket.gethostname(), supervisor.pid_of(part)) for part in added} - {
                    (new.host, new.pid) for new in list_workers(database) if new.id not in earlier
                }:
                    supervisor.sleep()
        yield supervisor
