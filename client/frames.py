"""Rows that the user holds in memory: how each kind is written for the upload, and joined to its results.

The user's own columns never come back from the service. Ours are put beside them, so every dtype stays.
No library is imported to find out what the rows are, since whoever has such rows has loaded it.
"""

import json
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import IO, Any, ClassVar

import pyarrow as pa
import pyarrow.parquet as pq

from .errors import InputError
from .pil_images import image_cell, is_pil_image

GROUP_ROWS = 10_000
GROUP_BYTES = 16 << 20  # a reader may have to hold a whole group, and images make rows large
TEXT_COLUMN = "text"
IMAGE_COLUMN = "image"
_SERIES = "pandas.Series", "polars.Series"


class Frame(ABC):
    suffix: ClassVar[str] = ".parquet"

    def __init__(self, rows: Any) -> None:
        self.rows = rows

    @property
    @abstractmethod
    def names(self) -> list[str]: ...

    @property
    def image_columns(self) -> list[str]:
        """Those that it declares as images, and that may hold only their paths."""
        return []

    @abstractmethod
    def write(self, file: IO[bytes]) -> None: ...

    @abstractmethod
    def joined(self, places: list[int] | None, kept: Mapping[str, str], added: pa.Table) -> Any:
        """The rows at `places`, or all, with the `kept` columns under their new names, and then `added`."""

    @abstractmethod
    def of_table(self, table: pa.Table) -> Any:
        """A table that is not one line for each row, as this kind of thing."""


class PandasFrame(Frame):
    @property
    def names(self) -> list[str]:
        return [str(name) for name in self.rows.columns]

    def write(self, file: IO[bytes]) -> None:
        """With its index, so that a template can name it and a saved file has it."""
        import pandas as pd

        frame, spelled = self.rows.set_axis(self.names, axis=1), []
        frame.attrs = {}
        for name in self.names:
            if not _suits_arrow(frame[name]):
                cells = zip(frame[name], frame[name].isna(), strict=True)
                texts = [None if missing else _as_json(cell) for cell, missing in cells]
                frame[name] = pd.array(texts, dtype=object)
                spelled.append(name)
        index = frame.index
        plain = index.names == [None] and index.equals(pd.RangeIndex(len(frame)))
        suits = all(_suits_arrow(pd.Series(index.get_level_values(at))) for at in range(index.nlevels))
        frame = frame.rename_axis([name if name is None else str(name) for name in index.names])
        _write(pa.Table.from_pandas(frame, preserve_index=suits and not plain), spelled, file)

    def joined(self, places: list[int] | None, kept: Mapping[str, str], added: pa.Table) -> Any:
        columns = [at for at, name in enumerate(self.names) if name in kept]
        frame = self.rows.iloc[slice(None) if places is None else places, columns].copy(deep=False)
        if renamed := {name: new for name, new in kept.items() if name != new}:
            frame = frame.rename(columns=renamed)
        for name, column in self.of_table(added).items():
            frame[name] = column.set_axis(frame.index)
        return frame

    def of_table(self, table: pa.Table) -> Any:
        return table.to_pandas()


class PolarsFrame(Frame):
    @property
    def names(self) -> list[str]:
        return list(self.rows.columns)

    def write(self, file: IO[bytes]) -> None:
        import polars as pl

        frame = self.rows
        if not (objects := [name for name, kind in frame.schema.items() if kind == pl.Object]):
            return frame.write_parquet(file, row_group_size=_group_rows(frame.estimated_size(), len(frame)))  # type: ignore[no-any-return]
        spelled = [pl.Series(name, [*map(_as_json, frame[name])], pl.String) for name in objects]
        return _write(frame.with_columns(spelled).to_arrow(), objects, file)

    def joined(self, places: list[int] | None, kept: Mapping[str, str], added: pa.Table) -> Any:
        frame = self.rows if places is None else self.rows[places, :]
        columns = [frame.get_column(name).alias(new) for name, new in kept.items()]
        return type(frame)([*columns, *self.of_table(added).get_columns()])

    def of_table(self, table: pa.Table) -> Any:
        import polars as pl

        return pl.from_arrow(table)


class ArrowFrame(Frame):
    @property
    def names(self) -> list[str]:
        return list(self.rows.column_names)

    def write(self, file: IO[bytes]) -> None:
        _write(self.rows, [], file)

    def joined(self, places: list[int] | None, kept: Mapping[str, str], added: pa.Table) -> Any:
        table = (self.rows if places is None else self.rows.take(pa.array(places, pa.int64()))).select(
            list(kept)
        )
        fields = [*(field.with_name(kept[field.name]) for field in table.schema), *added.schema]
        same = list(kept.values()) == self.names  # or the writer's notes would describe other columns
        schema = pa.schema(fields, table.schema.metadata if same else None)
        return pa.Table.from_arrays([*table.columns, *added.columns], schema=schema)

    def of_table(self, table: pa.Table) -> Any:
        return table


class DatasetFrame(ArrowFrame):
    @property
    def image_columns(self) -> list[str]:
        from datasets import Image

        features = self.rows.features.items()
        return [name for name, kind in features if isinstance(getattr(kind, "feature", kind), Image)]

    def write(self, file: IO[bytes]) -> None:
        """Batch by batch, since a data set may be larger than memory."""
        if self.rows.format["type"] == "custom":
            raise InputError("The data set has a transform, which would be passed over. Apply it with `map`.")
        with pq.ParquetWriter(file, schema := self.rows.features.arrow_schema) as writer:
            for batch in self.rows.with_format("arrow").iter(GROUP_ROWS):
                writer.write_table(batch.cast(schema), _group_rows(batch.nbytes, len(batch)))

    def joined(self, places: list[int] | None, kept: Mapping[str, str], added: pa.Table) -> Any:
        from datasets import concatenate_datasets

        whole = self.of_table(added)
        if places == []:  # joining would leave out a data set with no rows, and its columns with it
            whole = self.of_table(ArrowFrame(self.rows.with_format("arrow")[:1]).joined([], kept, added))
        elif kept:
            rows = self.rows.with_format(None)
            rows = (rows if places is None else rows.select(places)).select_columns(list(kept))
            rows = rows.rename_columns({name: new for name, new in kept.items() if name != new})
            whole = concatenate_datasets([rows, whole], axis=1, split=self.rows.split)
        return whole.with_format(self.rows.format["type"], **self.rows.format["format_kwargs"])

    def of_table(self, table: pa.Table) -> Any:
        from datasets import Dataset

        return Dataset(table)


class ListFrame(Frame):
    """As JSON lines, in which each row keeps its own keys and types."""

    suffix = ".jsonl"

    @property
    def names(self) -> list[str]:
        return list({name: None for row in self.rows for name in row})

    def write(self, file: IO[bytes]) -> None:
        file.writelines(f"{_as_json(row)}\n".encode() for row in self.rows)

    def joined(self, places: list[int] | None, kept: Mapping[str, str], added: pa.Table) -> Any:
        rows = self.rows if places is None else [self.rows[place] for place in places]
        return [
            {kept[name]: cell for name, cell in row.items() if name in kept} | ours
            for row, ours in zip(rows, added.to_pylist(), strict=True)
        ]

    def of_table(self, table: pa.Table) -> Any:
        return table.to_pylist()


def frame_of(data: Any, image_column: str | None = None) -> Frame:
    """It holds a shallow copy, so that rows which the user adds or drops later do not shift the results."""
    if _is(data, *_SERIES):
        data = data.to_frame(image_column or TEXT_COLUMN)
    if _is(data, "pandas.DataFrame"):
        return PandasFrame(data.copy(deep=False))
    if _is(data, "polars.DataFrame"):
        return PolarsFrame(data.clone())
    if _is(data, "pyarrow.Table", "pyarrow.RecordBatch"):
        return ArrowFrame(pa.table(data))
    if _is(data, "datasets.Dataset"):
        return DatasetFrame(data)
    if _is(data, "datasets.DatasetDict"):
        raise InputError(f"Give one split of the data set: {', '.join(map(repr, map(str, data)))}.")
    if _is(data, "polars.LazyFrame"):
        raise InputError("The frame is lazy. Give `frame.collect()`.")
    if isinstance(data, Mapping | bytes | set) or hasattr(data, "read") or not isinstance(data, Iterable):
        raise InputError(
            f"The rows cannot be read from a {type(data).__name__}. Give a pandas or polars frame, "
            "an Arrow table, a Dataset, a list of dicts or texts, or a path."
        )
    return ListFrame([_as_row(place, item, image_column) for place, item in enumerate(data)])


def _is(data: object, *kinds: str) -> bool:
    found = (getattr(sys.modules.get(library), name, ()) for library, name in (k.split(".") for k in kinds))
    return isinstance(data, tuple(found))


def _as_row(place: int, item: object, image_column: str | None) -> dict[str, Any]:
    if is_pil_image(item) or (image_column and isinstance(item, str | bytes)):
        return {image_column or IMAGE_COLUMN: item}
    match item:
        case Mapping():
            return dict(item)
        case str() | None:
            return {TEXT_COLUMN: item}
        case [Mapping(), *_]:
            return {"messages": item}
    kind = type(item).__name__
    raise InputError(
        f"Item {place} is of the type {kind}, and a row is a dict, a text, an image or a list of messages."
    )


def _suits_arrow(column: Any) -> bool:
    """Python's dicts and lists do not, since a struct would give each of them the keys of all."""
    if column.dtype == object and any(isinstance(cell, dict | list | tuple) for cell in column):
        return False
    with suppress(pa.ArrowException, TypeError, ValueError, OverflowError):
        pa.array(column, from_pandas=True)
        return True
    return False


def _as_json(value: object) -> str:
    """What JSON has no form for goes as its text. It only reaches a prompt if a template names it."""

    def plain(other: Any) -> object:
        if image := image_cell(other):
            return image
        if hasattr(other, "tolist"):  # numpy's arrays and numbers
            return other.tolist()
        if _is_missing(other):
            return None
        if isinstance(other, set | frozenset):  # whose order differs from one process to the next
            return sorted(other, key=repr)
        # An address in it would rename the run's folder.
        return type(other).__name__ if " at 0x" in (text := str(other)) else text

    try:
        return json.dumps(value, default=plain)
    except (TypeError, ValueError) as error:
        raise InputError(f"A row cannot be written as JSON: {error}.") from None


def _is_missing(value: object) -> bool:
    return "pandas" in sys.modules and sys.modules["pandas"].isna(value) is True


def _write(table: pa.Table, json_columns: Sequence[str], file: IO[bytes]) -> None:
    for name in json_columns:
        texts = table[name].cast(pa.string()).cast(pa.json_())
        table = table.set_column(table.schema.get_field_index(name), name, texts)
    pq.write_table(table, file, row_group_size=_group_rows(table.nbytes, len(table)))


def _group_rows(size: int, rows: int) -> int:
    return min(max(GROUP_BYTES * rows // (size + 1), 1), GROUP_ROWS)
