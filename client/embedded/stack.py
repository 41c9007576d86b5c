"""The API, the coordinator and their workers, under one supervisor."""

import socket
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

from ...settings import Settings
from ..client import Client
from ..connection import Connection
from ..progress import Progress
from . import roles
from .adapters import Models
from .children import in_child
from .folders import Room
from .sharing import Sharing
from .supervisor import Role, Supervisor

if TYPE_CHECKING:
    from ...store.database import Database


@dataclass(frozen=True, slots=True)
class Stack:
    settings: Settings
    database: "Database"
    supervisor: Supervisor
    progress: Progress

    def load(self, models: Models, sharing: Sharing | None = None) -> None:
        """Returns once each model's worker has registered."""
        from ...store.reports import list_workers

        self.progress.note(f"Loading {', '.join(models)} ...")
        for wave in (sharing or Sharing(models)).waves():
            earlier = {other.id for other in list_workers(self.database)}  # a dead one's pid may return
            for name, options in wave.items():
                worker = Role(partial(roles.worker, self.settings, name, options))
                self.supervisor.add({f"worker for {name}": worker})
            host = socket.gethostname()
            while {(name, host, self.supervisor.pid_of(f"worker for {name}")) for name in wave} - {
                (new.model, new.host, new.pid) for new in list_workers(self.database) if new.id not in earlier
            }:
                self.supervisor.sleep()

    def load_on_demand(self, models: Models, flags: Mapping[str, Any], alone: bool = False) -> None:
        """Returns once they are listed, and a worker with these `flags` stands by for any listed model."""
        from ...store.standbys import list_live

        earlier = {other.id for other in list_live(self.database)}
        self.describe(models)
        self.supervisor.add({"worker": Role(partial(roles.any_worker, self.settings, flags, alone=alone))})
        while (socket.gethostname(), self.supervisor.pid_of("worker")) not in {
            (new.host, new.pid) for new in list_live(self.database) if new.id not in earlier
        }:
            self.supervisor.sleep()

    def load_for_job(self, models: Models) -> None:
        """Together if they fit, and otherwise one at a time."""
        if (sharing := Sharing(models)).all_fit():
            return self.load(models, sharing)
        self.progress.note(f"{', '.join(models)} do not fit in memory together, so they take turns.")
        return self.load_on_demand(models, {}, alone=True)

    def describe(self, models: Models) -> None:
        """Lists the models without their weights, which is enough for a dry run."""
        if models:
            in_child("look at the models", partial(roles.list_models, self.settings, dict(models)))


@contextmanager
def embedded_stack(settings: Settings, listener: socket.socket, progress: Progress) -> Iterator[Stack]:
    """With no model yet."""
    first = {
        "API": Role(partial(roles.api, settings, listener.fileno()), listener),
        "coordinator": Role(partial(roles.coordinator, settings)),
    }
    with roles.open_database(settings) as database, Supervisor(first, progress.note) as supervisor:
        yield Stack(settings, database, supervisor, progress)


@contextmanager
def private_stack(settings: Settings, progress: Progress) -> Iterator[tuple[Stack, Client]]:
    """On a socket that, unlike a port, is closed to the machine's other users and never taken."""
    with (
        tempfile.TemporaryDirectory(prefix="batchyard-") as folder,
        socket.socket(socket.AF_UNIX) as listener,
    ):
        listener.bind(address := f"{folder}/api")
        listener.listen()
        (room := Room(settings.data_dir)).check()
        with embedded_stack(settings, listener, progress) as stack:

            def sleep(seconds: float) -> None:
                room.check()
                stack.supervisor.sleep(seconds)

            with Client(Connection("http://localhost", None, address, sleep)) as client:
                yield stack, client
