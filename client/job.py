"""A job on a service: waiting for it, and fetching its results."""

import os
import time
import uuid
from collections.abc import Generator, Mapping
from typing import TYPE_CHECKING, Any, Self
from urllib.parse import quote

from ..protocol.exports import ExportQuery
from ..protocol.jobs import ErrorGroup, JobObject
from ..protocol.states import Status
from ..protocol.warnings import JobWarning
from .connection import LONG_PATIENCE_SECONDS, Connection, Retries
from .destinations import Destination, destination_of
from .errors import InputError, UnavailableError
from .options import export_query, refuse_unknown
from .orders import Order
from .progress import Progress, describe, progress_for
from .transfers import download

if TYPE_CHECKING:
    import pyarrow as pa

FIRST_POLL_SECONDS = 0.02
POLL_SECONDS = 0.5


class Job:
    """A job that `Client.submit` made or `Client.job` found.

    `info` is the API's job object as it was last seen. The methods that give results wait for the job's end,
    and take the options of an export, over those that were given to `submit`.
    """

    def __init__(self, connection: Connection, info: JobObject, order: Order | None = None) -> None:
        self.info = info
        self._connection = connection
        self._order = order
        self._path = job_path(info.id)

    def __repr__(self) -> str:
        return f"<Job {self.id}: {self.info.status}, {describe(self.info)}>"

    @property
    def id(self) -> str:
        return self.info.id

    @property
    def status(self) -> Status:
        """As it is now. It equals its name, such as "completed"."""
        return (self if self.info.status.ended else self.refresh()).info.status

    @property
    def warnings(self) -> list[JobWarning]:
        """What ran, but may not be what was meant."""
        return (self if self.info.status.ended else self.refresh()).info.warnings

    def refresh(self) -> Self:
        """Fetches `info` again."""
        self.info = JobObject(**self._connection.call("GET", self._path))
        return self

    def wait(self, timeout: float | None = None, *, progress: bool | Progress = True) -> Self:
        """Returns once the job has ended, in whatever way, or raises `TimeoutError` after `timeout` seconds.

        It outlasts a restart of the service. Interrupting it leaves the job running.
        """
        shown, started_at = progress_for(progress), time.monotonic()
        retries = Retries(self._connection, LONG_PATIENCE_SECONDS)
        try:
            while not self.info.status.ended:
                waited = time.monotonic() - started_at
                if timeout is not None and waited >= timeout:
                    raise TimeoutError(f"The job goes on after {timeout:g} seconds: {describe(self.info)}.")
                self._connection.sleep(min(FIRST_POLL_SECONDS + waited / 50, POLL_SECONDS))
                try:
                    self.info = JobObject(**self._connection.call("GET", self._path, patience=0))
                except UnavailableError as error:
                    shown.show("Waiting for the service to answer again", 0, 0)
                    retries.pause_after(error)
                else:
                    shown.show_job(self.info)
                    retries = Retries(self._connection, LONG_PATIENCE_SECONDS)
        finally:
            shown.clear()
        return self

    def errors(self) -> list[ErrorGroup]:
        """The failed rows by cause, the commonest first."""
        return [ErrorGroup(**group) for group in self._connection.call("GET", f"{self._path}/errors")["data"]]

    def cancel(self) -> Self:
        """Stops the job. Its finished rows stay."""
        self.info = JobObject(**self._connection.call("POST", f"{self._path}/cancel"))
        return self

    def retry(self) -> "Job":
        """Starts a new job of the rows that failed or never ran."""
        info = self._connection.call("POST", f"{self._path}/retry", headers=only_once())
        return Job(self._connection, JobObject(**info), self._order)

    def delete(self) -> None:
        """Deletes a job that has ended, with its results."""
        self._connection.call("DELETE", self._path)

    def save(self, output: str | os.PathLike[str], **options: Any) -> None:
        """Writes the results as `-o` does: in the format that the name gives, and whole or not at all."""
        destination = destination_of(output, self._query(options).get("format"))
        self._ran().write(destination, **options)

    def to_arrow(self, **options: Any) -> "pa.Table":
        """The results, in input order."""
        import pyarrow as pa
        import pyarrow.parquet as pq

        query = self._query(options) | {"format": "parquet"}
        return pq.read_table(pa.BufferReader(b"".join(self._ran().export(**query))))

    def write(self, destination: Destination, **options: Any) -> None:
        """Writes the results so far."""
        query = self._query(options)
        destination.write(lambda **more: self.export(**query | more))

    def export(self, **query: Any) -> Generator[bytes]:
        """The bytes of the API's export with exactly this query. Of a running job, its results so far."""
        # A query cannot spell an empty list, so lists go as they do on the command line.
        query = {name: ",".join(value) if isinstance(value, list) else value for name, value in query.items()}
        return download(self._connection, f"{self._path}/export", query)

    def _query(self, options: Mapping[str, Any]) -> dict[str, Any]:
        refuse_unknown(options, ExportQuery.model_fields)
        return export_query({**(self._order.options.export if self._order else {}), **options})

    def _ran(self) -> Self:
        info = self.wait().info
        if info.status is Status.FAILED:
            reasons = [error.message for error in info.errors.data] if info.errors else []
            raise InputError(f"The input was refused, and no row ran: {'; '.join(reasons[:3])}")
        return self


def job_path(job_id: str) -> str:
    return f"jobs/{quote(job_id, safe='')}"


def only_once() -> dict[str, str]:
    """Headers with which a call that is tried again still makes one job."""
    return {"Idempotency-Key": uuid.uuid4().hex}
