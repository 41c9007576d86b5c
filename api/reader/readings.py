"""One row with its result, as both the table and the view of a whole row start from it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from ...exports.reading import Entry, Results
from ...protocol.strict_json import load_own
from ...rows.layouts.table import PAIRS
from ...rows.result_lines import columns_of
from ...stages.answer_cells import Answer, answer_cells, winner_of
from ...store import browsing, reports
from ...store.browsing import Marks, Sized
from ...store.outputs import Fate

State = Literal["succeeded", "failed", "waiting", "not_run"]


@dataclass(frozen=True, slots=True)
class Reading:
    entry: Entry
    columns: dict[str, Any]  # the user's
    reply: Any
    answers: list[Answer]

    @classmethod
    def of(cls, entry: Entry) -> "Reading":
        result, spec = entry.result, entry.job.spec
        columns, reply = load_own(columns_of(result, entry.row)), result.values()
        if result.custom_id is not None:
            columns = {"custom_id": load_own(result.custom_id)} | columns
        answers = answer_cells(spec, reply) if entry.fate is Fate.SUCCEEDED else []
        if spec.output_column and spec.shape != "messages" and spec.kind != "stages":
            main = {"embedding": "embedding", "reward": "score"}.get(spec.kind, "output")
            answers = [
                {spec.output_column if name == main else name: cell for name, cell in each.items()}
                for each in answers
            ]
        return cls(entry, columns, reply, answers)

    @property
    def state(self) -> State:
        if self.entry.fate is Fate.UNFINISHED:
            return "not_run" if self.entry.job.status.ended else "waiting"
        return "succeeded" if self.entry.fate is Fate.SUCCEEDED else "failed"

    @property
    def sides(self) -> Sequence[str]:
        """The columns that a reward model's answers came from, if there is one for each."""
        spec = self.entry.job.spec
        own = {name.lower(): name for name in self.columns}
        pairs = ([own[name] for name in pair.columns] for pair in PAIRS if own.keys() >= {*pair.columns})
        names = next(pairs, ()) if spec.response_columns is None else spec.response_columns
        return names if spec.kind == "reward" and 1 < len(names) == len(self.answers) else ()

    def titles(self) -> list[tuple[str | None, bool]]:
        """What each answer is called, if anything, and whether it won over the others."""
        spec, count = self.entry.job.spec, len(self.answers)
        if (
            spec.kind == "best_of_n"
            and self.answers[1:]
            and self.answers[0]["score"] != self.answers[-1]["score"]
        ):
            return [("chosen", True), *[(None, False)] * (count - 2), ("rejected", False)]
        winner = winner_of(spec, answer_cells(spec, self.reply)) if count == 2 else None
        won = {"first": 0, "second": 1}.get(winner or "")
        return [(self.sides[place] if self.sides else None, place == won) for place in range(count)]

    def heading(self, marks: Marks) -> dict[str, Any]:
        entry = self.entry
        assert entry.row
        return {
            "index": entry.result.index,
            "line": entry.row.line,
            "file": entry.source.name,
            "state": self.state,
            "error": self.reply["error"] if self.state == "failed" else None,
            "answer_count": len(self.answers),
            **marks._asdict(),
        }


def marked_readings(results: Results, sizes: Sequence[Sized]) -> Iterator[tuple[Reading, Marks]]:
    database, job = results.database, results.job
    retries = reports.retries_of(database, job) if job.status.ended and job.completed < job.total else ()
    marks = browsing.marks(database, job, retries, [index for index, _ in sizes]) if sizes else {}
    return ((Reading.of(entry), marks[entry.result.index]) for entry in results.at(sizes))
