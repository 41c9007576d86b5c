"""A running service, through the same HTTP API that any other client uses."""

import os
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, Self, overload

from ..protocol.job_objects import JobObject
from .annotations import Items, Model, Paths, Table
from .connection import Connection
from .errors import BatchyardError, ServiceError, cannot_update
from .job import Job, job_path, only_once
from .options import RUN_ONLY, job_filter, refuse_misplaced
from .orders import Order, order_of
from .progress import Progress, one_line, progress_for
from .sources import InputFile
from .transfers import upload

DEFAULT_URL = "http://127.0.0.1:8000"
PAGE_SIZE = 100
MAX_TITLE_CHARACTERS = 512


class Client:
    """The service at `url`, or else at BATCHYARD_URL. The key is `api_key`, or else BATCHYARD_API_KEY.

    Calls are tried again while the service is down or busy, and never make a job twice. Threads may share it.
    """

    def __init__(self, url: str | Connection | None = None, api_key: str | None = None) -> None:
        if not isinstance(url, Connection):
            key = os.environ.get("BATCHYARD_API_KEY") if api_key is None else api_key
            url = Connection(url or os.environ.get("BATCHYARD_URL") or DEFAULT_URL, key)
        self._connection = url

    def __repr__(self) -> str:
        return f"<Client of {self._connection.url}>"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Closes its connections. Its jobs go on."""
        self._connection.close()

    def submit(
        self, data: object = None, *, model: Model | None = None, progress: bool = True, **options: Any
    ) -> Job:
        """Uploads the rows and starts a job on them.

        `model` is the name of a served model. `data` and the options are those of `batchyard.run`, less the
        model's flags, and with `priority`, `completion_window` and `webhook_url`.
        """
        refuse_misplaced(options, ["output"], "needs a job that has ended: use `Job.save` or `Client.run`")
        return self._submit(data, options | {"model": model}, progress)

    @overload
    def run(
        self, data: Paths | None = None, *, model: Model | None = None, progress: bool = True, **options: Any
    ) -> Any: ...
    @overload
    def run(
        self, data: Items, *, model: Model | None = None, progress: bool = True, **options: Any
    ) -> list[dict[str, Any]]: ...
    @overload
    def run(
        self, data: Table, *, model: Model | None = None, progress: bool = True, **options: Any
    ) -> Table: ...
    def run(
        self, data: object = None, *, model: Model | None = None, progress: bool = True, **options: Any
    ) -> Any:
        """`submit`, and then what `batchyard.run` returns. Interrupting it cancels the job."""
        job = self._submit(data, options | {"model": model}, progress)
        try:
            job.wait()
        except KeyboardInterrupt:  # or it would hold up the next, and the caller has no handle on it
            with suppress(BatchyardError):
                self._connection.call("POST", f"{job_path(job.id)}/cancel", patience=0, timeout=5)
            raise
        return job.outcome()

    def _submit(self, data: object, options: dict[str, Any], progress: bool) -> Job:
        refuse_misplaced(
            options, RUN_ONLY, "is for `batchyard.run`; a served model got its flags when it loaded"
        )
        with order_of(data, options) as order:
            return self.start(order, progress_for(progress))

    def start(self, order: Order, progress: Progress) -> Job:
        """`submit`, for an order that has been checked."""
        if order.destination:
            order.destination.check_free()
        for note in order.source.notes:
            progress.note(note)
        request, file_ids = dict(order.options.request), []
        name = request.pop("name", None)
        title = {"name": one_line(order.source.title)[:MAX_TITLE_CHARACTERS]}
        request["metadata"] = title | request.get("metadata", {}) | ({"name": name} if name else {})

        def uploaded(file: InputFile) -> str:
            file_ids.append(upload(self._connection, file, progress))
            return file_ids[-1]

        try:
            request |= order.source.send(uploaded)
            if order.memo:
                request["memo_file_id"] = uploaded(order.memo.file)
            info = self._connection.call("POST", "jobs", json=request, headers=only_once())
        except Exception as error:  # should the job have been made after all, it goes on without its files
            with suppress(BatchyardError):
                for file_id in file_ids:
                    self._connection.call("DELETE", f"files/{file_id}", patience=0)
            if isinstance(error, ServiceError) and error.code in ("memo_differs", "invalid_memo"):
                raise cannot_update(order.destination, str(error)) from None
            raise
        return Job(self._connection, JobObject(**info), order, progress)

    def job(self, job_id: str) -> Job:
        """The job with this id."""
        return Job(self._connection, JobObject(**self._connection.call("GET", job_path(job_id))))

    def jobs(
        self, *, search: str | None = None, status: str | None = None, model: str | None = None
    ) -> Iterator[Job]:
        """Your jobs, newest first. `search` is a part of an id, a name or other metadata, in any case."""
        query = {"limit": PAGE_SIZE} | job_filter({"search": search, "status": status, "model": model})
        while True:
            page = self._connection.call("GET", "jobs", params=query)
            yield from (Job(self._connection, JobObject(**info)) for info in page["data"])
            if not page["has_more"]:
                return
            query["after"] = page["last_id"]
