"""A decision's prompts, token for token as `pipeline("decision")` writes them."""

import functools
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, fields
from typing import Any

from ..engine.model_info import ModelInfo
from ..engine.pictures import Picture
from ..protocol.bodies.messages import Message
from ..protocol.errors import RequestError
from .assets import Assets
from .chat_templates import ChatTemplate
from .encoding import check_unicode
from .tokenizer import Tokenizer

Question = Any  # transformers', which makes an answer of its options' probabilities
_VARIABLES = {"enable_thinking": False}


@dataclass(frozen=True, slots=True)
class Asked:
    """A prompt, and for each of its questions the number of tokens after which the answer is read."""

    token_ids: tuple[int, ...]
    marks: list[tuple[Question, int]]
    pictures: tuple[Picture, ...] = ()


class DecisionPrompts:
    def __init__(self, name: str, info: ModelInfo, tokenizer: Tokenizer) -> None:
        check_model(name, info)
        try:  # late, since it takes seconds and brings torch with it
            from transformers import decision
            from transformers.decision.template_utils import MARK, SPLIT
        except ImportError:
            message = "decisions need `transformers.decision`; upgrade transformers where the service runs"
            raise RequestError(message, code="unsupported_model", param="model") from None
        from transformers.utils import chat_template_utils

        self._decision, self._sentinels = decision, (MARK, SPLIT)
        self._config = config = _config(name, info.decision or {}, decision.DecisionConfig)
        self._usual = chat_template_utils._compile_jinja_template(decision.DECISION_PROMPT)
        self._reads = chat_template_utils._get_template_variables(config.chat_template)
        self._chat = None if config.chat_template else ChatTemplate(tokenizer, with_tools=False)
        self._tokenizer = tokenizer.with_special_tokens(self._sentinels)
        self._mark, self._split = (self._tokenizer.added_ids[token] for token in self._sentinels)
        self._label_ids = functools.cache(self._find_label_ids)
        self._parsed = functools.lru_cache(maxsize=64)(self._parse)

    def questions(self, given: Mapping[str, Any]) -> list[Question]:
        return self._parsed(self._as_text(given))

    def labels(self, question: Question) -> tuple[int, ...]:
        return self._label_ids(tuple(question.labels))

    def temperature(self, question: Question) -> float:
        return float(self._config.temperature.get(question.type, 1.0))

    def write(
        self, state: Any, questions: Sequence[Question], assets: Assets | None = None
    ) -> Iterator[Asked]:
        """A prompt for each question, or one for all if the model's template takes them together."""
        state = json.loads(self._as_text(state))
        for group in [questions] if "questions" in self._reads else [[each] for each in questions]:
            token_ids: list[int] = []
            marks = []
            shown: list[Picture] = []
            for token_id in self._token_ids(state, group, assets, shown):
                if token_id == self._mark:
                    marks.append(len(token_ids))
                elif token_id != self._split:
                    token_ids.append(token_id)
            marks = marks or [len(token_ids)]
            if len(marks) < len(group) or not marks[0]:
                message = "the model's decision template does not mark a place to answer for each question"
                raise RequestError(message, code="unsupported_model", param="model")
            yield Asked(tuple(token_ids), list(zip(group, marks, strict=False)), tuple(shown))

    def _token_ids(
        self, state: Any, group: Sequence[Question], assets: Assets | None, shown: list[Picture]
    ) -> list[int]:
        turns: Sequence[Mapping[str, Any]] = [{"role": "user", "content": ""}]
        variables: dict[str, Any] = dict(_VARIABLES)
        if self._chat:
            text = self._usual.render(state=state, question=group[0])
            messages = [Message(role="user", content=text)]
            fit = self._chat.fit(messages, (), _VARIABLES, add_generation_prompt=True)
            turns, _ = fit.form.apply(messages, ())
            if assets:
                turns = [{"role": "user", "content": assets.parts_of(text, shown)}]
        else:
            inputs = {"state": state, "question": asdict(group[0]), "questions": [*map(asdict, group)]}
            read = {name: value for name, value in inputs.items() if name in self._reads}
            variables |= assets.placed_in(read, shown) if assets else read
        return self._tokenizer.chat_ids(
            turns,
            assets.expanding(shown) if assets and shown else None,
            add_generation_prompt=True,
            variables=variables,
            chat_template=self._config.chat_template,
            sanitize_control_tokens=self._config.sanitize_control_tokens,
        )

    def _as_text(self, value: Any) -> str:
        """As JSON. Where a template does not keep users' text apart from its own, no mark may stay in it."""
        check_unicode(text := json.dumps(value, ensure_ascii=False))
        while not self._config.sanitize_control_tokens and any(each in text for each in self._sentinels):
            text = text.replace(self._sentinels[0], "").replace(self._sentinels[1], "")
        return text

    def _parse(self, questions: str) -> list[Question]:
        try:
            return self._decision.parse_questions(json.loads(questions), self._config)
        except ValueError as error:
            raise RequestError(str(error), code="invalid_value", param="questions") from None

    def _find_label_ids(self, labels: tuple[str, ...]) -> tuple[int, ...]:
        ids = [self._tokenizer.single_id(label) for label in labels]
        if None in ids or len(set(ids)) < len(ids):
            message = (
                f"the labels {', '.join(labels)} are not distinct single tokens of this model; "
                "name others as `labels` in its decision.json"
            )
            raise RequestError(message, code="unsupported_model", param="questions")
        return tuple(each for each in ids if each is not None)


def check_model(name: str, info: ModelInfo) -> None:
    """What can be refused without its tokenizer or transformers."""
    settings = info.decision or {}
    if info.encoder_decoder:
        raise _unsupported(name, "is an encoder-decoder, and a decision needs a chat model")
    if head := settings.get("head"):
        raise _unsupported(name, f"decides with a head of its own ({head}), which batchyard cannot apply")
    if settings.get("adapter"):
        raise _unsupported(name, "decides with the `adapter` of its decision.json; merge that into the model")
    if info.template_hash is None and not settings.get("chat_template"):
        message = f'"{name}" has no chat template, which a decision needs; serve it with --chat-template'
        raise RequestError(message, code="no_chat_template", param="model")


def _unsupported(name: str, reason: str) -> RequestError:
    return RequestError(f'"{name}" {reason}', code="unsupported_model", param="model")


def _config(name: str, settings: Mapping[str, Any], config_type: Any) -> Any:
    known = {field.name for field in fields(config_type)}  # transformers passes over the others too
    try:
        config = config_type(**{key: value for key, value in settings.items() if key in known})
    except Exception as error:  # huggingface_hub's own kinds
        raise _unsupported(name, f"has a decision.json that cannot be used: {error}") from None
    if not all(temperature > 0 for temperature in config.temperature.values()):
        raise _unsupported(name, "has a `temperature` in its decision.json that is not above 0")
    return config
