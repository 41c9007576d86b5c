"""When steps that shrank for lack of memory may grow again."""

_LEAST_ROWS = 64
_MOST_ROWS = 8192
_FORGOTTEN_ROWS = 4 * _MOST_ROWS  # after so many, running out of memory is news again


class Regrowth:
    """Running out of memory undoes the work on every running row, so each failed try doubles the wait.

    It counts finished rows, not steps: however long the answers, some end between two tries.
    """

    def __init__(self) -> None:
        self._wait_rows = _LEAST_ROWS  # before the first try
        self._calm_rows = self._next_try = _FORGOTTEN_ROWS  # both count from the last time that it ran out

    def ran_out(self) -> None:
        if self._calm_rows >= _FORGOTTEN_ROWS:
            self._wait_rows = _LEAST_ROWS
        elif self._next_try > self._wait_rows:  # it has tried since
            self._wait_rows = min(2 * self._wait_rows, _MOST_ROWS)
        self._calm_rows, self._next_try = 0, self._wait_rows

    def finished_row(self) -> None:
        self._calm_rows += 1

    def take_turn(self) -> bool:
        """Whether to try now."""
        if due := self._calm_rows >= self._next_try:
            self._next_try = self._calm_rows + _LEAST_ROWS
        return due
