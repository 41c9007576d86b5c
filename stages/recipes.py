"""What each kind of job is made of: its stages, and the views that its results can be exported as."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from ..formats.tables import EXTRAS
from ..protocol.errors import RequestError
from ..protocol.exports import OutputOptions
from ..protocol.jobs import JobKind
from ..rows.answers import answers_in
from ..rows.parsing import ParsedRow
from ..rows.spec import Stage
from . import best_of_n
from .cells import Cells, Record
from .conversations import PROMPT_FIELDS, beyond_plain_cells, beyond_plain_turns
from .pairs import pair_of
from .questions import decided_cells
from .records import Records

# A row's cells, given its reply; None for no line.
View = Callable[[ParsedRow, Any], Mapping[str, Any] | None]


def extras_of(row: ParsedRow, reply: Any) -> dict[str, bool]:
    """Which of a flat export's optional columns the row fills, and how many answers it has."""
    answers = answers_in(reply)
    facts = {name: True for answer in answers for name in EXTRAS if answer.get(name) is not None}
    if row.custom_id is not None and row.columns is not None and b'"custom_id"' not in row.columns:
        facts["custom_id"] = True  # an envelope's
    return facts | {{1: "one_answer", 2: "two_answers"}.get(len(answers), "more_answers"): True}


def columns_filled(row: ParsedRow, reply: Any) -> dict[str, bool]:
    return {name: True for record in reply["added"] for name in record}


@dataclass(frozen=True, slots=True)
class Recipe:
    stages: Sequence[Stage]  # the first gets the job's model, and others those of their `param`
    columns: tuple[str, ...]  # that every flat export has
    required: Mapping[str, str] = field(default_factory=dict)  # params, each with how to ask for it
    views: Mapping[str, View] = field(default_factory=lambda: {"extras": extras_of})
    # For a row that is a request: the columns that later stages see, the records that its reply becomes,
    # and the one that the last records become.
    cells: Callable[[ParsedRow], Mapping[str, Any]] = lambda row: {}
    spread: Callable[[Records], Records] = lambda records: records
    gather: Callable[[Cells, Records], Record] = lambda row, records: records[0]


RECIPES: Mapping[JobKind, Recipe] = {
    "generation": Recipe(
        [Stage("request", kind="generation")],
        ("output", "finish_reason"),
        views={"extras": extras_of, "conversations": beyond_plain_turns, "decided": decided_cells},
    ),
    "embedding": Recipe([Stage("request", kind="embedding")], ("embedding",)),
    "reward": Recipe([Stage("request", kind="reward")], ("score",)),
    "best_of_n": Recipe(
        [
            Stage("request", kind="generation"),
            Stage("score", None, "reward", "reward_model", {"prompt": "{prompt}", "response": "{response}"}),
            Stage("best", fields={"by": "score", "count": 2**30}),
        ],
        ("output", "finish_reason", "score"),
        {"reward_model": "the name of a `reward_model`", "n": "`n`, the number of answers to sample,"},
        {"extras": extras_of, "pairs": pair_of, "conversations": beyond_plain_turns},
        best_of_n.prompt_of,
        best_of_n.candidates,
        best_of_n.ranking,
    ),
    "stages": Recipe([], (), views={"records": columns_filled, "conversations": beyond_plain_cells}),
}


def kinds_with(view: str) -> list[JobKind]:
    return [kind for kind, recipe in RECIPES.items() if view in recipe.views]


def check_output(kind: JobKind, options: OutputOptions) -> None:
    recipe = RECIPES[kind]
    if options.shape == "messages" and "conversations" not in recipe.views:
        raise RequestError(
            f"`shape` messages needs generated answers, and this job is for {kind}", param="shape"
        )
    others = {"index", "custom_id", "choice", "error", *recipe.columns[1:]}
    if options.output_column in (PROMPT_FIELDS if options.shape == "messages" else others):
        message = f"`output_column` cannot be {options.output_column!r}, which the results have already"
        raise RequestError(message, param="output_column")


def stages_for(kind: JobKind, model: str, params: Mapping[str, Any]) -> list[Stage]:
    recipe = RECIPES[kind]
    names = {stage.param for stage in recipe.stages}
    for name, wanted in recipe.required.items():
        if name not in params or (name in names and not (isinstance(params[name], str) and params[name])):
            raise RequestError(f"{kind} needs {wanted} in `params`", param=f"params.{name}")
    first, *later = recipe.stages
    named = (replace(stage, model=params[stage.param]) if stage.param else stage for stage in later)
    return [replace(first, model=model), *named]
