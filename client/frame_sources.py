"""A frame as a job's input: written down for the upload, and given back with our columns beside its own."""

import tempfile
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import IO, Any

import pyarrow as pa

from .errors import InputError, writing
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

    def like_input(self, results: pa.Table, options: Mapping[str, Any]) -> Any:
        results = results.replace_schema_metadata()
        if PLACE not in results.column_names:
            return self.frame.of_table(results)
        places = results[PLACE].to_pylist()
        ours = results.column_names[results.column_names.index(PLACE) :]
        added = results.select([name for name in ours if name not in _OF_NO_USE])
        kept = [name for name in self.frame.names if "keep" not in options or name in options["keep"]]
        taken = {*kept, *added.column_names}

        def free(name: str, prefix: str) -> str:
            while name in taken:
                name = prefix + name
            return name

        yielding = {*kept} - _FIXED - {options.get("output_column")}
        names = [free(name, "output.") if name in yielding else name for name in added.column_names]
        theirs = {name: free(name, "input.") if name in names else name for name in kept}
        whole = places == list(range(len(self.frame.rows)))
        return self.frame.joined(None if whole else places, theirs, added.rename_columns(names))


def holds_pandas(source: Source) -> bool:
    return isinstance(source, FrameSource) and isinstance(source.frame, PandasFrame)


@contextmanager
def frame_source(data: object) -> Iterator[Source]:
    frame = frame_of(data)
    if not len(frame.rows):
        raise InputError("There are no rows.")
    if twice := [name for name, count in Counter(frame.names).items() if count > 1]:
        raise InputError(f"Two columns are called {twice[0]!r}. Give each a name of its own.")
    title = f"{len(frame.rows):,} rows from Python"
    with tempfile.TemporaryFile() as file:
        try:
            with writing(f"the rows to {tempfile.gettempdir()}", "Make room there, or set TMPDIR."):
                frame.write(file)
                file.flush()
        except (pa.ArrowNotImplementedError, pa.ArrowInvalid, pa.ArrowTypeError) as error:
            raise InputError(f"A column cannot be sent: {error}. Drop it or cast it.") from None
        size = file.seek(0, 2)
        yield FrameSource(
            title, [InputFile(f"rows{frame.suffix}", "the rows", size, partial(_rewound, file))], frame
        )


@contextmanager
def _rewound(file: IO[bytes]) -> Iterator[IO[bytes]]:
    file.seek(0)
    yield file
