"""Finds a column that stages need and that no row has, or has only in a type that will not do."""

from collections.abc import Mapping
from typing import Any

from ..protocol.errors import RequestError
from ..rows.templates import key_in, list_columns, reach
from .cells import as_boolean, as_number, is_null, wrong_type
from .columns import PRINTABLE, Need
from .flows import Flow


class InputCheck:
    """Give it rows, and then call `finish`. One good row satisfies it: any other has an error of its own."""

    def __init__(self, flow: Flow) -> None:
        # The needs that no row has met yet, each with the first fault that was found.
        self._open: dict[Need, RequestError | None] = dict.fromkeys(flow.columns.needs)
        self._names: dict[str, None] | None = None

    @property
    def satisfied(self) -> bool:
        return not self._open

    def add(self, cells: Mapping[str, Any] | None) -> None:
        if cells is None or not self._open:
            return
        self._names = self._names or dict.fromkeys(cells)
        for need in [need for need in self._open if key_in(cells, need.path) is not None]:
            if fault := _fault(need, cells):
                self._open[need] = self._open[need] or fault
            else:
                del self._open[need]

    def finish(self) -> None:
        for need, fault in self._open.items() if self._names is not None else ():
            if fault is None:
                added = f", and earlier stages add {list_columns(need.added)}" if need.added else ""
                message = (
                    f"`{need.field}` names the column {need.path!r:.200}, "
                    f"but the input has {list_columns(self._names or ())}{added}"
                )
                fault = RequestError(message, code="missing_column")
            raise RequestError(f"{need.stage}: {fault.message}", code=fault.code, param="stages")


def _fault(need: Need, cells: Mapping[str, Any]) -> RequestError | None:
    if need.path in cells and is_null(cells[need.path]):
        return None
    try:
        value = reach(cells, need.path, need.field)
    except RequestError as error:
        return error
    fits = {"text": isinstance(value, str), "number": as_number(value), "boolean": as_boolean(value)}
    fits["text"] = fits["text"] or None
    if need.types == PRINTABLE or any(fits.get(kind) is not None for kind in need.types):
        return None
    return wrong_type(need.path, need.field, need.types[0], value)
