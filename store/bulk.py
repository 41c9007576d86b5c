"""Many records in one statement, for the large tables. Their key is a job or a source, and a place in it."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache
from itertools import chain, islice
from typing import Any, TypeVar

from sqlalchemy import (
    ARRAY,
    BindParameter,
    Connection,
    Integer,
    Table,
    TypeDecorator,
    delete,
    func,
    insert,
    literal,
    select,
    true,
)
from sqlalchemy.ext.compiler import compiles

from .database import insert_new

PAGE_ROWS = 2000
PAGE_BYTES = 4 << 20
_STATEMENT_ROWS = 256

Key = TypeVar("Key")


class _Binary(BindParameter[Any]):
    """As text, psycopg would spell out and quote each item of an array."""

    inherit_cache = True


@compiles(_Binary, "postgresql")
def _binary_placeholder(parameter: _Binary, compiler: Any, **options: Any) -> str:
    return str(compiler.visit_bindparam(parameter, **options)).replace(")s", ")b", 1)


def add(
    connection: Connection,
    table: Table,
    group: int,
    columns: Mapping[str, Sequence[Any]],
    skip_taken: bool = False,
) -> None:
    """Given a record at a time, either database is several times slower."""
    names = [table.primary_key.columns[0].name, *columns]
    if connection.dialect.name == "postgresql":
        arrays = [
            func.unnest(_Binary(None, values, ARRAY(table.c[name].type, dimensions=1)))
            for name, values in columns.items()
        ]
        statement = insert_new(connection, table) if skip_taken else insert(table)
        connection.execute(statement.from_select(names, select(literal(group), *arrays)))
        return
    records = zip(*(_bound(table, name, values) for name, values in columns.items()), strict=True)
    while some := list(islice(records, _STATEMENT_ROWS)):
        text = _insert_on_sqlite(table.name, tuple(names), len(some), skip_taken)
        connection.exec_driver_sql(text, tuple(chain.from_iterable((group, *record) for record in some)))


def _bound(table: Table, name: str, values: Sequence[Any]) -> Sequence[Any]:
    kind: Any = table.c[name].type
    if not isinstance(kind, TypeDecorator):
        return values
    return [kind.process_bind_param(value, None) for value in values]  # type: ignore[arg-type]


@cache
def _insert_on_sqlite(table: str, names: tuple[str, ...], count: int, skip_taken: bool) -> str:
    """SQLAlchemy would compile it each time, and `executemany` gives up the interpreter for each row."""
    quoted, record = ",".join(f'"{name}"' for name in names), f"({','.join('?' * len(names))})"
    return f"INSERT {'OR IGNORE' * skip_taken} INTO {table} ({quoted}) VALUES {','.join([record] * count)}"


def fetch(
    connection: Connection,
    table: Table,
    group: int,
    places: Sequence[int],
    only: Sequence[str] = (),
    by: str | None = None,
) -> dict[int, Any]:
    """The records by their place: whole, or their key and `only` some columns.

    With `only`, the places may be those of another indexed column, `by`.
    """
    group_column, own_place = table.primary_key.columns
    place = table.c[by or own_place.name]
    query = (select(group_column, place, *table.c[*only]) if only else select(table)).where(
        group_column == group
    )
    if connection.dialect.name == "sqlite":
        query = query.where(place.in_(places))
    else:
        # One look-up for each. Given IN, and no statistics on a new job, PostgreSQL reads all of that job.
        wanted = func.unnest(_Binary(None, places, ARRAY(Integer))).table_valued("at").render_derived()
        found = query.where(place == wanted.c.at).limit(1).lateral()
        query = select(found).select_from(wanted.join(found, true()))
    return {record[1]: record for record in connection.execute(query).all()}


def remove(connection: Connection, table: Table, group: int, places: Sequence[int]) -> None:
    group_column, place = table.primary_key.columns
    near = place.between(min(places), max(places))  # for the same reason
    connection.execute(delete(table).where(group_column == group, near, place.in_(places)))


def pages(sized: Iterable[tuple[Key, int]]) -> Iterator[list[Key]]:
    """Cuts keys, each given with its bytes, into pages. Only a page of one record can pass the limit."""
    page: list[Key] = []
    total = 0
    for key, size in sized:
        if page and (total + size > PAGE_BYTES or len(page) == PAGE_ROWS):
            yield page
            page, total = [], 0
        page.append(key)
        total += size
    if page:
        yield page


def spans(first: int, end: int) -> Iterator[tuple[int, int]]:
    """Closed ranges that cover `first` to `end`.

    A job's rows arrive faster than PostgreSQL's statistics, and with stale ones it may answer a join or a
    LIMIT by reading the whole job for every page. It reads a range as one.
    """
    return ((low, min(low + PAGE_ROWS, end) - 1) for low in range(first, end, PAGE_ROWS))
