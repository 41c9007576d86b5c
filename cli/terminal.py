"""What commands print. Data goes to standard output, and everything for people to standard error."""

import json
import sys
from collections.abc import Iterable, Sequence
from datetime import datetime

from rich import box
from rich.console import Console
from rich.table import Table

from ..client.progress import one_line

# Without markup or emoji codes, users' and models' text is printed as it is.
out = Console(markup=False, emoji=False, highlight=False, width=10_000)  # a record stays one line, for grep
err = Console(markup=False, emoji=False, highlight=False, stderr=True)

MISTAKE_EXIT_CODE = 2
INTERRUPTED_EXIT_CODE = 130


def say(message: str, style: str | None = None) -> None:
    err.print(one_line(message), style=style, soft_wrap=True)


def warn(message: str) -> None:
    say(f"Warning: {message}", "yellow")


def complain(mistake: object) -> None:
    say(f"Error: {mistake}", "red")


def print_json(value: object) -> None:
    sys.stdout.write(json.dumps(value, default=str) + "\n")


def print_table(headers: Sequence[str], rows: Iterable[Sequence[object]], console: Console = out) -> None:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for header in headers:
        table.add_column(one_line(header), overflow="fold")
    for row in rows:
        table.add_row(*("" if cell is None else one_line(cell) for cell in row))
    console.print(table)


def local_time(seconds: float) -> str:
    return f"{datetime.fromtimestamp(seconds):%Y-%m-%d %H:%M}"
