"""What `data` and `model` may be, for type checkers. No frame's library need be installed."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

Model = str | os.PathLike[str]
Paths = str | os.PathLike[str] | Sequence[os.PathLike[str]]
Items = list[str] | Sequence[Mapping[str, Any]] | Sequence[Sequence[Mapping[str, Any]]]
# A pandas or polars frame, an Arrow table or a Dataset, which comes back as the same.
Table = TypeVar("Table")
