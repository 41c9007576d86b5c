"""Column types and SQL expressions that behave alike on SQLite and PostgreSQL."""

import json
from typing import Any

from sqlalchemy import BigInteger, Double, Integer, Text, TypeDecorator
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.functions import FunctionElement

Serial = BigInteger().with_variant(Integer, "sqlite")  # SQLite only counts up a key declared as INTEGER


class Escaped(TypeDecorator[str]):
    """Any Python string, kept as ASCII: PostgreSQL's text takes neither NUL nor a lone surrogate."""

    impl = Text
    cache_ok = True

    def process_bind_param(self, value: str | None, dialect: object) -> str | None:
        return None if value is None else value.encode("unicode_escape").decode()

    def process_result_value(self, value: str | None, dialect: object) -> str | None:
        return None if value is None else value.encode().decode("unicode_escape")


class Json(TypeDecorator[Any]):
    """A JSON value, kept as ASCII text for the same reason."""

    impl = Text
    cache_ok = True

    def process_bind_param(self, value: Any, dialect: object) -> str | None:
        return None if value is None else json.dumps(value, separators=(",", ":"))

    def process_result_value(self, value: str | None, dialect: object) -> Any:
        return None if value is None else json.loads(value)


class Now(FunctionElement[float]):
    """The database's clock, in Unix seconds. The hosts' own clocks need not agree."""

    type = Double()
    inherit_cache = True


@compiles(Now, "sqlite")
def _now_on_sqlite(*_: object, **__: object) -> str:
    return "((julianday('now') - 2440587.5) * 86400.0)"


@compiles(Now, "postgresql")
def _now_on_postgresql(*_: object, **__: object) -> str:
    return "date_part('epoch', statement_timestamp())"


NOW = Now()
