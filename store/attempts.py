"""Which of its planners' deaths count against a source.

A planner that starts again first reads what an earlier one survived, and a death there says little of the
input. So it takes a *strike* only on coming to rows that none has got through.
Getting further clears the strikes of those before it.
"""

from typing import Any

from sqlalchemy import Column, Connection, case, or_, update

from .database import Database
from .sources import Source
from .tables import sources

_FRESH = {"attempts": 1, "strikes": 1}  # the planner that has got further is the only one that counts
CLAIMED = {
    "attempts": sources.c.attempts + 1,
    "strikes": sources.c.strikes + case((sources.c.reached == 0, 1), else_=0),
}


class Attempt:
    """One planner's way through the source that it has just claimed."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._read, self._reached = 0, source.reached
        self.strikes_before = source.strikes - self._has_strike

    @property
    def _has_strike(self) -> bool:
        return self._read >= self._reached

    def survived(self, connection: Connection, rows: int) -> None:
        """It has read this many more. Call it last in a transaction that has checked the lease."""
        read = self._read + rows
        if read > self._reached:
            self._change(connection, reached=read, **_FRESH)
            self._reached, self.strikes_before = read, 0
        elif rows and read == self._reached:
            self._change(connection, strikes=sources.c.strikes + 1)
        self._read = read

    def begin_second_pass(self, connection: Connection) -> None:
        self._change(connection, reached=0, **_FRESH)
        self._read = self._reached = self.strikes_before = 0

    def blame(self, database: Database) -> None:
        """The source failed it, wherever it had got to."""
        if not self._has_strike:
            with database.write() as connection:
                self._change(connection, self._is_own(), strikes=sources.c.strikes + 1)

    def excuse(self, database: Database, wholly: bool) -> None:
        """It did not die. This holds even if another planner has taken over, unless that has got further.

        Unless `wholly`, it stays among the attempts: a source may make its planners lose their leases.
        """
        fewer = {
            "strikes": _less(sources.c.strikes, self._has_strike),
            "attempts": _less(sources.c.attempts, wholly),
        }
        with database.write() as connection:
            self._change(connection, or_(self._is_own(), sources.c.reached == self._reached), **fewer)

    def _is_own(self) -> Any:
        return sources.c.lease_token == self._source.lease_token

    def _change(self, connection: Connection, *conditions: Any, **values: Any) -> None:
        own = update(sources).where(sources.c.number == self._source.number, *conditions)
        connection.execute(own.values(values))


def _less(counter: Column[int], lessened: bool) -> Any:
    return case((counter > 0, counter - int(lessened)), else_=0)
