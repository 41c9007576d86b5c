"""Fetches an image from a host that the operator has listed, within limits on size and time."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from ipaddress import ip_address, ip_network

import httpx2

from ..protocol.errors import RequestError
from ..protocol.images import bad_image
from ..protocol.limits import past_limit
from .addresses import Purpose, guarded, parse_url

MAX_REDIRECTS = 3
_IMAGE = Purpose("image", "BATCHYARD_IMAGE_HOSTS, by its address", "invalid_image_url")
_HEADERS = {"user-agent": "batchyard", "accept": "image/*", "accept-encoding": "identity"}


def fetch_image(
    url: str, hosts: Sequence[str], allow: Sequence[str], max_bytes: int, seconds: float
) -> bytes:
    """`allow` has further private addresses. A message names only the host: the rest may be a signature."""
    host = _listed_host(url, hosts)
    # A listed name is someone else's to point elsewhere, so it opens no private address by itself.
    allow = [*allow, *(entry for entry in hosts if entry == "localhost" or _is_network(entry))]
    try:
        return asyncio.run(asyncio.wait_for(_follow(url, hosts, allow, max_bytes), seconds))
    except TimeoutError:
        limit = f"{seconds:g} seconds (BATCHYARD_IMAGE_TIMEOUT_SECONDS)"
        raise _not_fetched(f"{host} did not send it within {limit}") from None
    except (httpx2.HTTPError, httpx2.InvalidURL, OSError) as error:
        raise _not_fetched(f"it could not be fetched from {host} ({type(error).__name__})") from None


async def _follow(url: str, hosts: Sequence[str], allow: Sequence[str], max_bytes: int) -> bytes:
    for _ in range(1 + MAX_REDIRECTS):
        host = _listed_host(url, hosts)
        async with guarded("GET", url, allow, _IMAGE, _HEADERS) as response:
            if response.has_redirect_location:
                url = str(httpx2.URL(url).join(response.headers["location"]))
            elif response.status_code == 200:
                return await _body(response, max_bytes)
            else:
                raise _not_fetched(f"{host} answered {response.status_code}")
    raise _not_fetched(f"its URL redirects more than {MAX_REDIRECTS} times")


async def _body(response: httpx2.Response, max_bytes: int) -> bytes:
    """As it was sent, since unpacking could make it any size."""
    data, declared = bytearray(), int(response.headers.get("content-length", 0))
    if declared <= max_bytes:
        async for chunk in response.aiter_raw():
            data += chunk
            if len(data) > max_bytes:
                break
    if max(declared, len(data)) > max_bytes:
        raise bad_image(past_limit("it has too many bytes", "max_line_bytes", max_bytes), "image_too_large")
    return bytes(data)


def _listed_host(url: str, hosts: Sequence[str]) -> str:
    host = parse_url(url, _IMAGE).raw_host.decode()
    if not any(_lists(entry.lower(), host) for entry in hosts):
        message = (
            f"the service fetches no image from {host}; send a data: URL, "
            "or have the operator list the host in BATCHYARD_IMAGE_HOSTS"
        )
        raise bad_image(message, _IMAGE.code)
    return host


def _lists(entry: str, host: str) -> bool:
    with suppress(ValueError):
        return ip_address(host) in ip_network(entry, strict=False)
    return entry in (host, "*") or (entry.startswith("*.") and host.endswith(entry[1:]))


def _is_network(entry: str) -> bool:
    with suppress(ValueError):
        return bool(ip_network(entry, strict=False))
    return False


def _not_fetched(message: str) -> RequestError:
    return bad_image(message, "image_not_fetched")
