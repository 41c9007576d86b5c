"""Of a flag that takes one value and is given twice, the last counts. That is seldom what was meant."""

from collections import Counter
from contextlib import suppress

from click import ClickException, Command, Context

from .terminal import warn


def warn_of_repeats(command: Command, arguments: list[str]) -> None:
    with suppress(ClickException):  # the command's own parsing reports it
        _, _, given = command.make_parser(Context(command)).parse_args(list(arguments))
        for flag, times in Counter(given).items():
            if times > 1 and not flag.multiple:  # the value is not shown, since it may be a key
                warn(f"{flag.opts[0]} is given {times} times; only the last counts.")
