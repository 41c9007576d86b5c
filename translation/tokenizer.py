"""A model's tokenizer, rebuilt from its saved files. It needs no hub, no weights and as a rule no torch."""

import functools
import inspect
import json
import os
import re
import tempfile
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any, Required, TypedDict, Unpack

from tokenizers import AddedToken
from tokenizers.models import Unigram

from ..engine.model_info import ModelError
from .seams import Seams
from .special_tokens import Cut, Joined, Layout, Part

_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")
# A byte-level vocabulary spells a visible Latin-1 byte as itself, and the others as U+0100 and up.
_VISIBLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTES = {chr(byte): byte for byte in _VISIBLE} | {
    chr(0x100 + rank): byte for rank, byte in enumerate(sorted(set(range(0x100)) - set(_VISIBLE)))
}


Expand = Callable[[str], str]  # makes room for the images in a rendered prompt


class TextError(ValueError):
    """This text or conversation cannot be turned into tokens."""


class ChatOptions(TypedDict, total=False):
    add_generation_prompt: Required[bool]
    continue_final_message: bool
    tools: Sequence[Mapping[str, Any]] | None
    variables: Mapping[str, Any] | None
    chat_template: str | None  # in place of the tokenizer's own
    sanitize_control_tokens: bool


class Tokenizer:
    """Gives the ids that `AutoTokenizer` gives, to any number of threads."""

    def __init__(
        self, files: Mapping[str, bytes], more_special: Sequence[str] = (), *, trust_remote_code: bool = False
    ) -> None:
        self._wrapped = wrapped = _load(files, trust_remote_code)
        if more_special:
            wrapped.add_tokens([AddedToken(token, special=True, normalized=False) for token in more_special])
        self.with_special_tokens = functools.cache(
            functools.partial(Tokenizer, files, trust_remote_code=trust_remote_code)
        )
        self._backend = wrapped.backend_tokenizer if wrapped.is_fast and not _has_code(files) else None
        if self._backend:  # a tokenizer.json may have these switched on, and transformers leaves them on
            self._backend.no_padding()
            self._backend.no_truncation()
        self.sanitizes: bool = bool(getattr(wrapped, "sanitize_control_tokens", False))
        # transformers changes the tokenizer's settings when it encodes. The back end alone changes nothing.
        self._lock = (
            nullcontext() if self._backend and not (self.sanitizes or more_special) else threading.Lock()
        )
        self._layout = functools.cache(functools.partial(Layout, self._backend))
        self.chat_template: str | None = _default_template(wrapped.chat_template)
        self.response_template: dict[str, Any] | None = getattr(wrapped, "response_template", None)
        self.bos_token: str | None = wrapped.bos_token
        self.eos_token: str | None = wrapped.eos_token
        self.pad_token: str | None = wrapped.pad_token
        self.size: int = len(wrapped)
        added = wrapped.added_tokens_decoder
        self.added_ids: dict[str, int] = {token.content: token_id for token_id, token in added.items()}
        self.special_tokens: dict[int, str] = {
            token_id: token.content for token_id, token in added.items() if token.special
        }
        self._anchor = self.ids(["a"])[0]
        self._anchor_length = len(self.decode(self._anchor))
        self._byte_level = self._backend is not None and "ByteLevel" in repr(self._backend.decoder)
        self._reserved_names = set(inspect.signature(wrapped.apply_chat_template).parameters) - {"documents"}
        self.token_bytes = functools.cache(self._token_bytes)

    @functools.cached_property
    def seams(self) -> Seams | None:
        """None for a tokenizer that runs its own code."""
        with self._lock:
            return Seams(self._backend) if self._backend else None

    def ids(self, texts: list[str]) -> list[list[int]]:
        """With no special tokens added. As a rule, other threads run meanwhile."""
        with self._lock:
            if self._backend:
                return [each.ids for each in self._backend.encode_batch_fast(texts, add_special_tokens=False)]
            return [self._wrapped(text, add_special_tokens=False, verbose=False).input_ids for text in texts]

    def spans(self, text: str) -> list[tuple[int, int]]:
        """Where each token starts and ends, in characters."""
        if not self._wrapped.is_fast:
            raise TextError("this model's tokenizer does not tell where its tokens lie in a text")
        with self._lock:
            if self._backend:
                return list(self._backend.encode_batch([text], add_special_tokens=False)[0].offsets)
            found = self._wrapped(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        return list(found["offset_mapping"])

    def single_id(self, text: str) -> int | None:
        """None unless the text is one known token."""
        (ids,) = self.ids([text])
        return ids[0] if len(ids) == 1 and ids[0] != self._wrapped.unk_token_id else None

    def join(self, parts: Sequence[Part], special: bool, cut: Cut | None = None) -> Joined:
        """One text or a pair as the model reads it."""
        if len(parts) == 1 and not (special or cut):
            return parts[0].token_ids, None
        with self._lock:
            if self._backend:
                return self._layout(texts=len(parts), special=special).join(parts, cut)
            length, self._wrapped.truncation_side = cut or (None, "right")
            # As a batch of one, which is how sentence-transformers calls it: alone, an empty pair is no pair.
            batch = self._wrapped(
                *([part.text] for part in parts),
                add_special_tokens=special,
                truncation=bool(cut),
                max_length=length,
                return_token_type_ids=len(parts) > 1,
                verbose=False,
            )
        return batch["input_ids"][0], batch["token_type_ids"][0] if len(parts) > 1 else None

    def render_chat(self, messages: Sequence[Mapping[str, Any]], **options: Unpack[ChatOptions]) -> str:
        return str(self._apply_template(messages, options, tokenize=False))

    def chat_ids(
        self,
        messages: Sequence[Mapping[str, Any]],
        expand: Expand | None = None,
        **options: Unpack[ChatOptions],
    ) -> list[int]:
        """Tokenized by transformers, which alone can keep special tokens in users' texts as plain text."""
        with self._lock:
            if expand is None:
                return list(self._apply_template(messages, options, tokenize=True))
            # As its processors do: they mark users' special tokens, render, expand, and only then tokenize.
            marking = {}
            if options.get("sanitize_control_tokens", self.sanitizes):
                tools, variables = options.get("tools"), dict(options.get("variables") or {})
                source = self._wrapped.get_chat_template(options.get("chat_template"), tools)
                [messages], tools, _, variables = self._wrapped._mark_chat_inputs(
                    source, [messages], tools, None, variables, True, False
                )
                options = options | {"tools": tools, "variables": variables, "sanitize_control_tokens": False}
                marking = {"sanitize_control_tokens": True}
            text = expand(self._apply_template(messages, options, tokenize=False))
            return list(self._wrapped(text, add_special_tokens=False, verbose=False, **marking).input_ids)

    def template_for(self, *, tools: bool) -> str:
        """The source of the chat template. A few models keep a second one for conversations with tools."""
        return str(self._wrapped.get_chat_template(tools=[] if tools else None))

    def response_parser(self, template: dict[str, Any], *, prefix: str) -> Any:
        """What `parse_response` runs on. Its events also give the parts' order and their exact texts."""
        return self._wrapped.get_response_parser(template, prefix=prefix)

    def decode(self, token_ids: Sequence[int]) -> str:
        """The text of these ids, special tokens included."""
        with self._lock:
            return str(self._wrapped.decode(list(token_ids)))

    def decode_continuation(self, token_ids: Sequence[int]) -> str:
        """The text that these ids add to an earlier one: SentencePiece drops a text's first space."""
        return self.decode([*self._anchor, *token_ids])[self._anchor_length :]

    def _apply_template(
        self, messages: Sequence[Mapping[str, Any]], options: ChatOptions, *, tokenize: bool
    ) -> Any:
        variables = options.get("variables") or {}
        if reserved := self._reserved_names.intersection(variables):
            raise TextError(f'"{min(reserved)}" cannot be set as a variable of the chat template')
        arguments = {name: value for name, value in options.items() if name != "variables"}
        try:
            return self._wrapped.apply_chat_template(
                messages, tokenize=tokenize, return_dict=False, **arguments, **variables
            )
        except Exception as error:  # a template is a program, and may raise anything
            raise TextError(f"the model's chat template refused the conversation: {error}") from None

    def _token_bytes(self, token_id: int) -> bytes:
        """What a token adds to a text in UTF-8, which may be only part of a character."""
        if token_id >= self.size:  # embedding tables are often padded past the vocabulary
            return b""
        piece: str = self._wrapped.convert_ids_to_tokens(token_id) or ""
        if piece in self.added_ids:
            return piece.encode()
        if self._byte_level and all(character in _BYTES for character in piece):
            return bytes(_BYTES[character] for character in piece)
        if byte := _BYTE_TOKEN.fullmatch(piece):
            return bytes.fromhex(byte[1])
        return self.decode_continuation([token_id]).encode()


def _has_code(files: Mapping[str, bytes]) -> bool:
    return any(name.endswith(".py") for name in files)


def _load(files: Mapping[str, bytes], trust_remote_code: bool) -> Any:
    import transformers  # takes seconds, which a process that never tokenizes should not pay

    # A thread for each core would save no work, and would take those cores from the engine.
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    if _has_code(files) and not trust_remote_code:
        raise ModelError(
            "this model's tokenizer runs its own code; allow that with BATCHYARD_TRUST_REMOTE_CODE"
        )
    with tempfile.TemporaryDirectory() as folder:
        for name, content in files.items():
            path = Path(folder, name)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
        if "tokenizer.json" in files and not _has_code(files):
            # A saved tokenizer.json holds all that the model's own class set up. AutoTokenizer imports torch.
            tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
            _restore_scores(tokenizer.backend_tokenizer, files["tokenizer.json"])
            return tokenizer
        return transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)


def _restore_scores(backend: Any, saved: bytes) -> None:
    """tokenizers may read a score's last digit wrongly, and Unigram then splits `-------` in another way."""
    if isinstance(backend.model, Unigram) and backend.to_str(pretty=True).encode() != saved:
        model = json.loads(saved)["model"]
        pieces = [(piece, score) for piece, score in model["vocab"]]
        backend.model = Unigram(pieces, model["unk_id"], model.get("byte_fallback", False))


def _default_template(templates: str | Mapping[str, str] | None) -> str | None:
    return templates.get("default") if isinstance(templates, Mapping) else templates
