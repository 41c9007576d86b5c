"""Many records of one job in one statement, for the tables that are keyed by (job, index)."""

from collections.abc import Mapping, Sequence
from typing import Any

from sqlalchemy import ARRAY, BindParameter, Connection, Integer, Table, func, insert, literal, select, true
from sqlalchemy.ext.compiler import compiles

from .database import insert_new


class _Binary(BindParameter[Any]):
    """As text, psycopg would spell out and quote each item of an array."""

    inherit_cache = True


@compiles(_Binary, "postgresql")
def _binary_placeholder(parameter: _Binary, compiler: Any, **options: Any) -> str:
    return str(compiler.visit_bindparam(parameter, **options)).replace(")s", ")b", 1)


def add(
    connection: Connection,
    table: Table,
    job: int,
    columns: Mapping[str, Sequence[Any]],
    skip_taken: bool = False,
) -> None:
    """Given an array for each column, PostgreSQL is several times faster than given a record at a time."""
    statement = insert_new(connection, table) if skip_taken else insert(table)
    if connection.dialect.name == "sqlite":
        records = [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]
        connection.execute(statement.values(job=job), records)
        return
    arrays = [
        func.unnest(_Binary(None, values, ARRAY(table.c[name].type))) for name, values in columns.items()
    ]
    connection.execute(statement.from_select(["job", *columns], select(literal(job), *arrays)))


def fetch(connection: Connection, table: Table, job: int, indices: Sequence[int]) -> dict[int, Any]:
    """The records by their index."""
    query = select(table).where(table.c.job == job)
    if connection.dialect.name == "sqlite":
        query = query.where(table.c.index.in_(indices))
    else:
        # One look-up for each. Given IN, and no statistics on a new job, PostgreSQL reads all of that job.
        wanted = func.unnest(_Binary(None, indices, ARRAY(Integer))).table_valued("at").render_derived()
        found = query.where(table.c.index == wanted.c.at).limit(1).lateral()
        query = select(found).select_from(wanted.join(found, true()))
    return {record[1]: record for record in connection.execute(query).all()}
