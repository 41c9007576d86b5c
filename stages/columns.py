"""The columns that a job's records have, stage by stage, which is known before any row is read."""

from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple

from ..formats.shapes import Shape
from ..protocol.errors import RequestError
from ..rows.images import column_names
from ..rows.templates import check_braces, key_in, list_columns, placeholders

# A match is a text that a pattern cut out, which may well spell a number.
ColumnType = Literal["text", "match", "number", "boolean", "vector", "structure"]
TEXTS: tuple[ColumnType, ...] = ("text", "match")
NUMBERS: tuple[ColumnType, ...] = ("number", "match")
PRINTABLE: tuple[ColumnType, ...] = ("text", "match", "number", "boolean", "structure")
RESERVED = ("index", "custom_id", "error")  # an export's own
_OF_SCALARS: Mapping[str, ColumnType] = {"str": "text", "int": "number", "float": "number", "bool": "boolean"}


class Column(NamedTuple):
    type: ColumnType
    shape: Shape = None  # in a table,
    holds: str | None = None  # unless this settles it, as for `Added`
    optional: bool = False  # an export has it only if some record does
    conversation: Callable[..., list[dict[str, Any]]] | None = None  # of an answer: given a row and a record

    @classmethod
    def of(cls, shape: Shape) -> "Column":
        return cls(_OF_SCALARS.get(str(shape), "structure"), shape)


TEXT, NUMBER, INTEGER, BOOLEAN = Column.of("str"), Column.of("float"), Column.of("int"), Column.of("bool")
MATCH, VECTOR = Column("match", "str"), Column("vector", holds="embedding")


class Need(NamedTuple):
    """What a stage reads that no earlier one adds, so the input must have it."""

    stage: str  # as a message names it
    field: str
    path: str  # a column, or a part of one
    types: tuple[ColumnType, ...]
    added: tuple[str, ...]  # by then


class Columns:
    """An operation's `declare` tells it what the stage reads and adds. A refusal is a RequestError."""

    def __init__(self) -> None:
        self.added: dict[str, Column] = {}
        self.needs: list[Need] = []
        self.read_later: set[str] = set()  # those of the added that some stage reads
        self.images: list[str] = []  # the input's columns that some stage names as its `image_column`
        self.vectors: list[str] = []
        self.main: str | None = None  # the last that a model gave, which `output_column` renames
        self.most_records = 1  # to a row, where nothing splits texts
        self.stage = ""  # that is being declared
        self._makers: dict[str, str] = {}
        self._varying: set[str] | None = None  # among a row's records; None while it has at most one

    def read(self, path: str, field: str, types: tuple[ColumnType, ...] = PRINTABLE) -> Column | None:
        """None for a column of the input. `field` is the stage's that names it."""
        if (name := key_in(self.added, path)) is None:
            usual = tuple(name for name, column in self.added.items() if not column.optional)
            self.needs.append(Need(self.stage, field, path, types, usual))
            return None
        self.read_later.add(name)
        column = self.added[name]
        if column.type not in (types if name == path else ("text", "structure")):
            wanted = "cannot take" if types is PRINTABLE or name != path else f"needs a {types[0]}, but names"
            message = f"`{field}` {wanted} {path!r}, the {column.type} that {self._makers[name]} adds"
            raise RequestError(message, code="wrong_type", param=field)
        return column if name == path else None

    def read_template(self, template: str, field: str, *, may_be_constant: bool = False) -> None:
        check_braces(template, field)
        if not (paths := placeholders(template)) and not may_be_constant:
            raise RequestError(f"`{field}` names no column; write {{name}} for one", param=field)
        for path in dict.fromkeys(paths):
            self.read(path, field)

    def read_images(self, image_column: str | None) -> None:
        """A row may lack them, so they are no `Need`."""
        names = column_names(image_column, self.added)
        self.read_later.update(name for name in names if name in self.added)
        self.images += [name for name in names if name not in self.added]

    def read_added(self, name: str, field: str, fits: Callable[[Column], object], what: str) -> Column:
        """For what no input can give."""
        if name not in self.added or not fits(self.added[name]):
            known = [each for each, column in self.added.items() if fits(column)]
            remedy = f"those are {list_columns(known)}" if known else "there is none"
            message = f"`{field}` names {name!r}, which is no {what}; {remedy}"
            code = "wrong_type" if name in self.added else "missing_column"
            raise RequestError(message, code=code, param=field)
        return self.added[name]

    def add(self, name: str, column: Column, *, main: bool = False) -> None:
        """It hides a column of the input with that name, which is then `input.NAME`."""
        if name in RESERVED or name in self._makers:
            holder = self._makers.get(name, "every export")
            raise RequestError(f"it adds the column {name!r}, as {holder} does; rename it", param="output")
        self.added[name], self._makers[name] = column, self.stage
        self.vectors += [name] * (column.type == "vector")
        self.main = name if main else self.main
        if self._varying is not None:
            self._varying.add(name)

    def multiply(self, times: int | None) -> None:
        """Each record becomes so many, or None for any number. Call it before `add`."""
        self.most_records *= times or 1
        if times != 1 and self._varying is None:
            self._varying = set()

    def narrow(self, count: int) -> None:
        """At most so many records are left."""
        self.most_records = min(self.most_records, count)
        self._varying = None if count == 1 else self._varying

    def merge(self, merged: str) -> set[str]:
        """The records become one. Returns the columns that go, since they may differ."""
        gone = (self._varying or set()) - {merged}
        self.added = {name: column for name, column in self.added.items() if name not in gone}
        self.main = merged
        self.narrow(1)
        return gone
