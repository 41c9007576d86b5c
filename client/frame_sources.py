"""A frame as a job's input: written down for the upload, and given back with our columns beside its own."""

import tempfile
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import IO, Any

import pyarrow as pa

from ..formats.column_names import side_by_side, superseded
from ..rows.templates import list_columns
from ..stages.typed_answers import shape_of
from .errors import InputError, OptionError, writing_temporary
from .frames import Frame, PandasFrame, frame_of
from .sources import InputFile, Source

PLACE = "index"  # the first of our columns in an export
_OF_NO_USE = (PLACE, "custom_id")  # beside a frame that has its own order and ids
# As in an export, these take a name from the user's column. Any other of ours gives way.
_FIXED = frozenset({"choice", "error", "output", "finish_reason", "embedding", "score", "logits"})


@dataclass(frozen=True)
class FrameSource(Source):
    frame: Frame
    in_memory = True

    @property
    def image_columns(self) -> Sequence[str]:
        return self.frame.image_columns

    def like_input(self, results: pa.Table, options: Mapping[str, Any]) -> Any:
        results = results.replace_schema_metadata()
        if options.get("pairs") or options.get("shape") == "messages":
            return self.frame.of_table(results)
        places = results[PLACE].to_pylist()
        ours = results.column_names[results.column_names.index(PLACE) :]
        typed = shape_of(options["schema"]) if "schema" in options else None
        questions = options.get("questions") or options.get("params", {}).get("questions", ())
        chosen = typed if isinstance(typed, dict) else questions
        fields = {name for name in chosen if f"output.{name}" not in ours}
        added = results.select([name for name in ours if name in fields or name not in _OF_NO_USE])
        own, stale = self.frame.names, superseded(self.frame.names, added.column_names)
        if missing := [name for name in options.get("keep", ()) if name not in own]:
            raise OptionError(f"`keep` names {missing[0]!r}, but the rows have {list_columns(own)}.")
        kept = [name for name in own if (name in options["keep"] if "keep" in options else name not in stale)]
        firm = _FIXED - fields | {options.get("output_column")}
        if options.keys() & {"stages", "chunk"}:  # later stages know them by these names
            firm = frozenset(ours)
        header = side_by_side(kept, [(name, name not in firm) for name in added.column_names], numbered=True)
        theirs, names = dict(zip(kept, header, strict=False)), header[len(kept) :]
        whole = places == list(range(len(self.frame.rows)))
        return self.frame.joined(None if whole else places, theirs, added.rename_columns(names))


def holds_pandas(source: Source) -> bool:
    return isinstance(source, FrameSource) and isinstance(source.frame, PandasFrame)


@contextmanager
def frame_source(data: object, image_column: str | None = None) -> Iterator[Source]:
    frame = frame_of(data, image_column)
    if not len(frame.rows):
        raise InputError("There are no rows.")
    if twice := [name for name, count in Counter(frame.names).items() if count > 1]:
        raise InputError(f"Two columns are called {twice[0]!r}. Give each a name of its own.")
    title = f"{len(frame.rows):,} rows from Python"
    with _nameless_file() as file:
        try:
            with writing_temporary("the rows"):
                frame.write(file)
                file.flush()
        except (pa.ArrowNotImplementedError, pa.ArrowInvalid, pa.ArrowTypeError) as error:
            raise InputError(f"A column cannot be sent: {error}. Drop it or cast it.") from None
        size = file.seek(0, 2)
        yield FrameSource(
            title, [InputFile(f"rows{frame.suffix}", "the rows", size, partial(_rewound, file))], frame
        )


@contextmanager
def _nameless_file() -> Iterator[IO[bytes]]:
    """Even a kill leaves no copy of the rows behind."""
    file = tempfile.TemporaryFile()  # noqa: SIM115
    try:
        yield file
    finally:
        with suppress(OSError):  # on a full disk it would try the failed write again
            file.close()


@contextmanager
def _rewound(file: IO[bytes]) -> Iterator[IO[bytes]]:
    file.seek(0)
    yield file
