"""How work in progress is shown: as a bar in a notebook's cell or on a terminal, or not at all."""

import html
import sys
from datetime import timedelta
from typing import Any

from ..protocol.job_objects import JobObject
from ..protocol.warnings import JobWarning


class Progress:
    """Hears how the work goes, and shows none of it."""

    def note(self, text: str) -> None:
        """A line that stays."""

    def show(self, text: str, done: int, total: int) -> None:
        """The present state, in place of the last. `total` is 0 while it is unknown."""

    def show_job(self, job: JobObject) -> None:
        self.show(describe(job), rows_done(job), job.request_counts.total)

    def clear(self) -> None:
        """What was being shown is over."""


class TextBar(Progress):
    """On standard error. Where that is a log, it writes only the notes."""

    def __init__(self) -> None:
        self._bar: Any = None

    def note(self, text: str) -> None:
        self.clear()
        print(one_line(text), file=sys.stderr, flush=True)

    def show(self, text: str, done: int, total: int) -> None:
        if not sys.stderr.isatty():
            return
        from tqdm import tqdm

        if (bar := self._bar) is None:
            layout = "{percentage:3.0f}%|{bar:24}| {desc}"
            bar = self._bar = tqdm(total=1, desc=one_line(text), bar_format=layout, leave=False)
        bar.n = done / total if total else 0
        bar.set_description_str(one_line(text))

    def clear(self) -> None:
        bar, self._bar = self._bar, None
        if bar is not None:
            bar.close()


class NotebookBar(Progress):
    """One output that is updated in place. It is plain HTML, so it needs no widgets."""

    def __init__(self) -> None:
        self._output: Any = None

    def note(self, text: str) -> None:
        print(one_line(text), flush=True)

    def show(self, text: str, done: int, total: int) -> None:
        from IPython.display import display

        amount = f' value="{done}" max="{total}"' if total else ""
        forms = {"text/html": f"<progress{amount}></progress> {html.escape(text)}", "text/plain": text}
        if self._output is None:
            self._output = display(forms, raw=True, display_id=True)
        else:
            self._output.update(forms, raw=True)


def progress_for(wanted: bool | Progress) -> Progress:
    if isinstance(wanted, Progress):
        return wanted
    if not wanted:
        return Progress()
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    return NotebookBar() if hasattr(shell, "kernel") else TextBar()


def rows_done(job: JobObject) -> int:
    return job.request_counts.completed + job.request_counts.failed


def describe(job: JobObject) -> str:
    counts, progress = job.request_counts, job.progress
    parts = [
        f"{rows_done(job):,} of {counts.total:,} rows" if counts.total or job.status.ended else "Reading rows"
    ]
    if counts.failed:
        parts.append(f"{counts.failed:,} failed")
    if job.kind == "stages" and not job.status.ended:
        parts.append(" > ".join(f"{stage.op} {stage.completed:,}" for stage in job.stages))
    if progress.rows_per_second:
        parts.append(f"{progress.rows_per_second:,.1f} rows/s")
    if progress.seconds_left:
        parts.append(f"{timedelta(seconds=round(progress.seconds_left))} left")
    if progress.notice:
        parts.append(one_line(progress.notice))
    return ", ".join(parts)


def describe_warning(warning: JobWarning) -> str:
    if not warning.first_line:  # it is about whole files
        return f"{warning.count:,} files: " * (warning.count > 1) + warning.message
    rows = f"{warning.count:,} rows like " * (warning.count > 1)
    return f"{rows}line {warning.first_line:,}: {warning.message}"


def one_line(text: object) -> str:
    """Text with no line breaks, and no control characters for a terminal to obey."""
    return " ".join("".join(c if c.isprintable() else " " for c in str(text)).split())
