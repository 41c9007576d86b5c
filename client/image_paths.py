"""Reads the images that rows name by their paths, since the service reads none.

Each file of rows is written anew with the images attached, and with every row on the line that it had.
"""

import base64
import tempfile
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import IO, Any

from ..formats.errors import FileError
from ..formats.reading import OpenFile
from ..locations.drivers import reader_of
from ..locations.urls import Location, LocationError
from ..protocol.errors import RequestError
from ..protocol.images import TYPE_NAMES, media_type
from ..protocol.limits import past_limit
from ..protocol.strict_json import dumps, load_own
from ..protocol.warnings import Warnings
from ..rows.images import ATTACHED, column_names, items_of, path_in, url_of
from ..rows.lines import Row
from ..rows.spec import JobSpec, format_of
from ..rows.templates import list_columns
from ..rows.values import read_object
from ..settings import MIB, Settings
from .checks import open_input
from .environment import read_settings
from .errors import InputError, writing_temporary
from .sources import InputFile, Source

BATCH_BYTES = 4 * MIB
_SPARE_BYTES = 4096  # of a line, for what is written around its images
_BINARY = ("bytes", {"list": "bytes"})


@dataclass(slots=True)
class _Look:
    """What a first reading of a file shows."""

    rows: int = 0
    with_paths: dict[str, None] = field(default_factory=dict)  # columns
    columns: dict[str, None] = field(default_factory=dict)


def image_columns(request: Mapping[str, Any]) -> list[str]:
    """As the job and its stages name them."""
    given = (each.get("image_column") for each in (request, *request.get("stages", ())))
    return [*dict.fromkeys(filter(None, given))]


@contextmanager
def with_images_read(source: Source, request: Mapping[str, Any]) -> Iterator[Source]:
    """`source` itself, unless some row has a path."""
    if not (named := image_columns(request) or source.image_columns):
        yield source
        return
    reading = _Reading(named, request, read_settings())
    looks = [reading.look(file) for file in source.files]
    columns = {name: None for look in looks for name in look.columns}
    missing = [name for name in reading.names_in(columns) if name not in columns]
    if columns and missing and "stages" not in request:  # where an earlier stage may add it
        hint = " For a folder's pictures in place of its rows, give a glob such as '*.jpg'." * any(
            file.location not in source.given for file in source.files if file.location
        )
        raise InputError(
            f"`image_column` names {missing[0]!r}, but the rows have {list_columns(columns)}.{hint}"
        )
    if not any(look.with_paths for look in looks):
        yield source
        return
    trial = {name: request[name] for name in ("params", "limit", "sample") if name in request}
    seeds = (each["params"] for each in request.get("stages", ()) if "seed" in each.get("params", ()))
    trial["params"] = next(seeds, {}) | trial.get("params", {})
    spec = JobSpec("generation", "", "/v1/chat/completions", **trial)
    chosen = spec.chosen(sum(look.rows for look in looks))
    wanted: Container[int] = chosen if isinstance(chosen, range) else set(chosen)
    with ExitStack() as cleanup:
        files, start = [], 0
        for file, look in zip(source.files, looks, strict=True):
            runs = partial(_runs, wanted, start)
            files.append(reading.written(file, look, runs, cleanup) if look.rows else file)
            start += look.rows
        if reading.unread and not reading.good_rows:
            raise InputError(f"No image could be read. The first: {reading.unread}.")
        yield source.rewritten(files, reading.notes)


def _runs(wanted: Container[int], start: int, row: Row) -> bool:
    return start + row.index in wanted


class _Reading:
    def __init__(self, named: Sequence[str], request: Mapping[str, Any], settings: Settings) -> None:
        self.notes: list[str] = []
        self.good_rows = 0
        self.unread: str | None = None  # why the first of the others is not
        self._named, self._request, self._settings = named, request, settings

    def names_in(self, columns: Mapping[str, Any]) -> list[str]:
        return [name for each in self._named for name in column_names(each, columns)]

    def look(self, file: InputFile) -> _Look:
        look = _Look()
        with self._opened(file, Warnings()) as opened:
            for row in opened.rows:
                look.rows += 1
                cells = self._cells(opened, row)
                names, storage = self.names_in(cells), opened.contents.column_storage or {}
                look.columns |= dict.fromkeys(cells if look.rows == 1 else filter(cells.__contains__, names))
                names = [name for name in names if storage.get(name) not in _BINARY]
                look.with_paths |= dict.fromkeys(name for name in names if _has_paths(cells.get(name)))
        return look

    def written(
        self, file: InputFile, look: _Look, runs: Callable[[Row], bool], cleanup: ExitStack
    ) -> InputFile:
        warnings, folder = Warnings(), file.location and file.location.parents[0]
        with writing_temporary("the rows with their images"), self._opened(file, warnings) as opened:
            copy = cleanup.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
            rows = (
                (row, self._attached(opened, row, look, folder) if runs(row) else {}) for row in opened.rows
            )
            if types := opened.contents.column_types:
                _write_arrow(rows, types, [ATTACHED + name for name in look.with_paths], copy)
            else:
                _write_jsonl(rows, copy)
            copy.flush()
        self.notes += (f"{file.place}, line {each.first_line}: {each.message}." for each in warnings)
        suffix = "" if format_of(file.name) == "jsonl" else ".arrow" if types else ".jsonl"
        saved = InputFile.of_copy(copy, file.name + suffix, file.place)
        return replace(saved, path=file.path)

    def _attached(self, opened: OpenFile, row: Row, look: _Look, folder: Location | None) -> dict[str, Any]:
        cells, attached = self._cells(opened, row), dict[str, Any]()
        room = (self._settings.max_line_bytes - len(row.data) - _SPARE_BYTES) * 3 // 4
        for name in (name for name in look.with_paths if _has_paths(cells.get(name))):
            found = attached[ATTACHED + name] = []
            for item in items_of(cells[name]):
                try:
                    if (path := path_in(item)) is None:
                        found.append({"path": url_of(item, name)})
                        room -= len(found[-1]["path"])
                    else:
                        data = _image_at(path, folder, room, self._settings)
                        found.append({"bytes": base64.b64encode(data).decode()})
                        room -= len(data) + 16
                except (LocationError, RequestError) as error:
                    cause = error.message[:1000].encode(errors="backslashreplace").decode()
                    found[:], self.unread = [{"error": cause}], self.unread or cause
                    return {ATTACHED + name: found}
        self.good_rows += 1
        return attached

    def _cells(self, opened: OpenFile, row: Row) -> Mapping[str, Any]:
        with suppress(RequestError):  # which the service makes that row's result
            return read_object(row, opened.contents.column_storage, self._settings)[0]
        return {}

    @contextmanager
    def _opened(self, file: InputFile, warnings: Warnings) -> Iterator[OpenFile]:
        try:
            with open_input(file, self._request, self._settings, warnings) as opened:
                yield opened
        except FileError as error:
            if error.code != "empty_file":  # a shard may be
                raise InputError(f"{file.place}: {error.message}") from None


def _has_paths(cell: Any) -> bool:
    return any(path_in(item) is not None for item in items_of(cell))


def _image_at(path: str, folder: Location | None, room: int, settings: Settings) -> bytes:
    """A relative path starts at the folder of its file of rows, or else at the working one."""
    named = Location.parse(path.strip())
    is_relative = named.scheme == "file" and not named.path.startswith("/")
    for location in [folder / named.path, named] if folder and is_relative else [named]:
        if (entry := (reader := reader_of(location)).find(location)) and not entry.is_folder:
            if entry.size > room:
                fault = f"with {path!r:.300}, the row has too many bytes, so scale it down"
                raise RequestError(past_limit(fault, "max_line_bytes", settings.max_line_bytes))
            if media_type(data := b"".join(reader.read(location))) is None:  # and so it stays on this machine
                raise RequestError(f"the type of {path!r:.300} is unknown; convert it to {TYPE_NAMES}")
            return data
    raise RequestError(f"there is no file {path!r:.300}")


def _write_jsonl(rows: Iterator[tuple[Row, dict[str, Any]]], file: IO[bytes]) -> None:
    line = 1
    for row, attached in rows:
        data = row.data.replace(b"\n", b" ").rstrip()
        data = b"%s,%s" % (data[:-1], dumps(attached)[1:]) if attached else data
        file.writelines([b"\n" * (row.line - line), data, b"\n"])
        line = max(row.line, line) + 1


def _write_arrow(
    rows: Iterator[tuple[Row, dict[str, Any]]], column_types: str, added: Sequence[str], file: IO[bytes]
) -> None:
    """For a file with a schema, which an export then keeps."""
    import pyarrow as pa

    from ..formats.arrow_schemas import KeptTypes
    from ..formats.arrow_values import from_json_values

    kept = KeptTypes.load(column_types)
    kind = pa.list_(pa.struct({"bytes": pa.binary(), "path": pa.string(), "error": pa.string()}))
    examples = kept.examples | dict.fromkeys(added, pa.nulls(0, kind))
    schema = pa.schema([*kept.schema, *(pa.field(name, kind) for name in added)], kept.schema.metadata)
    with pa.ipc.new_stream(file, schema) as writer:
        for batch in _batches(rows):
            columns = [
                from_json_values([row.get(name) for row in batch], like) for name, like in examples.items()
            ]
            writer.write_batch(pa.record_batch(columns, schema=schema))


def _batches(rows: Iterator[tuple[Row, dict[str, Any]]]) -> Iterator[list[dict[str, Any]]]:
    batch, size = [], 0
    for row, attached in rows:
        batch.append(load_own(row.data) | attached)
        size += len(row.data) + sum(len(each.get("bytes", "")) for cell in attached.values() for each in cell)
        if size >= BATCH_BYTES:
            yield batch
            batch, size = [], 0
    yield batch
