"""Progress for the commands: a bar on a terminal, and now and then a line in a log."""

import sys
import time
from dataclasses import replace

from ..client.progress import TextBar, describe_warning
from ..protocol.job_objects import JobObject
from .terminal import say, warn

LOG_SECONDS = 30


class CommandProgress(TextBar):
    def __init__(self) -> None:
        super().__init__()
        self._logged_at: float | None = None
        self._first_look_at: float | None = None
        self._told: set[str] = set()

    def show(self, text: str, done: int, total: int) -> None:
        super().show(text, done, total)
        self._logged_at = self._logged_at or time.monotonic()
        if not sys.stderr.isatty() and time.monotonic() - self._logged_at > LOG_SECONDS:
            self._logged_at = time.monotonic()
            say(text)

    def show_job(self, job: JobObject) -> None:
        """A long job's owner may want to stop it, and should not hear of a warning only at its end."""
        self._first_look_at = self._first_look_at or time.monotonic()
        if time.monotonic() - self._first_look_at > LOG_SECONDS and not job.status.ended:
            for warning in [each for each in job.warnings if each.code not in self._told]:
                self._told.add(warning.code)
                self.clear()
                warn(describe_warning(replace(warning, count=1)))  # its count is still growing
        super().show_job(job)
