"""--help, with flags and commands under headings."""

from collections.abc import Iterable
from typing import Any

import click


class Flag(click.Option):
    def __init__(self, *arguments: Any, section: str, **details: Any) -> None:
        super().__init__(*arguments, **details)
        self.section = section


class Command(click.Command):
    def __init__(self, *arguments: Any, section: str = "Commands", **details: Any) -> None:
        super().__init__(*arguments, **details)
        self.section = section

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        flags = [flag for flag in self.get_params(ctx) if isinstance(flag, click.Option)]
        records = [(getattr(flag, "section", "Options"), flag.get_help_record(ctx)) for flag in flags]
        _write_sections(formatter, [(section, record) for section, record in records if record])


class Group(Command, click.Group):
    command_class = Command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        entries = [
            (getattr(command, "section", "Commands"), (name, command.get_short_help_str(200)))
            for name, command in self.commands.items()
        ]
        _write_sections(formatter, entries)

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        super().format_options(ctx, formatter)
        self.format_commands(ctx, formatter)


def _write_sections(formatter: click.HelpFormatter, entries: Iterable[tuple[str, tuple[str, str]]]) -> None:
    sections: dict[str, list[tuple[str, str]]] = {}
    for section, record in entries:
        sections.setdefault(section, []).append(record)
    for section, records in sections.items():
        with formatter.section(section):
            formatter.write_dl(records)
