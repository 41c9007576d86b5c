"""Best-of-n runs on the operations `score` and `best`, with a record for each of its answers."""

import json
from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0007"
down_revision = "0006"

_RENAMED = {
    "score_choices": {"op": "score", "fields": {"prompt": "{prompt}", "response": "{response}"}},
    "rank_choices": {"op": "best", "fields": {"by": "score", "count": 2**30}},
}


def upgrade() -> None:
    for job in _sql("SELECT number, stages FROM jobs WHERE stages LIKE '%score_choices%'").all():
        stages = [stage | _RENAMED.get(stage["op"], {}) for stage in json.loads(job.stages)]
        _sql(
            "UPDATE jobs SET stages = :stages WHERE number = :job", stages=json.dumps(stages), job=job.number
        )
    one = "source = :source AND position = :position"
    for source, position in _sql("SELECT source, position FROM records WHERE stage > 0").all():
        key = {"source": source, "position": position}
        [record] = json.loads(bytes(_sql(f"SELECT data FROM records WHERE {one}", **key).scalar_one()))
        rest = record["reply"] | {"choices": None}
        records = [
            {"reply": rest, "choice": choice, "response": _response(choice)}
            for choice in record["reply"]["choices"]
        ]
        data = json.dumps({"records": records}, separators=(",", ":")).encode()
        _sql(f"UPDATE records SET data = :data WHERE {one}", data=data, **key)


def _response(choice: dict[str, Any]) -> Any:
    message = choice.get("message") or {"content": choice["text"]}
    return [message | {"reasoning_content": None}] if "tool_calls" in message else message["content"]


def _sql(statement: str, **values: Any) -> Any:
    return op.get_bind().execute(sa.text(statement), values)
