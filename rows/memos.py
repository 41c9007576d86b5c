"""A memo: a job's answers, each under a digest of all that decided it, so that a later job need not run it.

It is JSONL, gzipped. The first line is a `Heading`, and each other has a row's `key` and its `reply`.
"""

import base64
import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any, Literal, Self

from pydantic import BaseModel, Field

from ..engine.model_info import ModelInfo
from ..protocol.exports import OutputOptions
from ..protocol.jobs import FILE_OPTIONS
from ..protocol.strict_json import dumps, load_own
from .parsing import ParsedRow
from .results import RowResult, unpack
from .spec import JobSpec, Stage

# These say how files are read and written or how a job is handled, and change no answer to a given request.
_INCIDENTAL = frozenset(
    {"endpoint_fixed", "other_models", "refused_rows_in_output", "limit", "sample", "memo_file_id"}
    | {*FILE_OPTIONS, "file_format", "column_storage", "takes_images", *OutputOptions.model_fields}
)
_KEY_START, _KEY_DIGITS = b'{"key":"', 32
_SHOWN_CHARACTERS = 200


class Heading(BaseModel):
    """What the answers were made with."""

    memo: Literal[1] = 1
    seed: int = Field(ge=-(2**63), lt=2**63)
    options: dict[str, Any]  # the job's and its params, as far as they are set
    models: dict[str, dict[str, Any]]

    @classmethod
    def of(cls, spec: JobSpec, stages: Sequence[Stage], models: Mapping[str, ModelInfo], seed: int) -> Self:
        unset = asdict(JobSpec(spec.kind, spec.model, spec.endpoint)) | dict.fromkeys(("kind", "endpoint"))
        own = {name: value for name, value in asdict(spec).items() if value != unset[name]}
        named = {stage.param or "model": stage.model for stage in stages if stage.model}
        options = own.pop("params", {}) | {name: own[name] for name in own.keys() - _INCIDENTAL} | named
        if spec.kind == "stages":  # each model is among its stage's fields
            options |= {"stages": [*map(asdict, stages)], "model": spec.model}
        options.pop("seed", None)
        used = (stage.model for stage in stages if stage.model)
        facts = {"options": options, "models": {name: models[name].identity for name in used}}
        return cls(seed=seed, **json.loads(json.dumps(facts)))

    def line(self) -> bytes:
        return dumps(self.model_dump())

    def difference(self, now: Self) -> str | None:
        """The first reason why these answers will not do for that job."""
        found = _first(self.options | {"seed": self.seed}, now.options | {"seed": now.seed})
        if found:
            return "the earlier answers were made with `{}` {}, and now it is {}".format(*found)
        for model, identity in now.models.items():
            if found := _first(self.models.get(model, {}), identity):
                name, before, after = found
                return f"the model differs: the {name} of {model} was {before}, and now it is {after}"
        return None


def _first(earlier: Mapping[str, Any], now: Mapping[str, Any]) -> tuple[str, str, str] | None:
    """Another model or revision comes first, since it brings other differences with it."""
    for name in sorted(
        earlier.keys() | now.keys(), key=lambda name: (name not in ("model", "revision"), name)
    ):
        # A question's options and a schema's fields are asked in order. Elsewhere a row's key sees to that.
        reordered = name == "stages" and json.dumps(earlier.get(name)) != json.dumps(now.get(name))
        if reordered or earlier.get(name) != now.get(name):
            return name, _shown(earlier.get(name)), _shown(now.get(name))
    return None


def _shown(value: object) -> str:
    text = "unset" if value is None else json.dumps(value, ensure_ascii=False)
    return text[:_SHOWN_CHARACTERS] + "..." * (len(text) > _SHOWN_CHARACTERS)


def key_of(row: ParsedRow, seed: int) -> bytes:
    """Of the request and not of the row, so a column that the model never sees may change freely."""
    digest = hashlib.sha256(dumps([seed, row.id, row.endpoint, row.body]))
    return digest.hexdigest()[:_KEY_DIGITS].encode()


def memo_line(row: ParsedRow, seed: int, result: RowResult) -> bytes:
    vectors = b',"vectors":"%s"' % base64.b64encode(result.vectors) if result.vectors else b""
    return b'%s%s","reply":%s%s}' % (_KEY_START, key_of(row, seed), unpack(result.body), vectors)


def key_in(line: bytes) -> bytes:
    return line[len(_KEY_START) :][:_KEY_DIGITS]


def record_in(line: bytes) -> dict[str, Any]:
    """As the job's last stage left it."""
    found = load_own(line)
    return {"reply": found["reply"], "vectors": base64.b64decode(found.get("vectors", "")) or None}
