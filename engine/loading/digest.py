"""A folder's revision: a digest of the files that loading reads, which is equal for equal copies."""

import hashlib
import itertools
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from .files import ModelFiles

# What transformers may read for any tokenizer, beside the files that the tokenizer's class names.
_TOKENIZER = (
    *("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "chat_template.jinja"),
    *("tokenizer.json", "tokenizer.[0-9]*.json", "tekken.json", "tokenizer.model*", "*.model"),
)
_FORMER_SUFFIXES = {".safetensors", ".bin", ".json", ".jinja", ".model", ".txt", ".py"}
_MOST_GUESSES = 4096


def revisions(
    files: ModelFiles, config: Any, tokenizer: Any, own_code: bool, former: str | None
) -> tuple[str, str | None]:
    """The model's revision; and `former`, if that was version 0.1's for the same files.

    Ask once `files` has been asked for everything but the transformer's weights.
    """
    if files.folder is None:
        assert files.commit
        return files.commit, None
    patterns = [*_TOKENIZER, *tokenizer.vocab_files_names.values(), *["*.py"] * own_code]
    paths = {path for pattern in patterns for path in (files.folder / files.subfolder).glob(pattern)}
    digests = _digests(paths | (set() if files.base else _weights(files, config)) | files.found)
    revision = _combined(digests)
    same = former and (former == revision or _was(former, digests, files.folder, files))
    return revision, former if same else None


def on_base(revision: str, base: str) -> str:
    """An adapter's revision, which also stands for its base's."""
    return hashlib.sha256(f"{base} {revision}".encode()).hexdigest()[:40]


def _weights(files: ModelFiles, config: Any) -> set[Path]:
    name, index = files.weight_index(config)
    return {path for path in map(files.find, {name, *index.values()}) if path}


def _was(former: str, read: dict[Path, bytes], folder: Path, files: ModelFiles) -> bool:
    """Version 0.1 chose files by suffix. Of those that loading does not read, any may have come since."""
    places = {"", *(module.path for module in files.modules)}
    chosen = {p for place in places for p in (folder / place).glob("*") if p.suffix in _FORMER_SUFFIXES}
    unread = _digests(chosen - read.keys())
    digests = {path: digest for path, digest in read.items() if path in chosen} | unread
    guesses = (new for count in range(len(unread) + 1) for new in itertools.combinations(unread, count))
    return any(
        _combined({path: digest for path, digest in digests.items() if path not in new}) == former
        for new in itertools.islice(guesses, _MOST_GUESSES)
    )


def _digests(paths: set[Path]) -> dict[Path, bytes]:
    ordered = sorted(filter(Path.is_file, paths))
    with ThreadPoolExecutor() as pool:
        return dict(zip(ordered, pool.map(_digest, ordered), strict=True))


def _digest(path: Path) -> bytes:
    with path.open("rb") as file:
        return path.name.encode() + hashlib.file_digest(file, "sha256").digest()


def _combined(digests: dict[Path, bytes]) -> str:
    return hashlib.sha256(b"".join(digests[path] for path in sorted(digests))).hexdigest()[:40]
