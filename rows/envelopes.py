"""A row that is a whole request, as in OpenAI's batch files. `bare.py` has the rows of data sets."""

from collections.abc import Mapping
from typing import Any

from ..protocol.bodies import Endpoint, full_path
from ..protocol.bodies.pooling import SCORE_NAMES
from ..protocol.errors import RequestError
from ..protocol.warnings import Remark
from .layouts.turns import ends_with_answer
from .spec import ENDPOINTS, JobSpec

ENVELOPE_KEYS = frozenset({"custom_id", "method", "url", "body"})
_INPUT_FIELDS = {
    "/v1/chat/completions": ["messages"],
    "/v1/completions": ["prompt"],
    "/v1/responses": ["input"],
    "/v1/systemone": ["state"],
    "/v1/rerank": ["query"],
    "/v1/score": [first for first, _ in SCORE_NAMES],
}


def custom_id_in(fields: Mapping[str, Any]) -> str | int | None:
    custom_id = fields.get("custom_id")
    return custom_id if type(custom_id) in (str, int) else None


def is_envelope(fields: Mapping[str, Any], spec: JobSpec) -> bool:
    if spec.batch:
        return True
    names_columns = spec.input_column is not None or spec.template is not None
    return isinstance(fields.get("body"), dict) and (fields.keys() <= ENVELOPE_KEYS or not names_columns)


def envelope_request(
    fields: Mapping[str, Any], spec: JobSpec, remarks: list[Remark]
) -> tuple[Endpoint, dict[str, Any]]:
    if not isinstance(fields.get("body"), dict):
        message = "`body` must be an object; rows of a data set go to /v1/jobs"
        raise RequestError(message, code="invalid_row", param="body")
    if fields.get("custom_id") != custom_id_in(fields):
        raise RequestError("`custom_id` must be a string", code="invalid_row", param="custom_id")
    if str(fields.get("method") or "POST").upper() != "POST":
        raise RequestError("`method` must be POST", code="invalid_method", param="method")
    body = {key: value for key, value in fields["body"].items() if value is not None}
    if not spec.model:
        raise RequestError("`body` names no `model`", code="missing_model", param="body.model")
    if body.get("model", spec.model) != spec.model:
        message = f"the row names the model {body['model']!r:.200}, but its job runs {spec.model!r}"
        if spec.batch or body["model"] in spec.other_models:
            raise RequestError(message, code="mismatched_model", param="body.model")
        remarks.append(Remark("other_model", message))
    if spec.template is not None or spec.input_column is not None or spec.response_columns is not None:
        message = (
            "the row is a whole request, so `template`, `input_column` and `response_columns` do not apply"
        )
        remarks.append(Remark("unused_option", message))
    if spec.image_column is not None:
        remarks.append(
            Remark("unused_option", "the row is a whole request, so `image_column` does not apply")
        )
    if spec.drop_last_answer and ends_with_answer(body.get("messages")) and spec.kind != "reward":
        body["messages"] = body["messages"][:-1]
    return _endpoint(fields.get("url"), body, spec), body


def _endpoint(url: Any, body: dict[str, Any], spec: JobSpec) -> Endpoint:
    allowed = (spec.endpoint,) if spec.endpoint_fixed else ENDPOINTS[spec.kind]
    if not url:
        fitting = (each for each in allowed if not body.keys().isdisjoint(_INPUT_FIELDS.get(each, ())))
        return next(fitting, spec.endpoint)
    for endpoint in allowed:
        if endpoint == full_path(str(url)):
            return endpoint
    message = f"`url` is {url!r:.200}, but this job takes {' or '.join(allowed)}"
    raise RequestError(message, code="mismatched_url", param="url")
