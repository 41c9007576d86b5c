"""A model's tokenizer, rebuilt from its saved files. It needs no hub, no weights and as a rule no torch."""

import copy
import functools
import inspect
import re
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Required, TypedDict, Unpack

from ..engine.model_info import ModelError

_LEAST_END_CHARACTERS = 2**15
_SEAM_TOKENS = 1000  # where a text is broken, the nearest tokens may differ from the whole text's
_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")
# A byte-level vocabulary spells a visible Latin-1 byte as itself, and the others as U+0100 and up.
_VISIBLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTES = {chr(byte): byte for byte in _VISIBLE} | {
    chr(0x100 + rank): byte for rank, byte in enumerate(sorted(set(range(0x100)) - set(_VISIBLE)))
}


class TextError(ValueError):
    """This text or conversation cannot be turned into tokens."""


@dataclass(frozen=True, slots=True)
class Encoded:
    token_ids: Sequence[int]
    token_type_ids: Sequence[int] | None = None  # only for a sentence pair
    unread_tokens: int = 0  # an estimate for the middle of a huge text, which token_ids leaves out

    @property
    def count(self) -> int:
        return len(self.token_ids) + self.unread_tokens


class ChatOptions(TypedDict, total=False):
    add_generation_prompt: Required[bool]
    continue_final_message: bool
    tools: Sequence[Mapping[str, Any]] | None
    variables: Mapping[str, Any] | None


class Tokenizer:
    """Gives the ids that `AutoTokenizer` gives. Only `encode_cut` is unsafe beside other threads.

    Tokenizing a text takes 200 times its size in memory. Of one far past `max_length`, it reads the ends.
    """

    def __init__(
        self, files: Mapping[str, bytes], max_length: int, *, trust_remote_code: bool = False
    ) -> None:
        self._max_length = max_length
        self._wrapped = wrapped = _load(files, trust_remote_code)
        self._backend = wrapped.backend_tokenizer if wrapped.is_fast and not _has_code(files) else None
        self._clear_limits()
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
        self._anchor = list(self.encode("a", add_special_tokens=False).token_ids)
        self._anchor_length = len(self.decode(self._anchor))
        self._byte_level = self._backend is not None and "ByteLevel" in repr(self._backend.decoder)
        self._reserved_names = set(inspect.signature(wrapped.apply_chat_template).parameters) - {"documents"}
        self.token_bytes = functools.cache(self._token_bytes)

    def within(self, max_length: int) -> "Tokenizer":
        """The same tokenizer, for a model of another length."""
        other = copy.copy(self)
        other._max_length = max_length
        return other

    def encode(
        self, text: str, pair: str | None = None, *, add_special_tokens: bool | None = None
    ) -> Encoded:
        """By default, text that already begins with BOS is taken to be rendered, and gets nothing added."""
        _check_unicode(text, pair or "")
        return self._encode(text, pair, self._wants_special_tokens(text, add_special_tokens))

    def encode_cut(
        self, text: str, pair: str | None, *, add_special_tokens: bool | None, length: int, side: str
    ) -> Encoded:
        """Like `encode`, cut to `length`. Added special tokens stay; a pair's longer text is cut first."""
        special = self._wants_special_tokens(text, add_special_tokens)
        self._wrapped.truncation_side = side
        try:
            return self._encode(text, pair, special, truncation=True, max_length=length)
        finally:
            self._clear_limits()

    def render_chat(self, messages: Sequence[Mapping[str, Any]], **options: Unpack[ChatOptions]) -> str:
        return str(self._apply_template(messages, options, tokenize=False))

    def encode_chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        *,
        add_special_tokens: bool = False,
        **options: Unpack[ChatOptions],
    ) -> tuple[str, Encoded]:
        """The rendered conversation, and its ids."""
        text = self.render_chat(messages, **options)
        encoded = self.encode(text, add_special_tokens=add_special_tokens)
        if getattr(self._wrapped, "sanitize_control_tokens", False) and not add_special_tokens:
            if encoded.unread_tokens:  # only the template can tell users' text from its own, and it reads all
                raise TextError(
                    f"the conversation has {len(text):,} characters, far more than the model takes"
                )
            return text, Encoded(self._apply_template(messages, options, tokenize=True))
        return text, encoded

    def template_for(self, *, tools: bool) -> str:
        """The source of the chat template. A few models keep a second one for conversations with tools."""
        return str(self._wrapped.get_chat_template(tools=[] if tools else None))

    def response_parser(self, template: dict[str, Any], *, prefix: str) -> Any:
        """What `parse_response` runs on. Its events also give the parts' order and their exact texts."""
        return self._wrapped.get_response_parser(template, prefix=prefix)

    def decode(self, token_ids: Sequence[int]) -> str:
        """The text of these ids, special tokens included."""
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

    def _wants_special_tokens(self, text: str, choice: bool | None) -> bool:
        if choice is not None:
            return choice
        return not (self.bos_token and text.startswith(self.bos_token))

    def _encode(self, text: str, pair: str | None, special: bool, **cut: Any) -> Encoded:
        text, unread = self._ends(text)
        if pair is None:
            return Encoded(self._ids(text, special, **cut), None, unread)
        pair, unread_of_pair = self._ends(pair)
        # As a batch of one, which is how sentence-transformers calls it: alone, an empty `pair` is no pair.
        batch = self._wrapped(
            [text], [pair], add_special_tokens=special, return_token_type_ids=True, verbose=False, **cut
        )
        return Encoded(batch["input_ids"][0], batch["token_type_ids"][0], unread + unread_of_pair)

    def _ids(self, text: str, special: bool, **cut: Any) -> list[int]:
        if self._backend and not cut:  # transformers' wrapper would double the time
            return list(self._backend.encode(text, add_special_tokens=special).ids)
        return list(self._wrapped(text, add_special_tokens=special, verbose=False, **cut)["input_ids"])

    def _ends(self, text: str) -> tuple[str, int]:
        """The text less any middle that no cut could keep, and about how many tokens that middle has."""
        size = max(_LEAST_END_CHARACTERS, 8 * self._max_length)
        while len(text) > 4 * size:
            ends = text[:size], text[-size:]
            counts = [len(self._ids(end, special=False)) for end in ends]
            if min(counts) > self._max_length + _SEAM_TOKENS:
                return "".join(ends), sum(counts) * (len(text) - 2 * size) // (2 * size)
            size *= 2
        return text, 0

    def _clear_limits(self) -> None:
        """A tokenizer.json may have padding and truncation switched on, and transformers leaves them on."""
        if self._backend:
            self._backend.no_padding()
            self._backend.no_truncation()


def _has_code(files: Mapping[str, bytes]) -> bool:
    return any(name.endswith(".py") for name in files)


def _load(files: Mapping[str, bytes], trust_remote_code: bool) -> Any:
    import transformers  # takes seconds, which a process that never tokenizes should not pay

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
            return transformers.PreTrainedTokenizerFast.from_pretrained(folder)
        return transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)


def _default_template(templates: str | Mapping[str, str] | None) -> str | None:
    return templates.get("default") if isinstance(templates, Mapping) else templates


def _check_unicode(*texts: str) -> None:
    try:
        for text in texts:
            text.encode()
    except UnicodeEncodeError as error:
        half = ascii(error.object[error.start])[1:-1]
        raise TextError(f"the text holds half of a surrogate pair, {half}; mend or remove it") from None
