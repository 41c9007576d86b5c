"""What ran, but may not be what was meant. One row gives *remarks*, and its job sums them as *warnings*."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from .errors import printable


@dataclass(frozen=True, slots=True)
class Remark:
    code: str  # one of a fixed few, so that a job's warnings stay short whatever its rows hold
    message: str  # of this one row, with the remedy if there is one


@dataclass(frozen=True, slots=True)
class JobWarning:
    """`count` rows have this `code`. `message` describes the first of them, which is on `first_line`."""

    code: str
    message: str
    count: int
    first_line: int


class Warnings:
    """A running sum, which comes out the same in whatever order rows are added."""

    def __init__(self, earlier: Iterable[JobWarning] = ()) -> None:
        self._by_code = {warning.code: warning for warning in earlier}

    def add(self, line: int, *remarks: Remark) -> None:
        """Counts the row on `line` once for each code."""
        if not remarks:
            return
        for remark in {remark.code: remark for remark in reversed(remarks)}.values():
            self.merge(JobWarning(remark.code, remark.message, 1, line))

    def merge(self, new: JobWarning, file_name: str | None = None) -> None:
        known = self._by_code.get(new.code)
        count = new.count + (known.count if known else 0)
        if known and known.first_line <= new.first_line:
            self._by_code[new.code] = replace(known, count=count)
        else:
            message = printable(f"{file_name}: {new.message}" if file_name else new.message)
            self._by_code[new.code] = replace(new, message=message, count=count)

    def __iter__(self) -> Iterator[JobWarning]:
        return iter(sorted(self._by_code.values(), key=lambda warning: (warning.first_line, warning.code)))
