"""Refuses options that the API would too, but only once the model has loaded."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from ..protocol.bodies import BODY_TYPES, check_params
from ..protocol.bodies.decisions import DECISIONS
from ..protocol.errors import RequestError
from ..protocol.exports import OutputOptions
from ..rows.spec import ENDPOINTS, Stage
from ..rows.templates import check_braces, check_template
from ..settings import Settings
from ..stages.flows import checked_flow
from ..stages.making import stages_of
from ..stages.questions import check_decision_output, spelled_out
from ..stages.recipes import check_output
from ..stages.typed_answers import check_schema
from .errors import OptionError
from .options import job_request

_STAGE_FIELDS = ("model", "stages", "chunk", "overlap", "pool", "params", "image_column")


def check_request(request: Mapping[str, Any], settings: Settings) -> None:
    request, output = with_questions(request), OutputOptions.model_validate(request)
    params = request.get("params", {})
    with blaming_options():
        if stages := written_stages(request):
            checked_flow(stages, {}, settings).check_output(output)
        else:
            _check_params(request, settings)
        if request.get("endpoint") == DECISIONS:
            check_decision_output(params, output)
        if "template" in request:
            check_template(request["template"], request.get("image_column"))
        check_braces(request.get("system_template", ""), "system_template")
        if "schema" in request:
            check_schema(request["schema"], params)
        check_output(request.get("kind", "generation"), output)


def written_stages(request: Mapping[str, Any]) -> list[Stage] | None:
    """Those that the user wrote, or that `chunk` is short for."""
    return stages_of(job_request({name: request[name] for name in _STAGE_FIELDS if name in request}))


def with_questions(request: Mapping[str, Any]) -> Mapping[str, Any]:
    """With the endpoint and the params that `questions` and `labels` are short for."""
    with blaming_options():
        meant = spelled_out(job_request(request))
    return {**request, **meant.model_dump(include={"endpoint", "params"}, exclude_defaults=True)}


@contextmanager
def blaming_options() -> Iterator[None]:
    try:
        yield
    except RequestError as refusal:
        raise OptionError(refusal.message) from None


def _check_params(request: Mapping[str, Any], settings: Settings) -> None:
    params = {name: value for name, value in request.get("params", {}).items() if name != "reward_model"}
    routes = [*(ENDPOINTS[request["kind"]] if "kind" in request else BODY_TYPES)]
    if request.get("endpoint") == DECISIONS:
        routes = [DECISIONS]
    refusals = []
    # The route that knows most of the names has the most useful complaint.
    for route in sorted(routes, key=lambda route: len(params.keys() - BODY_TYPES[route].model_fields.keys())):
        try:
            return check_params(route, params, settings.max_n)
        except RequestError as refusal:
            refusals.append(refusal.message)
    raise OptionError(refusals[0])
