"""Where the service may connect for a user: to public addresses, and the private ones that are allowed."""

import asyncio
import socket
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network

import httpx2

from ..protocol.errors import RequestError

Address = IPv4Address | IPv6Address


@dataclass(frozen=True, slots=True)
class Purpose:
    """How a refusal is worded."""

    noun: str
    setting: str
    code: str


WEBHOOK = Purpose("webhook", "BATCHYARD_WEBHOOK_ALLOW", "invalid_webhook_url")


def check_url(url: str, allow: Sequence[str], purpose: Purpose = WEBHOOK) -> httpx2.URL:
    """Refuse what is plainly wrong without looking the name up. `resolve` has the last word."""
    parsed = parse_url(url, purpose)
    host = parsed.raw_host.decode()
    with suppress(ValueError):  # it is a name
        _check(host, ip_address("127.0.0.1" if host == "localhost" else host), allow, purpose)
    return parsed


def parse_url(url: str, purpose: Purpose) -> httpx2.URL:
    try:
        parsed = httpx2.URL(url)
        host = parsed.raw_host.decode().encode("idna").decode()
    except (httpx2.InvalidURL, UnicodeError):
        raise RequestError(f"the {purpose.noun}'s URL is not valid", code=purpose.code) from None
    if parsed.scheme not in ("http", "https") or not host or not 0 < (parsed.port or 80) < 2**16:
        message = f"the {purpose.noun}'s URL should look like https://example.com/path"
        raise RequestError(message, code=purpose.code)
    return parsed


def resolve(url: httpx2.URL, allow: Sequence[str], purpose: Purpose = WEBHOOK) -> list[str]:
    """The host's addresses, if all are allowed. Connect to these: a second look-up could answer otherwise."""
    host = url.raw_host.decode()
    found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    addresses = list(dict.fromkeys(str(entry[4][0]) for entry in found))
    for address in addresses:
        _check(host, ip_address(address), allow, purpose)
    return addresses


@asynccontextmanager
async def guarded(
    method: str,
    url: str,
    allow: Sequence[str],
    purpose: Purpose,
    headers: Mapping[str, str],
    body: str | None = None,
) -> AsyncIterator[httpx2.Response]:
    """Connects to an address that was checked, through no proxy, follows no redirect and reads no body."""
    target = check_url(url, allow, purpose)
    *others, last = await asyncio.to_thread(resolve, target, allow, purpose)
    async with httpx2.AsyncClient(trust_env=False, timeout=None) as client, AsyncExitStack() as opened:

        async def at(address: str) -> httpx2.Response:
            stream = client.stream(
                method,
                target.copy_with(host=address),
                headers={**headers, "host": target.netloc.decode()},
                content=body,
                extensions={"sni_hostname": target.raw_host.decode()},
            )
            return await opened.enter_async_context(stream)

        for address in others:
            with suppress(httpx2.ConnectError):
                response = await at(address)
                break
        else:
            response = await at(last)
        yield response


def _check(host: str, address: Address, allow: Sequence[str], purpose: Purpose) -> None:
    if isinstance(address, IPv6Address):  # these two forms lead to an IPv4 address
        address = address.ipv4_mapped or address.sixtofour or address
    site_local = isinstance(address, IPv6Address) and address.is_site_local
    public = address.is_global and not (address.is_multicast or address.is_reserved or site_local)
    if not public and not any(_allows(entry, host, address) for entry in allow):
        message = f"{host} is not a public address; the operator can allow it in {purpose.setting}"
        raise RequestError(message, code=purpose.code)


def _allows(entry: str, host: str, address: Address) -> bool:
    try:
        return address in ip_network(entry, strict=False)
    except ValueError:
        return entry.lower() == host
