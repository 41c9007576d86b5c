"""A job on a service: waiting for it, and fetching its results."""

import os
import sys
import time
import uuid
import warnings
from collections.abc import Generator, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self
from urllib.parse import quote

from ..protocol.exports import ExportQuery
from ..protocol.job_objects import ErrorGroup, JobObject
from ..protocol.states import Status
from ..protocol.warnings import JobWarning
from . import trials
from .choosing import destination_of
from .connection import LONG_PATIENCE_SECONDS, Connection, Retries
from .destinations import Destination, Export
from .errors import BatchyardError, FailedRowsWarning, InputError, StorageError, UnavailableError
from .options import export_query, refuse_unknown, retry_request
from .orders import Order
from .progress import Progress, describe, describe_warning, progress_for
from .transfers import download

if TYPE_CHECKING:
    import pandas as pd
    import pyarrow as pa

FIRST_POLL_SECONDS = 0.02
POLL_SECONDS = 0.5


class Job:
    """A job that `Client.submit` made or `Client.job` found.

    `info` is the API's job object as it was last seen. The methods that give results wait for the job's end,
    and take the options of an export, over those that were given to `submit`.
    """

    def __init__(
        self,
        connection: Connection,
        info: JobObject,
        order: Order | None = None,
        progress: bool | Progress = True,
    ) -> None:
        self.info = info
        self._connection = connection
        self._order = order
        self._progress = progress_for(progress)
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

    def wait(self, timeout: float | None = None, *, progress: bool | Progress | None = None) -> Self:
        """Returns once the job has ended, in whatever way, or raises `TimeoutError` after `timeout` seconds.

        It outlasts a restart of the service. Interrupting it leaves the job running.
        """
        shown, started_at = self._progress if progress is None else progress_for(progress), time.monotonic()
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

    def retry(self, **changes: Any) -> "Job":
        """Starts a new job of the rows that failed or never ran.

        It takes another `template`, `template_file` or `input_column`, and fields such as `max_tokens`.
        This job's results with `merged=True` then have the retry's in place of the failures.
        """
        request = retry_request(changes)
        info = self._connection.call("POST", f"{self._path}/retry", json=request, headers=only_once())
        return Job(self._connection, JobObject(**info), self._order, self._progress)

    def delete(self) -> None:
        """Deletes a job that has ended, with its results."""
        self._connection.call("DELETE", self._path)

    def save(self, output: str | os.PathLike[str], **options: Any) -> None:
        """Writes the results as `-o` does: in the format that the name gives, and whole or not at all."""
        destination = destination_of(output, self._query(options).get("format"))
        self._ran().write(destination, **options)

    def to_arrow(self, **options: Any) -> "pa.Table":
        """The results, with one row for each row of input and in its order."""
        return self._table(self._query(options))

    def to_pandas(self, **options: Any) -> "pd.DataFrame":
        """The same as a frame. If the rows were submitted as one, it has that one's index and dtypes."""
        from .frame_sources import holds_pandas

        query = self._query(options)
        if self._order and holds_pandas(self._order.source):
            return self._like_input(self._order, query)
        return self._table(query).to_pandas()

    def outcome(self) -> Any:
        """What `run` returns. It writes the order's output first."""
        order = self._order
        assert order
        if self._ran().info.dry_run:
            return self.info
        for warning in self.info.warnings:
            self._progress.note(f"Warning: {describe_warning(warning)}")
        for note in self.notes():
            self._progress.note(note)
        if order.destination:
            self.write(order.destination)
            if not order.source.in_memory and not self.info.estimate:
                self._warn_of_failures()
                return Path(output) if "://" not in (output := str(order.destination)) else output
        elif self.info.errors:
            raise StorageError(f"{self.info.errors.data[0].message}.")
        elif self.info.output_url and not order.source.in_memory and not self.info.estimate:
            self._warn_of_failures()
            return self.info.output_url
        return self._like_input(order, self._query({}))

    def write(self, destination: Destination, **options: Any) -> None:
        """Writes the results so far."""
        order, status = self._order, self.info.status
        if order and order.options.own.update and status is not Status.COMPLETED:
            raise BatchyardError(f"The job was {status}, so {destination} is left as it was.")
        memo = partial(download, self._connection, f"{self._path}/memo", {}) if self.info.id_column else None
        query = self._query(options)
        ranges = partial(self._part_ranges, query.get("merged", False))
        destination.write(Export(self.id, query, self.export, ranges, memo))

    def notes(self) -> Iterator[str]:
        """What an ended trial or update has to tell, line by line."""
        info = self.info
        if info.estimate:
            query = {"include_input": True, "limit": trials.SHOWN_ROWS}
            yield from trials.shown_rows(
                self._connection.call("GET", f"{self._path}/results", params=query)["data"]
            )
            yield from trials.conclusions(info)
        if self._order and self._order.memo and info.status is Status.COMPLETED:
            ran = info.request_counts.total - info.reused
            yield f"{ran:,} rows ran, and {info.reused:,} kept their earlier answers."

    def export(self, **query: Any) -> Generator[bytes]:
        """The bytes of the API's export with exactly this query. Of a running job, its results so far."""
        query = {name: "" if value == [] else value for name, value in query.items()}  # `keep=` is none
        return download(self._connection, f"{self._path}/export", query)

    def _part_ranges(self, merged: bool) -> list[range]:
        parts = self._connection.call("GET", f"{self._path}/parts", params={"merged": merged})["data"]
        return [range(part["start"], part["stop"]) for part in parts]

    def _query(self, options: Mapping[str, Any]) -> dict[str, Any]:
        refuse_unknown(options, ExportQuery.model_fields)
        return export_query({**(self._order.options.export if self._order else {}), **options})

    def _like_input(self, order: Order, query: dict[str, Any]) -> Any:
        options = order.options.request | query
        joined = order.source.in_memory and not options.get("pairs") and options.get("shape") != "messages"
        results = order.source.like_input(self._table(query | {"keep": []} if joined else query), options)
        return trials.carrying(results, self.info.estimate)

    def _table(self, query: dict[str, Any]) -> "pa.Table":
        import pyarrow as pa
        import pyarrow.parquet as pq

        if not query.get("pairs"):
            query = {"shape": self.info.shape or "columns"} | query
        received = pa.BufferOutputStream()
        for chunk in self._ran().export(**query | {"format": "parquet"}):
            received.write(chunk)
        table = pq.read_table(pa.BufferReader(received.getvalue()))
        if not query.get("merged"):
            self._warn_of_failures()
        elif "error" in table.column_names and (causes := table["error"].drop_null()):
            _warn_of(len(causes), len(table), causes[0].as_py())
        return table

    def _warn_of_failures(self) -> None:
        counts = self.info.request_counts
        if unanswered := counts.total - counts.completed:
            commonest = self.errors()[:1] if counts.failed else []
            cause = commonest[0].message if commonest else f"the job was {self.info.status}"
            _warn_of(unanswered, counts.total, cause)

    def _ran(self) -> Self:
        info = self.wait().info
        if info.refused:
            reasons = [error.message for error in info.errors.data] if info.errors else []
            raise InputError(f"The input was refused, and no row ran: {'; '.join(reasons[:3])}")
        return self


def job_path(job_id: str) -> str:
    return f"jobs/{quote(job_id, safe='')}"


def only_once() -> dict[str, str]:
    """Headers with which a call that is tried again still makes one job."""
    return {"Idempotency-Key": uuid.uuid4().hex}


def _warn_of(failed: int, total: int, cause: str) -> None:
    message = f'{failed:,} of {total:,} rows have "error" set, such as for: {cause}'
    warnings.warn(message, FailedRowsWarning, stacklevel=_depth_of_caller())


def _depth_of_caller() -> int:
    """The `stacklevel` at which a warning points to the user's own line."""
    frame, depth = sys._getframe(1), 1
    while frame.f_back and frame.f_globals.get("__package__") == __package__:
        frame, depth = frame.f_back, depth + 1
    return depth
