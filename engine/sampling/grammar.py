"""Keeps generated text inside a grammar, with llguidance."""

import functools
import itertools
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from ..kernels.transfers import to_device, upload

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer


class Grammars:
    def __init__(self, tokenizer: Any, vocab_size: int, stop_token_ids: list[int]) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._stop_token_ids = stop_token_ids
        self._compiled = functools.lru_cache(maxsize=32)(self._compile)

    def start(self, grammar: str) -> "LLMatcher":
        """A matcher for one sequence. If the grammar is bad, it is in its error state."""
        return self._compiled(grammar).deep_copy()

    def forced(self, matcher: "LLMatcher") -> int | None:
        """The next token, if the mask would hold no other."""
        tokens = matcher.compute_ff_tokens()
        return tokens[0] if tokens and tokens[0] < self._vocab_size else None

    def masks(
        self, matchers: list["LLMatcher | None"], device: torch.device
    ) -> tuple[Tensor, Tensor] | tuple[None, None]:
        """The tokens that may come next, as `Adjusting` has them."""
        if not (bound := [matcher for matcher in matchers if matcher]):
            return None, None
        octets = -(-self._vocabulary.vocab_size // 32) * 4
        masks = torch.empty(len(bound), octets, dtype=torch.uint8, pin_memory=device.type == "cuda")
        for matcher, address in zip(bound, itertools.count(masks.data_ptr(), octets)):
            matcher.unsafe_compute_mask_ptr(address, octets)
        numbers = itertools.count()
        row_masks = [next(numbers) if matcher else -1 for matcher in matchers]
        return to_device(masks, device), upload(row_masks, np.int32, device)

    def _compile(self, grammar: str) -> "LLMatcher":
        from llguidance import LLMatcher

        return LLMatcher(self._vocabulary, grammar, log_level=0)

    @functools.cached_property
    def _vocabulary(self) -> "LLTokenizer":
        from llguidance.hf import from_tokenizer

        size = max(self._vocab_size, len(self._tokenizer))
        return from_tokenizer(self._tokenizer, n_vocab=size, eos_token=self._stop_token_ids or None)
