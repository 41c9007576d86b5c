"""Gives the engine's self-check the service's own path from a row to its request, so that is checked too."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from ..client.errors import InputError
from ..engine import verify as engine_check
from ..engine.engine import Engine
from ..engine.model_info import EngineOptions, ModelInfo
from ..engine.requests import Request
from ..engine.verify import Report, Row, Translate
from ..protocol.bodies import Endpoint
from ..protocol.errors import RequestError
from ..translation import Translator


def verify(options: EngineOptions, inputs: Sequence[str | list[dict[str, Any]]] = ()) -> Report:
    try:
        return engine_check.verify(
            options, [Row(content) for content in inputs], partial(_translator, options)
        )
    except RequestError as error:
        raise InputError(f"A row cannot be verified: {error}") from None


def _translator(options: EngineOptions, engine: Engine, adapter: str | None = None) -> Translate:
    info, files = engine.adapters[adapter] if adapter else engine.info, engine.tokenizer_files(adapter)
    translator = Translator(options.model, info, files, max_n=1, trust_remote_code=options.trust_remote_code)

    def translate(row: Row) -> Request:
        return translator.prepare(*_body(info, row), seed=0, scope="").requests[0]

    return translate


def _body(info: ModelInfo, row: Row) -> tuple[Endpoint, dict[str, Any]]:
    named = {"prompt_name": row.prompt_name} if row.prompt_name else {}
    match info.kind, row.content:
        case "embedding", content:
            return "/v1/embeddings", {"input": content, **named}
        case "reward", tuple((prompt, response)):
            return "/v1/rewards", {"prompt": prompt, "responses": [response], **named}
        case "reward", content:
            return "/v1/rewards", {"input" if isinstance(content, str) else "messages": content}
        case _, str(text) if not info.template_hash:
            return "/v1/completions", {"prompt": text}
        case _, str(text):
            return "/v1/chat/completions", {"messages": [{"role": "user", "content": text}]}
    return "/v1/chat/completions", {"messages": row.content}
