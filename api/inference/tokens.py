"""A served model's tokenizer, for clients that cannot reach the hub. Answered from the stored files."""

import functools
import json
from dataclasses import replace
from pathlib import PurePosixPath
from typing import Any

from fastapi import APIRouter, Response

from ...engine.model_info import ModelError
from ...protocol.bodies.generation import ChatBody
from ...protocol.bodies.other_clients import DetokenizeBody, Text, TokenizeBody, TokenizerInfo, Tokens
from ...protocol.errors import RequestError
from ...store import models
from ...store.database import Database
from ...translation import batching, conversations, encoding, prompts
from ...translation.excerpts import Reach, affordable_characters
from ...translation.records import ServedModel
from ...translation.tokenizer import TextError, Tokenizer
from ..dependencies import Caller, Config, Db, Service, ThisService
from ..replies import JsonReply
from .choosing import choose_model

router = APIRouter(tags=["tokenizer"])

_LEAST_LENGTH = 2**15  # clients tokenize whole documents to cut them up, so a million characters always pass


@router.post("/tokenize")
def tokenize(body: TokenizeBody, service: ThisService, _: Caller) -> Tokens:
    """The ids that a prompt or a conversation becomes."""
    model = _served(service, body.model, chats=body.messages is not None)
    tokenizer, length = model.tokenizer, max(model.info.max_length, _LEAST_LENGTH)
    reach = Reach(length, "right", whole_characters=affordable_characters(length))
    try:
        if body.prompt is not None:
            reading = encoding.encode(tokenizer, body.prompt, None, reach, body.add_special_tokens)
            encoded = batching.run(reading, tokenizer.ids)
        else:
            shared = {
                name: getattr(body, name) for name in body.model_fields_set & set(ChatBody.model_fields)
            }
            chat = ChatBody.model_validate(shared | {"model": model.name})
            asks = (
                model.info.kind == "generation"
                if body.add_generation_prompt is None
                else body.add_generation_prompt
            )
            rendering = conversations.render_request(model, chat, reach=reach, add_generation_prompt=asks)
            encoded = batching.run(rendering, tokenizer.ids).encoded
    except TextError as error:
        raise RequestError(str(error), code="invalid_value") from None
    if encoded.unread_tokens:
        message = f"the text has about {encoded.count:,} tokens, too many for one request; send it in parts"
        raise RequestError(message, code="too_large")
    return Tokens(tokens=list(encoded.token_ids), count=encoded.count, max_model_len=model.info.max_length)


@router.post("/detokenize")
def detokenize(body: DetokenizeBody, service: ThisService, _: Caller) -> Text:
    """The text of token ids, special tokens included."""
    model = _served(service, body.model)
    prompts.check_token_ids(model, body.tokens, '"tokens"')
    return Text(prompt=model.tokenizer.decode(body.tokens))


@router.get("/tokenizer_info")
def tokenizer_info(service: ThisService, _: Caller, model: str | None = None) -> TokenizerInfo:
    """The special tokens and the chat template."""
    return TokenizerInfo.model_validate(_served(service, model).tokenizer, from_attributes=True)


@router.get("/get_tokenizer", response_model=dict[str, Any])
def get_tokenizer(database: Db, settings: Config, _: Caller, model: str | None = None) -> Response:
    """The tokenizer's files by stem. Saved as STEM.json, they load with AutoTokenizer."""
    if not settings.share_tokenizer:
        message = "the operator has turned this route off (BATCHYARD_SHARE_TOKENIZER); use /tokenize"
        raise RequestError(message, status_code=403)
    name = _choose(database, model, chats=False).name
    files = {PurePosixPath(path): data for path, data in models.tokenizer_files(database, name).items()}
    documents = {path.stem: json.loads(data) for path, data in files.items() if path.suffix == ".json"}
    if "tokenizer" not in documents or any(path.suffix == ".py" for path in files):
        raise RequestError(f'the tokenizer of "{name}" needs files that are not JSON', param="model")
    templates = [
        {"name": "default" if path.stem == "chat_template" else path.stem, "template": data.decode()}
        for path, data in files.items()
        if path.suffix == ".jinja"
    ]
    if templates:
        only_default = [template["name"] for template in templates] == ["default"]
        documents["tokenizer_config"]["chat_template"] = (
            templates[0]["template"] if only_default else templates
        )
    return JsonReply(documents)


def _choose(database: Database, name: str | None, *, chats: bool) -> models.Model:
    """With no template anywhere, any model is chosen, so that its refusal names the remedy."""
    with_template = chats and any(model.info.template_hash for model in models.list_all(database))
    return choose_model(
        database, name, "model", lambda model: bool(model.info.template_hash) or not with_template
    )


def _served(service: Service, name: str | None, *, chats: bool = False) -> ServedModel:
    model = _choose(service.database, name, chats=chats)
    loaded = _load(service.database, model.name, model.info.fingerprint, service.settings.trust_remote_code)
    return replace(loaded, info=model.info)  # whose length follows the workers that are live


@functools.lru_cache(maxsize=8)
def _load(database: Database, name: str, fingerprint: str, trust_remote_code: bool) -> ServedModel:
    """`fingerprint` is here for the cache: a name may come to mean another model."""
    info = _choose(database, name, chats=False).info
    files = models.tokenizer_files(database, name)
    try:
        tokenizer = Tokenizer(files, trust_remote_code=trust_remote_code)
    except ModelError as error:
        raise RequestError(str(error), param="model") from None
    return ServedModel(name, info, tokenizer, fingerprint)
