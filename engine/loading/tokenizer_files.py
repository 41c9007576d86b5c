"""A loaded tokenizer as files, from which the service rebuilds it without the model."""

import tempfile
from pathlib import Path
from typing import Any


def saved_files(tokenizer: Any) -> dict[str, bytes]:
    """`tokenizer` is one of transformers'."""
    with tempfile.TemporaryDirectory() as folder:
        tokenizer.save_pretrained(folder)
        paths = sorted(path for path in Path(folder).rglob("*") if path.is_file())
        return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}
