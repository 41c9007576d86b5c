"""The commands' way to a service: the same HTTP API that any other client uses."""

from collections.abc import Generator, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import quote

import httpx2
from rich.progress import open as open_with_progress

from ..protocol.errors import ErrorEnvelope
from ..protocol.jobs import ErrorGroup, JobObject
from .destinations import Output
from ..cli.terminal import CommandError, err, one_line

TIMEOUT = httpx2.Timeout(300, connect=10)
PAGE_SIZE = 100


class Unavailable(CommandError):
    """The service is down or busy. The same call may work later."""


class Client:
    def __init__(self, url: str, api_key: str | None = None, unix_socket: Path | None = None) -> None:
        key = (api_key or "").strip()
        if not (key.isascii() and key.isprintable()):
            raise CommandError("The API key has a character that no key has. Copy it again.")
        try:
            self._http = httpx2.Client(
                # OpenAI's clients take the address with /v1, so people have it at hand that way.
                base_url=(url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1") + "/v1",
                headers={"Authorization": f"Bearer {key}"} if key else {},
                transport=httpx2.HTTPTransport(uds=str(unix_socket)) if unix_socket else None,
                timeout=TIMEOUT,
            )
        except httpx2.InvalidURL as error:
            raise CommandError(f"{url} is not a service's address: {error}") from None
        self._url = url

    def submit(self, file: Path, request: dict[str, Any]) -> JobObject:
        quiet = not err.is_terminal
        with open_with_progress(
            file, "rb", description="Uploading", console=err, transient=True, disable=quiet
        ) as data:
            upload = self._call("POST", "files", data={"purpose": "batch"}, files={"file": (file.name, data)})
        try:
            source = {"input_file_id": upload["id"], "metadata": {"name": one_line(file.name)}}
            return JobObject(**self._call("POST", "jobs", json=request | source))
        except CommandError:
            self._call("DELETE", f"files/{upload['id']}")
            raise

    def jobs(self) -> Iterator[JobObject]:
        """Newest first."""
        query: dict[str, Any] = {"limit": PAGE_SIZE}
        while True:
            page = self._call("GET", "jobs", params=query)
            yield from (JobObject(**job) for job in page["data"])
            if not page["has_more"]:
                return
            query["after"] = page["last_id"]

    def job(self, job_id: str) -> JobObject:
        return JobObject(**self._call("GET", _job_path(job_id)))

    def cancel(self, job_id: str) -> JobObject:
        return JobObject(**self._call("POST", f"{_job_path(job_id)}/cancel"))

    def retry(self, job_id: str) -> JobObject:
        return JobObject(**self._call("POST", f"{_job_path(job_id)}/retry"))

    def delete(self, job_id: str) -> None:
        self._call("DELETE", _job_path(job_id))

    def errors(self, job_id: str) -> list[ErrorGroup]:
        return [ErrorGroup(**group) for group in self._call("GET", f"{_job_path(job_id)}/errors")["data"]]

    def export(self, job_id: str, output: Output) -> Generator[bytes]:
        query = {"format": output.format, "pairs": str(output.pairs).lower()}
        with self._stream("GET", f"{_job_path(job_id)}/export", params=query) as response:
            yield from response.iter_bytes()

    def _call(self, method: str, path: str, **arguments: Any) -> Any:
        with self._stream(method, path, **arguments) as response:
            if response.headers.get("content-type") != "application/json":
                raise CommandError(f"What answers at {self._url} is not batchyard. Check --url.")
            response.read()
            return response.json()

    @contextmanager
    def _stream(self, method: str, path: str, **arguments: Any) -> Iterator[httpx2.Response]:
        try:
            with self._http.stream(method, path, **arguments) as response:
                if not response.is_success:
                    raise self._refusal(response)
                yield response
        except httpx2.ConnectError as error:
            remedy = "Start one with `batchyard serve MODEL`, or give --url."
            raise Unavailable(f"No service answers at {self._url} ({error}). {remedy}") from None
        except httpx2.TransportError as error:
            raise Unavailable(f"The connection to {self._url} failed: {error!r}") from None

    def _refusal(self, response: httpx2.Response) -> CommandError:
        try:
            message = ErrorEnvelope.model_validate_json(response.read()).error.message
        except ValueError:
            message = f"{self._url} answered {response.status_code} {response.reason_phrase}. Check --url."
        if response.status_code == 401:
            message += " (give --api-key, or set BATCHYARD_API_KEY)"
        return Unavailable(message) if response.is_server_error else CommandError(message)


def _job_path(job_id: str) -> str:
    return f"jobs/{quote(job_id, safe='')}"
