"""How each family of models marks its reasoning and writes its calls."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True, slots=True)
class Thinking:
    """The marks that a model puts around its reasoning."""

    opener: str
    closer: str
    anywhere: bool = False  # otherwise only at the start: later, the model is merely quoting the mark


@dataclass(frozen=True, slots=True)
class Tags:
    """Arguments as a run of tagged values, in which a string has no quotes."""

    key: str  # with KEY in it
    opener: str
    closer: str


@dataclass(frozen=True, slots=True)
class CallStyle:
    """A call as the model writes it: opener, one of the heads, arguments, tail, closer."""

    opener: str = "<tool_call>"
    closer: str = "</tool_call>"
    heads: tuple[str, ...] = ('{"name": "NAME", "arguments": ',)
    tail: str = "}"
    arguments: Literal["json", "gemma"] | Tags = "json"
    spaced: bool = True  # white space may stand inside the opener and the closer
    listed: bool = False  # one opener, then a JSON list of all the calls


@dataclass(frozen=True, slots=True)
class Family:
    signs: tuple[str, ...]  # the model's templates hold all of these
    calls: CallStyle = CallStyle()
    thinking: Thinking | None = None  # beside the common marks
    starts_on_new_line: bool = False
    short_call_ids: bool = False  # when a call comes back in a later turn, its id must have nine characters


COMMON_THINKING = (Thinking("<think>", "</think>"), Thinking("[THINK]", "[/THINK]"))
GEMMA_QUOTE = '<|"|>'

# gpt-oss writes a run of messages, each with a header that names its channel.
HARMONY = Family(
    ("<|channel|>", "<|message|>"),
    CallStyle(
        opener="",
        closer="",
        heads=tuple(
            f"{address}{kind}<|message|>"
            for address in (
                "<|channel|>commentary to=functions.NAME",
                " to=functions.NAME<|channel|>commentary",
            )
            for kind in ("", " json", " <|constrain|>json", "<|constrain|>json")
        ),
        tail="",
    ),
    Thinking("<|channel|>analysis<|message|>", "<|end|>", anywhere=True),
)
HARMONY_NEXT_MESSAGE = "<|start|>assistant"
HARMONY_ANSWER_HEADERS = ("<|channel|>final<|message|>", "<|channel|>final <|constrain|>json<|message|>")

_GEMMA_CALLS = CallStyle("<|tool_call>", "<tool_call|>", ("call:NAME",), "", "gemma", spaced=False)
_GEMMA_THINKING = Thinking("<|channel>thought\n", "<channel|>", anywhere=True)
_GLM_TAGS = Tags("<arg_key>KEY</arg_key>", "<arg_value>", "</arg_value>")
_QWEN_TAGS = Tags("<parameter=KEY>\n", "", "\n</parameter>")
_HERMES = Family(("<tool_call>",))  # also Qwen 2.5 and 3, SmolLM3, and any template that knows no tools

_FAMILIES = (
    HARMONY,
    *(Family((sign,), _GEMMA_CALLS, _GEMMA_THINKING) for sign in ("<|turn>", "<|channel>", "<|tool_call>")),
    Family(("<arg_key>",), CallStyle(heads=("NAME",), tail="", arguments=_GLM_TAGS), starts_on_new_line=True),
    Family(  # Qwen3.5, Qwen3-Coder, Nemotron 3
        ("<function=", "<parameter="),
        CallStyle(heads=("<function=NAME>",), tail="</function>", arguments=_QWEN_TAGS),
    ),
    Family(
        ("[TOOL_CALLS]", "[ARGS]"), CallStyle("[TOOL_CALLS]", "", ("NAME[ARGS]",), ""), short_call_ids=True
    ),
    Family(("[TOOL_CALLS]",), CallStyle("[TOOL_CALLS]", "", listed=True), short_call_ids=True),
    _HERMES,
    Family(('"parameters"',), CallStyle("", "", ('{"name": "NAME", "parameters": ',))),  # Llama 3
)


def family_of(*templates: str) -> Family:
    """By the first of a model's templates that has a family's signs."""
    known = (f for text in templates for f in _FAMILIES if all(sign in text for sign in f.signs))
    return next(known, _HERMES)
