"""Where a webhook may go: to public addresses, and to the private ones that the operator allows."""

import socket
from collections.abc import Sequence
from contextlib import suppress
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network

import httpx2

from ..protocol.errors import RequestError

Address = IPv4Address | IPv6Address


def check_url(url: str, allow: Sequence[str]) -> httpx2.URL:
    """Refuse what is plainly wrong without looking the name up. `resolve` has the last word."""
    try:
        parsed = httpx2.URL(url)
        host = parsed.raw_host.decode().encode("idna").decode()
    except (httpx2.InvalidURL, UnicodeError):
        raise _refusal("the webhook's URL is not valid") from None
    if parsed.scheme not in ("http", "https") or not host or not 0 < (parsed.port or 80) < 2**16:
        raise _refusal("a webhook's URL looks like https://example.com/path")
    with suppress(ValueError):  # it is a name
        _check(host, ip_address("127.0.0.1" if host == "localhost" else host), allow)
    return parsed


def resolve(url: httpx2.URL, allow: Sequence[str]) -> list[str]:
    """The host's addresses, if all are allowed. Connect to these: a second look-up could answer otherwise."""
    host = url.raw_host.decode()
    found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    addresses = list(dict.fromkeys(str(entry[4][0]) for entry in found))
    for address in addresses:
        _check(host, ip_address(address), allow)
    return addresses


def _check(host: str, address: Address, allow: Sequence[str]) -> None:
    if isinstance(address, IPv6Address):  # these two forms lead to an IPv4 address
        address = address.ipv4_mapped or address.sixtofour or address
    site_local = isinstance(address, IPv6Address) and address.is_site_local
    public = address.is_global and not (address.is_multicast or address.is_reserved or site_local)
    if not public and not any(_allows(entry, host, address) for entry in allow):
        raise _refusal(
            f"{host} is not a public address; the operator can allow it in BATCHYARD_WEBHOOK_ALLOW"
        )


def _allows(entry: str, host: str, address: Address) -> bool:
    try:
        return address in ip_network(entry, strict=False)
    except ValueError:
        return entry.lower() == host


def _refusal(message: str) -> RequestError:
    return RequestError(message, code="invalid_webhook_url")
