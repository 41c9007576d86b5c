"""/v1/embeddings, as sentence-transformers encodes."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from ..engine.requests import Pooled, Request
from ..protocol.bodies.fields import as_list
from ..protocol.bodies.pooling import EmbeddingBody
from ..protocol.bodies.replies import EmbeddingList
from ..protocol.errors import RequestError
from . import framing, prompts, remarks
from .batching import Tokenizing, each
from .records import Origin, Prepared, Prompt, Reply, ServedModel, Usage


def prepare(model: ServedModel, body: EmbeddingBody, origin: Origin) -> Tokenizing[Prepared]:
    info, sources = model.info, as_list(body.input)
    if body.dimensions and body.dimensions > info.output_size:
        message = f'"dimensions" is {body.dimensions:,}, but the model\'s vectors have {info.output_size:,}'
        raise RequestError(message, param="dimensions")
    if "" in sources:
        raise RequestError('"input" has an empty text', code="invalid_value", param="input")
    if isinstance(sources[0], str):
        inputs = yield from each(framing.frame(model, body, str(source)) for source in sources)
        pool_from = yield from framing.unpooled_tokens(model, body)
    else:
        framing.refuse_prefix(body, "token ids")
        inputs = yield from each(prompts.from_input(model, body, source) for source in sources)
        pool_from = 0
    requests = tuple(Request(prompt.token_ids, pool_from=pool_from, scope=origin.scope) for prompt in inputs)
    return Prepared(requests, partial(_reply, model, body, inputs), remarks.on_inputs(inputs))


def _reply(
    model: ServedModel, body: EmbeddingBody, inputs: Sequence[Prompt], results: Sequence[Pooled]
) -> Reply:
    usage = Usage.of(inputs, results)
    reply: EmbeddingList = {
        "object": "list",
        "model": model.name,
        "data": [
            {
                "object": "embedding",
                "index": index,
                "embedding": body.encoding_format,
                **prompt.truncation,
            }
            for index, prompt in enumerate(inputs)
        ],
        "usage": usage.of_input(),
    }
    vectors = b"".join([_vector(model, body, result) for result in results])
    return Reply(dict(reply), usage, vectors=vectors)


def _vector(model: ServedModel, body: EmbeddingBody, result: Pooled) -> bytes:
    vector = result.values[: body.dimensions]
    if model.info.normalized and len(vector) < len(result.values):
        vector = vector / (np.linalg.norm(vector) or np.float32(1))
    return np.asarray(vector, "<f4").tobytes()
