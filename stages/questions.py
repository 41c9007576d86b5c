"""A job's `questions` or `labels`: what they stand for, and the columns that they give."""

from collections.abc import Mapping, Sequence
from typing import Any

from pydantic import TypeAdapter

from ..formats.shapes import Shape
from ..protocol.bodies.decisions import DECISIONS, LABEL, MAX_OPTIONS, Questions, columns_for, one_choice
from ..protocol.errors import RequestError
from ..protocol.exports import OutputOptions
from ..protocol.jobs import JobRequest
from ..rows.decisions import cells_of
from ..rows.parsing import ParsedRow

_QUESTIONS: TypeAdapter[Questions] = TypeAdapter(Questions)


def spelled_out(request: JobRequest) -> JobRequest:
    """With the endpoint and the params that `questions` or `labels` are short for."""
    if request.labels is None and request.questions is None:
        asks = (
            request.endpoint is None
            and request.stages is None
            and request.params.get("questions") is not None
        )
        return request.model_copy(update={"endpoint": DECISIONS}) if asks else request
    name = "questions" if request.labels is None else "labels"
    if request.endpoint not in (None, DECISIONS) or request.kind not in (None, "generation"):
        raise RequestError(f"`{name}` is for {DECISIONS}; leave out `endpoint` and `kind`", param=name)
    if request.params.get("questions") is not None:
        raise RequestError(f"give `{name}` or questions in `params`, not both", param=name)
    questions = (
        one_choice(request.labels)
        if request.labels
        else {key: each.model_dump(exclude_unset=True) for key, each in (request.questions or {}).items()}
    )
    return request.model_copy(
        update={"endpoint": DECISIONS, "params": request.params | {"questions": questions}}
    )


def check_decision_output(params: Mapping[str, Any], options: OutputOptions) -> None:
    if options.shape == "messages":
        raise RequestError("`shape` messages needs generated answers, and decisions have none", param="shape")
    if options.output_column is not None and len(params.get("questions", ())) != 1:
        message = "`output_column` names the answer to a job's one question; name several in `questions`"
        raise RequestError(message, param="output_column")


def asked_columns(params: Mapping[str, Any]) -> dict[str, Shape]:
    """Those of the questions in a job's params, which were checked when it was made."""
    return dict(columns_for(_QUESTIONS.validate_python(params["questions"]))) if "questions" in params else {}


def label_columns(labels: Sequence[str]) -> dict[str, Shape]:
    """A classifier's. With very many labels it gives no probabilities."""
    return asked_columns({"questions": one_choice(labels)}) if len(labels) <= MAX_OPTIONS else {LABEL: "str"}


def short_name(column: str) -> str:
    """`p_a` for `label_p_a`: where there is only the one choice, its name is left out."""
    return column.removeprefix(f"{LABEL}_") if column.startswith(f"{LABEL}_p_") else column


def decided_cells(row: ParsedRow, reply: Mapping[str, Any]) -> dict[str, Any] | None:
    """For the survey, since a row may bring questions of its own."""
    return cells_of(reply["answers"]) if "answers" in reply else None
