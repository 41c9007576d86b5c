"""What a trial shows: some prompts with their answers, and an estimate of the whole job."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ..protocol.bodies import ENDPOINT_KINDS
from ..protocol.bodies.decisions import DECISIONS
from ..protocol.job_objects import Estimate, JobObject
from .errors import OptionError

SHOWN_ROWS = 5
SHOWN_RECORDS = 8
SHOWN_CHARACTERS = 400
SHOWN_CELLS = 40
_KEY = "batchyard.estimate"
_INPUT_FIELDS = ("instructions", "messages", "prompt", "query", "input", "state", "responses", "documents")


class Rows(list[dict[str, Any]]):
    """A list that can carry an estimate."""


def estimate_of(results: Any) -> Estimate:
    """What a trial foretells of the whole job, given what `run` returned for `limit` or `sample`."""
    if _is_arrow(results):
        text = (results.schema.metadata or {}).get(_KEY.encode())
    else:
        text = _carrier(results).get(_KEY)
    if text is None:
        raise OptionError("These results have no estimate. Give `run` `limit` or `sample` to get one.")
    return Estimate.model_validate_json(text)


def carrying(results: Any, estimate: Estimate | None) -> Any:
    """The results, from which `estimate_of` then reads the estimate."""
    if estimate is None:
        return results
    text = estimate.model_dump_json()
    if _is_arrow(results):
        return results.replace_schema_metadata((results.schema.metadata or {}) | {_KEY: text})
    results = Rows(results) if isinstance(results, list) else results
    _carrier(results)[_KEY] = text
    return results


def _is_arrow(results: object) -> bool:
    return hasattr(type(results), "replace_schema_metadata")


def _carrier(results: Any) -> dict[str, Any]:
    """pandas has a place for such notes, which follows a frame through its copies."""
    return results.attrs if hasattr(type(results), "attrs") else getattr(results, "__dict__", {})


def shown_rows(results: Sequence[Mapping[str, Any]]) -> Iterator[str]:
    """Lines for a page of /results that includes the inputs."""
    from ..rows.answers import answers_in

    for result in sorted(results, key=lambda result: result["index"]):
        request, reply = result["input"], result["response"]["body"]
        asked = " | ".join(_text(request[name]) for name in _INPUT_FIELDS if name in request)
        asked = asked or _cells(request.get("columns", {}))
        yield f"Row {result['index']:,}: {_shortened(asked)}"
        if "error" in reply:
            yield f"-> failed: {_shortened(reply['error']['message'])}"
        elif "stages" in reply:
            yield from _stages(reply["stages"])
        else:
            yield from (f"-> {_answer(answer)}" for answer in answers_in(reply)[:SHOWN_ROWS])


def conclusions(job: JobObject) -> Iterator[str]:
    if (estimate := job.estimate) is None:
        return
    answers = ENDPOINT_KINDS[job.endpoint] == "generation" and job.endpoint != DECISIONS
    generates = answers or job.usage.output_tokens > 0
    shares = [f"{_percent(estimate.cut_off)} cut off"] * generates + [f"{_percent(estimate.failed)} failed"]
    rows = f"{job.request_counts.total:,}"
    yield f"Trial of {f'the first {rows}' if job.limit else f'{rows} random'} rows: {', '.join(shares)}."
    tokens = f"{estimate.input_tokens:,} tokens in" + f" and {estimate.output_tokens:,} out" * generates
    time = (
        "" if estimate.seconds is None else f", and {_duration(estimate.seconds)} on one worker once loaded"
    )
    yield f"Estimate for all {estimate.rows:,} rows: about {tokens}{time}."
    if generates and "seed" not in job.params:
        yield f"With seed={job.seed} among its params, the whole job draws these same answers."


def _stages(stages: Sequence[Mapping[str, Any]]) -> Iterator[str]:
    """Of each record, the columns that its stage added, or all if it added none."""
    known: set[str] = set()
    for number, stage in enumerate(stages, 1):
        records = stage["records"]
        yield f"Stage {number} ({stage['op']}): {len(records):,} record{'s' * (len(records) != 1)}"
        for record in filter(None, records[:SHOWN_RECORDS]):
            yield f"-> {_cells({name: cell for name, cell in record.items() if name not in known} or record)}"
        if records[SHOWN_RECORDS:]:
            yield f"-> and {len(records[SHOWN_RECORDS:]):,} more"
        known.update(name for record in records for name in record)


def _cells(cells: Mapping[str, Any]) -> str:
    def shown(cell: Any) -> str:
        match cell:
            case float():
                return f"{cell:.4g}"
            case [float(), *others] if all(isinstance(other, float) for other in others):
                return _answer({"embedding": cell})
        return _shortened(_text(cell))

    return " | ".join(f"{name}: {shown(cell)}" for name, cell in cells.items())


def _text(value: object) -> str:
    match value:
        case str():
            return "[image]" if value.startswith("data:image/") else value
        case {"bytes": str()}:
            return "[image]"
        case {"role": role, "content": content}:
            return f"[{role}] {_text(content)}"
        case {"text": str(text)}:
            return text
        case {"image_url": _}:
            return "[image]"
        case [str() | dict(), *_]:
            return " ".join(map(_text, value))
    return json.dumps(value, ensure_ascii=False)


def _answer(answer: Mapping[str, Any]) -> str:
    score = [f"(score {answer['score']:.4g})"] if answer.get("score") is not None else []
    text = [_shortened(answer["output"])] if "output" in answer else []
    text += [f"{name}={_cell(cell)}" for name, cell in list(answer.get("decided", {}).items())[:SHOWN_CELLS]]
    if isinstance(vector := answer.get("embedding"), str):
        text = [_shortened(vector)]
    elif vector:
        text = [f"[{', '.join(f'{number:.3f}' for number in vector[:3])}, ...], {len(vector):,} numbers"]
    return " ".join(text + score + ["(cut off)"] * (answer.get("finish_reason") == "length"))


def _cell(value: object) -> str:
    return f"{value:.3g}" if isinstance(value, float) else _shortened(str(value))


def _shortened(text: str) -> str:
    """Both ends stay: a template often puts the row's own text last."""
    half = SHOWN_CHARACTERS // 2
    return text if len(text) <= SHOWN_CHARACTERS else f"{text[:half]} ... {text[-half:]}"


def _percent(share: float) -> str:
    return "under 1%" if 0 < share < 0.01 else f"{share:.0%}"


def _duration(seconds: float) -> str:
    for unit, size in (("days", 86_400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:,.1f} {unit}"
    return f"{seconds:.1f} seconds"
