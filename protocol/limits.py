"""The limits on input. The settings provide them, and each refusal names its setting."""

from typing import Protocol


class Limits(Protocol):
    @property
    def max_file_bytes(self) -> int: ...
    @property
    def max_rows(self) -> int: ...
    @property
    def max_line_bytes(self) -> int: ...
    @property
    def max_json_depth(self) -> int: ...


def past_limit(what: str, setting: str, limit: int) -> str:
    return f"{what}: the limit is {limit:,}, set by BATCHYARD_{setting.upper()}"
