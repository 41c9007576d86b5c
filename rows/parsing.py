"""Turns one stored row into the request that it stands for, or into that row's error."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from ..protocol import strict_json
from ..protocol.bodies import Endpoint, with_params
from ..protocol.errors import RequestError
from ..protocol.limits import Limits
from ..protocol.warnings import Remark
from .bare import bare_request
from .envelopes import ENVELOPE_KEYS, custom_id_in, envelope_request, is_envelope
from .ids import id_in
from .images import ATTACHED, urls_in, with_images
from .layouts.own_results import unwrapped
from .layouts.turns import as_messages
from .lines import Row
from .spec import WITH_HEADER, JobSpec
from .templates import columns_in, reach, render
from .values import MeantValues, check_finite, read_object

_ATTACHED_KEY = f'"{ATTACHED}'.encode()


@dataclass(slots=True)  # made twice for every row, and freezing would triple the cost of that
class ParsedRow:
    index: int
    line: int
    custom_id: str | int | None
    columns: bytes | None  # an ASCII JSON object, such as an envelope's extra keys; None: the row's own line
    endpoint: Endpoint
    body: dict[str, Any]  # empty if there is an error
    error: RequestError | None = None
    remarks: Sequence[Remark] = ()  # the planner counts them, so a worker does not
    id: str | None = None  # in the job's `id_column`
    cells: Mapping[str, Any] | None = None  # what its stages start from, in a job of stages


def parse_row(row: Row, spec: JobSpec, limits: Limits, *, checks_keys: bool = False) -> ParsedRow:
    """Never raises: a bad row keeps its `custom_id` and columns, as far as they could be read.

    `checks_keys` also remarks on a key that comes twice. That takes time, so only a planner asks for it.
    """
    custom_id = None
    columns: bytes | None = b"{}"
    remarks: list[Remark] = []
    try:
        try:
            fields, stored = read_object(row, spec.column_storage, limits, unique=checks_keys)
        except strict_json.RepeatedKey as repeated:
            message = (
                f"an object has the key {repeated.key!r:.100} more than once, and only its last value is read"
            )
            remarks.append(Remark("duplicate_key", message))
            fields, stored = read_object(row, spec.column_storage, limits)
        custom_id = custom_id_in(fields)
        if has_files := _ATTACHED_KEY in stored:
            own = strict_json.load_own(stored).items()
            stored = strict_json.dumps({key: cell for key, cell in own if not key.startswith(ATTACHED)})
        is_whole = spec.kind != "stages" and is_envelope(fields, spec)
        meant = fields
        if not is_whole:
            columns = None if stored is row.data else stored
            if has_files or spec.image_column is not None:
                meant = with_images(fields, spec.image_column, remarks, is_table=spec.file_format != "jsonl")
        if spec.kind == "stages":
            cells, body = _cells(meant, spec, limits, remarks)
            if isinstance(fields, MeantValues) and spec.reads is not None:
                check_finite(body["columns"])
            row_id = None if spec.id_column is None else id_in(fields, spec.id_column)
            return ParsedRow(
                row.index, row.line, custom_id, columns, spec.endpoint, body, None, remarks, row_id, cells
            )
        if is_whole:
            if not fields.keys() <= ENVELOPE_KEYS:
                extra = strict_json.load_own(stored).items()
                columns = strict_json.dumps({key: value for key, value in extra if key not in ENVELOPE_KEYS})
            endpoint, body = envelope_request(fields, spec, remarks)
        else:
            endpoint, body = bare_request(meant, spec, limits.max_line_bytes, remarks)
            if spec.system and (named := columns_in(spec.system, fields)):
                message = f"`system` is sent as it is, so {{{named[0]}}} is not filled in"
                remedy = "`system_template` (--system-file) would fill it"
                remarks.append(Remark("literal_system", f"{message}; {remedy}"))
        row_id = None if spec.id_column is None else id_in(fields, spec.id_column)
        if isinstance(fields, MeantValues):
            check_finite(body)
        body = with_params(body, spec.params) | {"model": spec.model}
        if spec.system is not None:
            body = _with_system(endpoint, body, spec.system)
        elif spec.system_template is not None:
            system = render(
                spec.system_template, unwrapped(fields), limits.max_line_bytes, remarks, "system_template"
            )
            body = _with_system(endpoint, body, system)
        if spec.schema is not None:
            body = with_schema(endpoint, body, spec.schema)
    except RequestError as error:
        return ParsedRow(row.index, row.line, custom_id, columns, spec.endpoint, {}, _explained(error, spec))
    return ParsedRow(row.index, row.line, custom_id, columns, endpoint, body, None, remarks, row_id)


def images_of(row: ParsedRow) -> list[str]:
    """The URL of each image that its request has, or that its stages read."""
    return list(dict.fromkeys(urls_in(row.body)))


def _cells(
    fields: Mapping[str, Any], spec: JobSpec, limits: Limits, remarks: list[Remark]
) -> tuple[Mapping[str, Any], dict[str, Any]]:
    """What stages can read, and in place of a request, what they do read."""
    if spec.reads is None:
        _, body = bare_request(fields, replace(spec, kind="embedding"), limits.max_line_bytes, remarks)
        return body, body
    cells, read = with_hidden(fields, spec.reads), {}
    for path in spec.reads:
        with suppress(RequestError):  # the row may be dropped before a stage needs it
            read[path] = reach(cells, path, "")
    return cells, {"columns": read}


def with_hidden(fields: Mapping[str, Any], reads: Sequence[str]) -> Mapping[str, Any]:
    """`input.NAME` is the input's column, also once a stage has added one of that name."""
    if not any(path.startswith("input.") for path in reads):
        return fields
    return {f"input.{name}": value for name, value in fields.items()} | dict(fields)


def _explained(error: RequestError, spec: JobSpec) -> RequestError:
    """A table seems to lack every column when a title or a row was taken for its header."""
    if error.code != "missing_column" or spec.file_format not in WITH_HEADER or spec.column_names:
        return error
    remedy = (
        "If the file has no header, set `column_names` (--column-names); "
        "if it starts with a title, `skip_lines` (--skip-lines)"
    )
    return RequestError(f"{error.message}. {remedy}", code=error.code, param=error.param)


def with_schema(endpoint: Endpoint, body: dict[str, Any], schema: dict[str, Any]) -> dict[str, Any]:
    text = body["text"] if isinstance(body.get("text"), dict) else {}
    if "response_format" in body or text.get("format"):
        raise RequestError("the row has a format of its own, and its job has a `schema`", param="schema")
    named = {"name": "answer", "schema": schema}
    if endpoint == "/v1/responses":
        return body | {"text": text | {"format": {"type": "json_schema", **named}}}
    return body | {"response_format": {"type": "json_schema", "json_schema": named}}


def _with_system(endpoint: Endpoint, body: dict[str, Any], system: str) -> dict[str, Any]:
    """A row's own system message wins, as its own fields win over `params`."""
    if endpoint == "/v1/responses":
        match body.get("input"):
            case [{"role": "system" | "developer"}, *_]:
                return body
        return {"instructions": system, **body}
    if "messages" in body:
        messages = body["messages"]
        if isinstance(messages, list) and messages and isinstance(messages[0], list):
            return {**body, "messages": [_unless_own_system(turns, system) for turns in messages]}
        return {**body, "messages": _unless_own_system(messages, system)}
    if endpoint == "/v1/rewards" and "prompt" in body:
        return {**body, "prompt": _unless_own_system(body["prompt"], system)}
    raise RequestError("`system` needs a conversation, and this row is plain text", param="system")


def _unless_own_system(value: Any, system: str) -> list[Any]:
    messages = as_messages(value)
    if messages[0].get("role") in ("system", "developer"):
        return messages
    return [{"role": "system", "content": system}, *messages]
