"""A translator for a model's folder with no engine behind it, and results written by hand."""

import functools

import numpy as np
from batchyard.engine.loading.tokenizer_files import saved_files
from batchyard.engine.model_info import ModelInfo
from batchyard.engine.requests import Choice, Generated
from batchyard.translation import Translator, batching, encoding

from .models import CHAT_TEMPLATE, END, EOS, tiny_model

CHAT = "/v1/chat/completions"
HELLO = [{"role": "user", "content": "Hello"}]


def encode(tokenizer, text, pair=None, *, reach=None, special=None):
    reach = reach or encoding.counting_reach(512)
    return batching.run(encoding.encode(tokenizer, text, pair, reach, special), tokenizer.ids)


class Desk:
    """The tiny models' tokenizer, with a template and tokens of the test's choice."""

    def __init__(
        self,
        template=CHAT_TEMPLATE,
        *,
        added=(),
        special=(),
        declared=None,
        kind="generation",
        adds_bos=False,
        **info,
    ):
        from transformers import AutoTokenizer

        self.tokenizer = AutoTokenizer.from_pretrained(tiny_model(adds_bos=adds_bos))
        self.tokenizer.chat_template = template
        self.tokenizer.response_template = declared
        self.tokenizer.add_tokens(list(added))
        self.tokenizer.add_tokens(list(special), special_tokens=True)
        facts = {"max_length": 4096, "vocab_size": len(self.tokenizer), "stop_token_ids": [EOS, END]} | info
        facts.setdefault("template_hash", template and "template")
        self.end = facts["stop_token_ids"][-1]
        info = ModelInfo(kind, "revision", "float32", "packed", **facts)
        self.translator = Translator("tiny", info, saved_files(self.tokenizer), max_n=8)

    def ids(self, text):
        return tuple(self.tokenizer.encode(text, add_special_tokens=False))

    def prepare(self, endpoint=CHAT, **body):
        body = {"messages": HELLO} | body if endpoint == CHAT else body
        return self.translator.prepare(endpoint, body, 7, "owner")

    def request(self, endpoint=CHAT, **body):
        (request,) = self.prepare(endpoint, **body).requests
        return request

    def prompt(self, endpoint=CHAT, **body):
        return self.tokenizer.decode(self.request(endpoint, **body).token_ids)

    def reply(self, text, /, endpoint=CHAT, *, finish_reason="stop", **body):
        """The reply if the model wrote `text`."""
        token_ids = self.ids(text) + ((self.end,) if finish_reason == "stop" else ())
        result = Generated((Choice(token_ids, finish_reason),))
        return self.translator.reply(self.prepare(endpoint, **body), [result]).body

    def allows(self, text, /, endpoint=CHAT, **body):
        """Whether the request's grammar lets the model write `text` and stop."""
        matcher = self._matcher(endpoint, body)
        return matcher.consume_tokens(list(self.ids(text))) and matcher.is_accepting()

    def babble(self, seed, **body):
        """What a model that knows nothing might write under the request's grammar, and why it ended."""
        matcher, chance, token_ids = self._matcher(CHAT, body), np.random.default_rng(seed), []
        pieces = self.tokenizer.convert_ids_to_tokens(range(len(self.tokenizer)))
        weights = np.array([40.0 if set(piece) & set('<>/|"]},') else 1.0 for piece in pieces])
        while len(token_ids) < 600 and not matcher.is_accepting():
            mask = np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little")
            odds = weights * mask[: len(weights)]
            token_ids.append(int(chance.choice(len(odds), p=odds / odds.sum())))
            assert matcher.consume_token(token_ids[-1]), matcher.get_error()
        return self.tokenizer.decode(token_ids), "stop" if matcher.is_accepting() else "length"

    def _matcher(self, endpoint, body):
        from llguidance import LLMatcher

        matcher = LLMatcher(self._vocabulary, self.request(endpoint, **body).sampling.grammar, log_level=0)
        assert not matcher.is_error(), matcher.get_error()
        return matcher

    @functools.cached_property
    def _vocabulary(self):
        from llguidance.hf import from_tokenizer

        return from_tokenizer(self.tokenizer)
