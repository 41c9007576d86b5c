"""The places that the operator lets the service read and write by itself."""

from collections.abc import Sequence
from pathlib import Path

from .urls import WILDCARD, Location, LocationError

SETTING = "BATCHYARD_STORAGE_ROOTS"


class Roots:
    def __init__(self, roots: Sequence[str]) -> None:
        self._roots = [*map(parse_root, roots)]

    def locate(self, url: str) -> Location:
        """A user's URL, if it is allowed. A refusal says nothing of what exists outside the roots."""
        if not self._roots:
            message = f"this service reads and writes no URLs; its operator can allow some in {SETTING}"
            raise LocationError(message, "url_not_allowed")
        location = Location.parse(url)
        if location.scheme == "file" and (not url.lower().startswith(("/", "file:")) or _goes_up(location)):
            raise LocationError(f"{url} must be a whole path, with no `..` in it", "url_not_allowed")
        self.check(location.split_pattern()[0])
        self.check(location)
        return location

    def check(self, location: Location) -> None:
        """By its name, and by where its links lead now. So it is asked again before each use."""
        real = [root.resolved() for root in self._roots]
        if not any(map(location.is_within, [*self._roots, *real])):
            message = f"{location} is outside the places that the operator allows in {SETTING}"
            raise LocationError(message, "url_not_allowed")
        if not any(map(location.resolved().is_within, real)):
            message = (
                f"{location} is a link that leads outside the places that the operator allows in {SETTING}"
            )
            raise LocationError(message, "url_not_allowed")


def parse_root(text: str) -> Location:
    root = Location.parse(text)
    if WILDCARD.search(root.path) or _goes_up(root) or root != root.absolute():
        message = f"{text} is not a whole path or URL with no wildcard, such as /data or s3://bucket/prefix"
        raise LocationError(message, "invalid_url")
    return root


def _goes_up(location: Location) -> bool:
    return ".." in Path(location.path).parts
