"""The name of a file or a folder, wherever it is."""

import os
import posixpath
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Self
from urllib.parse import unquote

Scheme = Literal["file", "s3", "hf"]

WILDCARD = re.compile(r"[*?]|\[.+\]")
_URL = re.compile(r"([A-Za-z][A-Za-z0-9+.-]*)://(.*)", re.DOTALL)
_BUCKET = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]*")


class LocationError(Exception):
    """One line, which names the place and the remedy."""

    def __init__(self, message: str, code: str, passing: bool = False) -> None:
        super().__init__(message)
        self.message = message
        self.code = code
        self.passing = passing  # the same call may work later, with nobody's help


@dataclass(frozen=True, slots=True)
class Location:
    scheme: Scheme
    path: str  # with no slash at its end; a URL's has no empty, `.` or `..` segment

    @classmethod
    def parse(cls, text: str | os.PathLike[str]) -> Self:
        """A path, or a URL. As in each one's own tools, `%20` is an escape only in `file://`."""
        text = os.fspath(text)
        if not text or "\0" in text:
            raise _invalid(repr(text), "is not a file's name")
        if not (url := _URL.fullmatch(text)):
            return cls("file", os.path.expanduser(Path(text)))  # noqa: PTH111 (pathlib's fails on `~$a.xlsx`)
        scheme, path = url[1].lower(), url[2]
        if scheme == "file":
            if not path.startswith("/") or "\0" in unquote(path):
                raise _invalid(text, "needs a whole path, as in file:///data/rows")
            return cls("file", str(Path(unquote(path))))
        segments = path.removesuffix("/").split("/")
        if scheme not in ("s3", "hf"):
            raise _invalid(f"{scheme}://", "is not supported; give a path, s3:// or hf://")
        if not _BUCKET.fullmatch(segments[0]):  # not quoted, since it may hold a key
            first = "bucket" if scheme == "s3" else "repository"
            raise _invalid(
                f"{scheme}://", f"must be followed by a {first}'s name, with no key and no wildcard"
            )
        if {"", ".", ".."}.intersection(segments) or not path.isprintable():
            raise _invalid(repr(text), "has `//`, `.`, `..` or a control character in its path")
        return cls("s3" if scheme == "s3" else "hf", "/".join(segments))

    def __str__(self) -> str:
        return self.path if self.scheme == "file" else f"{self.scheme}://{self.path}"

    def __truediv__(self, name: str) -> "Location":
        return Location(self.scheme, name if self.path == "." else posixpath.join(self.path, name))

    @property
    def name(self) -> str:
        return posixpath.basename(self.path)

    @property
    def parents(self) -> list["Location"]:
        """Nearest first, as far as the bucket or the disk's root."""
        above = map(str, Path(self.path).parents)
        return [Location(self.scheme, path) for path in above if self.scheme == "file" or path != "."]

    def absolute(self) -> "Location":
        return Location("file", str(Path(self.path).absolute())) if self.scheme == "file" else self

    def resolved(self) -> "Location":
        """Where its links lead."""
        return Location("file", os.path.realpath(self.path)) if self.scheme == "file" else self

    def is_within(self, folder: "Location") -> bool:
        return self == folder or folder in self.parents

    def split_pattern(self) -> tuple["Location", list[str]]:
        """The folder above its first wildcard, and the segments from there on."""
        segments = Path(self.path).parts
        first = next((at for at, segment in enumerate(segments) if WILDCARD.search(segment)), len(segments))
        return Location(self.scheme, str(Path(*segments[:first]))), list(segments[first:])


@dataclass(frozen=True, slots=True)
class Entry:
    location: Location
    is_folder: bool = False
    size: int = 0
    version: str = ""  # differs once the file is written again


def _invalid(what: str, problem: str) -> LocationError:
    return LocationError(f"{what} {problem}", "invalid_url")
