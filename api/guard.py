"""Decides whose request this is, before any of its body is read. Every path is closed unless listed here."""

from ipaddress import ip_address
from urllib.parse import urlsplit

from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from ..protocol.errors import RequestError
from ..settings import Settings
from ..store import keys
from ..store.database import Database
from .replies import EXPECTED, error_reply

PUBLIC_PATHS = frozenset({"/", "/health", "/ready", "/metrics", "/openapi.json"})
PUBLIC_PREFIX = "/dashboard/"


def is_public(path: str) -> bool:
    return path in PUBLIC_PATHS or path.startswith(PUBLIC_PREFIX)


def is_loopback(host: str) -> bool:
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


class Guard:
    def __init__(self, app: ASGIApp, settings: Settings, database: Database) -> None:
        self._app = app
        self._settings = settings
        self._database = database
        self._keys_exist = False  # once true, it stays true

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope["type"] == "http":
            request = Request(scope)
            try:
                await self._admit(request)
            except EXPECTED as error:
                app = await error_reply(request, error)
        await app(scope, receive, send)

    async def _admit(self, request: Request) -> None:
        stranger = self._sign_of_stranger(request)
        if not is_public(request.scope["path"]):
            key = await run_in_threadpool(self._find_key, request, stranger)
            request.state.owner = key.name if key else keys.KEYLESS_OWNER
            request.state.outranks = key is not None and key.outranks
        elif stranger and not await run_in_threadpool(self._needs_key):
            raise stranger

    def _needs_key(self) -> bool:
        self._keys_exist = self._keys_exist or keys.any_exist(self._database)
        return self._keys_exist

    def _find_key(self, request: Request, stranger: RequestError | None) -> keys.Key | None:
        """None while the service has no key."""
        if not self._needs_key():
            if stranger:
                raise stranger
            return None
        scheme, _, key = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer":
            message = "an API key is needed; send it as `Authorization: Bearer KEY`"
        elif found := keys.find_live(self._database, key.strip()):
            return found
        else:
            message = "the API key is unknown or revoked; `batchyard keys create NAME` makes one"
        raise RequestError(
            message, status_code=401, code="invalid_api_key", headers={"WWW-Authenticate": "Bearer"}
        )

    def _sign_of_stranger(self, request: Request) -> RequestError | None:
        """Without keys, a web page could reach us through its visitor's browser, or by rebinding its name."""
        authority = request.headers.get("host", "").lower()
        origin = request.headers.get("origin")
        if not self._is_our_name(authority):
            message = (
                f"the host {authority!r} is refused; create an API key, or add it to BATCHYARD_ALLOWED_HOSTS"
            )
            return RequestError(message, status_code=403, code="foreign_host")
        if origin is not None and origin.lower() not in (f"http://{authority}", f"https://{authority}"):
            message = f"requests from {origin!r} are refused while the service has no API key"
            return RequestError(message, status_code=403, code="foreign_origin")
        return None

    def _is_our_name(self, authority: str) -> bool:
        allowed = [name.lower() for name in self._settings.allowed_hosts]
        if self._settings.allow_no_key and not allowed:
            return True
        try:
            host = urlsplit(f"//{authority}").hostname or ""
        except ValueError:
            return False
        return is_loopback(host) or host in allowed
