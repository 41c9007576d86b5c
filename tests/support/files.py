"""A file's way through a job without a model: read, parsed, given a fixed answer, and exported."""

import csv
import io
import json
from dataclasses import dataclass

import pyarrow.parquet as pq
from batchyard.exports.columns import JobColumns
from batchyard.exports.flat import table_of_answers
from batchyard.formats.csv_output import csv_chunks
from batchyard.formats.parquet_output import parquet_chunks
from batchyard.formats.reading import open_file, read_rows
from batchyard.formats.surveys import Survey
from batchyard.formats.tables import EXTRAS
from batchyard.protocol.exports import OutputOptions
from batchyard.protocol.strict_json import dumps, load_own
from batchyard.protocol.warnings import Warnings
from batchyard.rows.lines import Row
from batchyard.rows.parsing import parse_row
from batchyard.rows.result_lines import columns_of
from batchyard.rows.results import refused, succeeded
from batchyard.rows.spec import ENDPOINTS, FileOptions, JobSpec, format_of
from batchyard.settings import Settings
from batchyard.stages.recipes import RECIPES, extras_of
from hypothesis import settings

LIMITS = Settings()
quick = settings(derandomize=True, deadline=None, database=None, max_examples=200)


def read(data, file_format="jsonl", **limits):
    return list(read_rows([data], LIMITS.model_copy(update=limits), file_format))


def values(rows):
    return [json.loads(row.data) for row in rows]


@dataclass
class Opened:
    spec: JobSpec
    rows: list[Row]
    warnings: dict  # code: (count, first line)
    column_types: str | None

    @property
    def values(self):
        return values(self.rows)

    @property
    def parsed(self):
        return [parse_row(row, self.spec, LIMITS) for row in self.rows]

    def exported(self, body=None):
        """As Parquet."""
        return io.BytesIO(
            b"".join(parquet_chunks(_table(self.rows, self.spec, body, column_types=self.column_types)))
        )


def opened(data, name="upload", template=None, **options):
    warnings = Warnings()
    with open_file([data], FileOptions(format_of(name), **options), LIMITS, warnings) as file:
        rows = list(file.rows)
    spec = file.described_in(JobSpec("generation", "m", "/v1/chat/completions", template=template, **options))
    found = {warning.code: (warning.count, warning.first_line) for warning in warnings}
    return Opened(JobSpec.load(spec.dump()), rows, found, file.contents.column_types)


def chat(*texts):
    choice = lambda text: {"message": {"content": text}, "finish_reason": "stop", "score": len(text)}  # noqa: E731
    return {"choices": [choice(text) for text in texts]}


def table(rows, body=None, kind="generation", labels=1, vectors=None):
    rows = [Row(index, index + 1, json.dumps(row).encode()) for index, row in enumerate(rows)]
    return _table(rows, JobSpec(kind, "m", ENDPOINTS[kind][0]), body, labels, vectors)


def result_of(row, spec, body=None, vectors=None):
    parsed = parse_row(row, spec, LIMITS)
    return (
        refused(parsed, parsed.error)
        if parsed.error
        else succeeded(parsed, dumps(body or chat("A")), vectors)
    )


def _table(rows, spec, body, labels=1, vectors=None, column_types=None):
    results = [(result_of(row, spec, body, vectors), row) for row in rows]
    survey, extras = Survey(), {}
    for result, row in results:
        survey.add(load_own(columns_of(result, row)))
        extras |= {} if result.cause else extras_of(parse_row(row, spec, LIMITS), result.values())
    outputs = RECIPES[spec.kind].columns + ("logits",) * (labels > 1) + tuple(filter(extras.get, EXTRAS))
    stored = Survey.load(json.loads(json.dumps(survey.dump())))
    return table_of_answers(results, JobColumns(stored, column_types, outputs, {}), OutputOptions())


def as_csv(table):
    return list(csv.DictReader(io.StringIO(b"".join(csv_chunks(table)).decode(), newline="")))


def as_parquet(table):
    return pq.read_table(io.BytesIO(b"".join(parquet_chunks(table))))


def saved(write, *args, **options):
    """The bytes that `write` puts in the file that it gets after `args`."""
    file = io.BytesIO()
    write(*args, file, **options)
    return file.getvalue()
