"""A job's answers as a memo, which a later job can take in place of running them again."""

import zlib
from collections.abc import Iterator
from itertools import chain

from ..engine.model_info import ModelInfo
from ..formats.jsonl_output import jsonl_chunks
from ..rows.memos import Heading, memo_line
from ..store.outputs import Fate
from .reading import Results

_GZIP = 31


def memo_chunks(results: Results) -> Iterator[bytes]:
    job, packer = results.job, zlib.compressobj(1, wbits=_GZIP)
    models = {name: ModelInfo(**info) for name, info in job.provenance.items()}
    answers = (
        memo_line(results.parsed(entry), job.seed, entry.result)
        for entry in results.in_order({Fate.SUCCEEDED}, with_rows=True)
    )
    heading = Heading.of(job.spec, job.stages, models, job.seed).line()
    yield from filter(None, map(packer.compress, jsonl_chunks(chain([heading], answers))))
    yield packer.flush()
