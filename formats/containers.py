"""Tells what a file is by its first bytes, since clients name uploads anything."""

import codecs
import re

from ..rows.spec import FileFormat
from .errors import FileError

_READ: dict[bytes, FileFormat] = {
    rb"PAR1\x15": "parquet",
    rb"ARROW1\0\0|\xff{4}": "arrow",
    rb"PK\x03\x04.{26}(\[Content_Types\]\.xml|_rels/|docProps/|xl/)": "xlsx",
}

_UNPACK = "unpack it, and give the file inside"
_RECOMPRESS = "decompress it, or compress it with gzip or zstd"
_RESAVE = "save it as .xlsx or CSV"
_CONVERT = "convert it to JSONL, CSV or Parquet"
_REFUSED = {
    rb"PK\x03\x04.{26}mimetypeapplication/vnd\.oasis": ("an OpenDocument file", _RESAVE),
    rb"PK(\x03\x04|\x05\x06|\x07\x08)": ("a zip archive", _UNPACK),
    rb".{257}ustar(\0|  \0)": ("a tar archive", _UNPACK),
    rb"7z\xbc\xaf\x27\x1c": ("a 7z archive", _UNPACK),
    rb"Rar!\x1a\x07": ("a RAR archive", _UNPACK),
    rb"BZh[1-9](1AY&SY|\x17rE8P)": ("compressed with bzip2", _RECOMPRESS),
    rb"\xfd7zXZ\0": ("compressed with xz", _RECOMPRESS),
    rb"\x04\x22\x4d\x18": ("compressed with LZ4", _RECOMPRESS),
    rb"\x1f\x8b|\x28\xb5\x2f\xfd": ("compressed twice", "decompress it once"),
    rb"\xd0\xcf\x11\xe0": ("an old Office file, such as .xls, or one with a password", _RESAVE),
    rb"SQLite format 3\0": ("an SQLite database", _CONVERT),
    rb".{8}DUCK.\0\0\0": ("a DuckDB database", _CONVERT),
    rb"Obj\x01": ("Avro", _CONVERT),
    rb"ORC[^,;\t]{0,16}\0": ("ORC", _CONVERT),
    rb"FEA1\0": ("Feather 1", _CONVERT),
    rb"PARE..\0\0": ("encrypted Parquet", "decrypt it"),
    rb"\x89HDF": ("HDF5", _CONVERT),
    rb"\x93NUMPY": ("a NumPy array", _CONVERT),
    rb"\x80[\x02-\x05]": ("a Python pickle", _CONVERT),
    rb"%PDF-\d": ("a PDF document", "put its text in JSONL or CSV"),
    rb"\x89PNG|\xff\xd8\xff": ("an image", "give a file of rows, or set `image_column` (--image-column)"),
    rb"\s*(?i:<!doctype html|<html[ >])": ("a web page", "download the data file itself"),
    rb"version https://git-lfs\.": ("a Git LFS pointer", "fetch the data with `git lfs pull`"),
}
_JSON_LINE = re.compile(rb'^\s{0,9}\{ ?".*\}\s*$', re.MULTILINE)
_SAMPLE_BYTES = 4096


def container_of(start: bytes, named: FileFormat) -> FileFormat:
    """Text keeps the format that its name gives."""
    for mark, file_format in _READ.items():
        if re.match(mark, start, re.DOTALL):
            return file_format
    for mark, (what, remedy) in _REFUSED.items():
        if re.match(mark, start, re.DOTALL):
            raise unsupported(what, remedy)
    if named != "parquet":
        _check_is_text(start[:_SAMPLE_BYTES])
    return named


def unsupported(what: str, remedy: str) -> FileError:
    return FileError(f"the file is {what}, which cannot be read; {remedy}", "unsupported_format")


def _check_is_text(start: bytes) -> None:
    """A stray byte among rows is not judged here: it is one row's or one line's error."""
    if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise FileError("the file is UTF-16; save it as UTF-8", "invalid_encoding", 1)
    controls = len(re.findall(rb"[\0-\x08\x0e-\x1a\x1c-\x1f]", start))
    is_utf8 = "\ufffd" not in start.decode(errors="replace")[:-1]  # the sample may end inside a letter
    if controls > (32 + len(start) // 4 if is_utf8 else len(start) // 32) and not _JSON_LINE.search(start):
        raise unsupported(f"binary, of an unknown format that starts with {start[:8].hex(' ')}", _CONVERT)
