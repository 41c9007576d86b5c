"""Calls to a service, tried again while it is down or busy. Every call that we make is safe to repeat."""

import random
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from ..protocol.errors import ErrorEnvelope
from .errors import AuthenticationError, OptionError, ServiceError, UnavailableError

if TYPE_CHECKING:
    import httpx2  # a fifth of the package's time to import, so it waits for the first client

TIMEOUT = (10, 300, 300, 300)  # seconds to connect, read, write, and get a connection from the pool
NO_READ_TIMEOUT = (10, None, 300, 300)
CALL_PATIENCE_SECONDS = 30
LONG_PATIENCE_SECONDS = 300  # for a wait or a transfer, which should outlast a restart of the service
ABSENT_PATIENCE_SECONDS = 1  # for an address at which nothing has ever answered
FIRST_PAUSE_SECONDS = 0.1
LONGEST_PAUSE_SECONDS = 5


class Connection:
    """`sleep` may raise, to end a wait for a service that is known to be gone."""

    def __init__(
        self,
        url: str,
        api_key: str | None = None,
        unix_socket: str | None = None,
        sleep: Callable[[float], None] = time.sleep,
    ) -> None:
        import httpx2

        key = (api_key or "").strip()
        if not (key.isascii() and key.isprintable()):
            raise OptionError("The API key has a character that no key has. Copy it again.")
        try:
            self._http = httpx2.Client(
                # OpenAI's clients take the address with /v1, so people have it at hand that way.
                base_url=(url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1") + "/v1",
                headers={"Authorization": f"Bearer {key}"} if key else {},
                transport=httpx2.HTTPTransport(uds=unix_socket) if unix_socket else None,
                timeout=TIMEOUT,
            )
        except httpx2.InvalidURL as error:
            raise OptionError(f"{url} is not a service's address: {error}") from None
        if self._http.base_url.scheme not in ("http", "https"):
            raise OptionError(f"{url} is not a service's address: start it with http:// or https://.")
        self.url = url
        self.sleep = sleep
        self.reached = False  # something has taken a connection at this address

    def call(self, method: str, path: str, patience: float = CALL_PATIENCE_SECONDS, **arguments: Any) -> Any:
        """The reply's JSON."""
        retries = Retries(self, patience)
        while True:
            try:
                with self.stream(method, path, **arguments) as response:
                    if response.headers.get("content-type") != "application/json":
                        raise ServiceError(f"What answers at {self.url} is not batchyard. Check `url`.")
                    response.read()
                    return response.json()
            except UnavailableError as error:
                retries.pause_after(error)
            except ServiceError as error:
                if method == "DELETE" and error.status_code == 404 and retries.made:
                    return None  # the try whose reply was lost did it
                raise

    @contextmanager
    def stream(self, method: str, path: str, **arguments: Any) -> Iterator["httpx2.Response"]:
        """One try."""
        import httpx2

        if self._http.is_closed:
            raise ServiceError("The client is closed. Fetch a job's results before its `with` block ends.")
        try:
            with self._http.stream(method, path, **arguments) as response:
                self.reached = True
                if not response.is_success:
                    raise self._refusal(response)
                yield response
        except (httpx2.ConnectError, httpx2.ConnectTimeout) as error:
            remedy = "Start one with `batchyard serve MODEL`, or give `url`."
            raise UnavailableError(f"No service answers at {self.url} ({error}). {remedy}") from None
        except httpx2.TransportError as error:
            self.reached = True
            raise UnavailableError(f"The connection to {self.url} failed: {error!r}") from None

    def close(self) -> None:
        self._http.close()

    def _refusal(self, response: "httpx2.Response") -> ServiceError:
        status = response.status_code
        try:
            detail = ErrorEnvelope.model_validate_json(response.read()).error
            message, code = detail.message, detail.code
        except ValueError:
            message, code = f"{self.url} answered {status} {response.reason_phrase}. Check `url`.", None
        if status == 401:
            return AuthenticationError(f"{message} (give `api_key`, or set BATCHYARD_API_KEY)", status, code)
        passing = status in (408, 429) or response.is_server_error
        return (UnavailableError if passing else ServiceError)(message, status, code)


class Retries:
    """Pauses that grow, until `patience` seconds have passed since the first failure."""

    def __init__(self, connection: Connection, patience: float) -> None:
        self.made = 0
        self._connection = connection
        self._patience = patience
        self._failed_at = 0.0

    def pause_after(self, error: UnavailableError) -> None:
        self._failed_at = self._failed_at if self.made else time.monotonic()
        patience = self._patience if self._connection.reached else ABSENT_PATIENCE_SECONDS
        patience = min(patience, self._patience)
        left = self._failed_at + patience - time.monotonic()
        pause = min(FIRST_PAUSE_SECONDS * 2 ** min(self.made, 10), LONGEST_PAUSE_SECONDS, max(left, 0))
        self._connection.sleep(pause * (1 + _JITTER.random() / 4))  # so that clients do not return as one
        if left <= 0:
            raise error
        self.made += 1


_JITTER = random.SystemRandom()  # which leaves the user's own seeded numbers alone
