"""`embed` adds a vector to each record, and `pool` makes one of them all."""

from collections.abc import Sequence

import numpy as np

from ..protocol.bodies import check_params, with_params
from ..protocol.errors import RequestError
from ..protocol.stages import EmbedStage, PoolStage
from ..rows.records import pack_vector, unpack_vector
from ..translation import Reply
from .cells import Cells
from .columns import INTEGER, VECTOR, Columns
from .records import Ask, Operation, Records, extras

_UNIT_TOLERANCE = 0.01  # bfloat16 rounds a length by up to 0.004


class Embed(Operation[EmbedStage]):
    kinds = ("embedding",)
    endpoint = "/v1/embeddings"

    def declare(self, columns: Columns) -> None:
        columns.read_template(self.stage.template, "template")
        columns.add(self.stage.output, VECTOR, main=True)
        columns.add(f"{self.stage.output}_truncated_tokens", INTEGER._replace(optional=True))

    def check(self, max_n: int) -> None:
        params = with_params({}, self.stage.params)
        check_params("/v1/embeddings", params, max_n)
        if "input" in params or params.get("encoding_format") == "base64":
            message = "a stage makes numbers of `template`, so it takes no `input` and no `encoding_format`"
            raise RequestError(message, param="params")
        if self.model and int(params.get("dimensions") or 0) > self.model.output_size:
            message = f"`params.dimensions` is more than the model's {self.model.output_size:,}"
            raise RequestError(message, param="params.dimensions")

    def ask(self, row: Cells, records: Records) -> list[Ask]:
        texts = (row.fill(record, self.stage.template, "template") for record in records)
        return [Ask("/v1/embeddings", with_params({"input": text}, self.stage.params)) for text in texts]

    def apply(self, row: Cells, records: Records, replies: Sequence[Reply]) -> Records:
        output = self.stage.output
        return [
            record
            | {output: pack_vector(reply.vectors or b"")}
            | extras(output, reply.body["data"][0], ["truncated_tokens"])
            for record, reply in zip(records, replies, strict=True)
        ]


class Pool(Operation[PoolStage]):
    def declare(self, columns: Columns) -> None:
        what = "vector that an earlier stage adds"
        columns.read_added(self.stage.column, "column", lambda column: column.type == "vector", what)
        self._gone = columns.merge(self.stage.column)

    def apply(self, row: Cells, records: Records, replies: Sequence[Reply]) -> Records:
        column = self.stage.column
        kept = {name: value for name, value in records[0].items() if name not in self._gone}
        if len(records) == 1:
            return [kept]
        vectors = np.stack([unpack_vector(record[column]) for record in records])
        mean = vectors.mean(axis=0, dtype=np.float64)
        if np.all(abs(np.linalg.norm(vectors, axis=1) - 1) < _UNIT_TOLERANCE):
            mean /= np.linalg.norm(mean) or 1
        return [kept | {column: pack_vector(mean.astype("<f4").tobytes())}]
