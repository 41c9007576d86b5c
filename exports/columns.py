"""What a job's flat exports hold, which is known before any result is read."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from ..formats.errors import FileError
from ..formats.shapes import Shape, join
from ..formats.surveys import Survey
from ..formats.tables import EXTRAS
from ..protocol.bodies.decisions import DECISIONS
from ..protocol.strict_json import load_own
from ..rows.layouts.table import PAIR, PAIRS
from ..rows.result_lines import columns_of
from ..rows.spec import JobSpec
from ..stages.questions import asked_columns, label_columns
from ..stages.recipes import RECIPES
from ..stages.typed_answers import shape_of
from ..store import sources
from .reading import Results


@dataclass(frozen=True, slots=True)
class JobColumns:
    inputs: Survey
    column_types: str | None  # a Parquet or Arrow input's schema
    outputs: tuple[str, ...]
    views: Mapping[str, Survey]
    answers: Literal["one", "pair", "several"] = "one"  # to a row
    typed: Shape = None  # of an answer, if the job has a schema
    has_envelopes: bool = False  # whose `custom_id` is not among the inputs
    decided: Mapping[str, Shape] = field(default_factory=dict)  # of decisions, or of a classifier's labels
    one_choice: bool = False  # those are `label` and its probabilities, which go by their short names


def columns_of_job(results: Results) -> JobColumns:
    job, inputs, views = results.job, Survey(), defaultdict[str, Survey](Survey)
    of_sources: list[sources.Columns] = []
    for each in (job, *results.retries):
        with results.database.read() as connection:
            found = sources.columns_of(connection, each.number)
        of_sources = max(found, of_sources, key=len)  # a retry reads the files that its job never reached
        if each.output is None:
            _read_through(Results(results.database, each, results.limits), inputs, views)
            continue
        for source in found:
            inputs.extend(source.survey)
        for name, survey in each.output.surveys.items():
            views[name].extend(survey)
    outputs = () if job.spec.endpoint == DECISIONS else RECIPES[job.spec.kind].columns
    facts = job.provenance.get(job.spec.model, {}) if job.spec.kind == "reward" else {}
    if facts.get("output_size", 1) > 1:
        outputs += ("logits",)
    labels = facts.get("labels") if job.spec.endpoint == "/v1/rewards" else None
    decided = label_columns(labels) if labels else asked_columns(job.spec.params)
    for name, shape in views["decided"].columns.items():
        decided[name] = join(decided.get(name), shape)
    seen = views["extras"].columns
    outputs += tuple(name for name in EXTRAS if name in seen)
    typed = None if job.spec.schema is None else shape_of(job.spec.schema)
    has_envelopes = job.spec.batch or "custom_id" in seen or not inputs.columns
    try:
        types = types_of(of_sources)
    except FileError:  # which fails the job, but the rows that had run are still given
        types = None
    return JobColumns(
        inputs,
        types,
        outputs,
        views,
        _answers(job.spec, inputs, seen),
        typed,
        has_envelopes,
        decided,
        bool(labels or job.spec.labels),
    )


def types_of(of_sources: Sequence[sources.Columns]) -> str | None:
    """The one schema of these sources' rows. FileError if they have none."""
    if len(of_sources) == 1 or not any(source.column_types for source in of_sources):
        return next((source.column_types for source in of_sources), None)
    from ..formats.joining import FileColumns, joined_types  # pyarrow loads only for a job that has a schema

    return joined_types(
        [FileColumns(each.name or "", each.survey.columns, each.column_types) for each in of_sources]
    )


def _answers(spec: JobSpec, inputs: Survey, seen: Collection[str]) -> Literal["one", "pair", "several"]:
    """What the job asked for counts too, so that the types do not hang on which rows succeeded."""
    if spec.endpoint in ("/v1/rerank", "/v1/score") or "more_answers" in seen:
        return "several"
    if spec.kind == "reward" and "one_answer" not in seen:
        if spec.response_columns is not None:
            if tuple(name.lower() for name in spec.response_columns) == PAIR.columns:
                return "pair"
        elif any({name.lower() for name in inputs.columns} >= {*pair.columns} for pair in PAIRS):
            return "pair"
    asked = max(int(spec.params.get("n", 1)), len(spec.response_columns or ()))
    return "several" if asked > 1 or "two_answers" in seen else "one"


def _read_through(results: Results, inputs: Survey, views: defaultdict[str, Survey]) -> None:
    """For a job that an earlier version began, and so has no surveys."""
    for entry in results.in_order(with_rows=True):
        inputs.add(load_own(columns_of(entry.result, entry.row)))
        if entry.result.cause is None:
            row, reply = results.parsed(entry), entry.result.values()
            for name, view in RECIPES[results.job.spec.kind].views.items():
                if (cells := view(row, reply)) is not None:
                    views[name].add(cells)
