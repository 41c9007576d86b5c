"""Finds the form in which a chat template takes a conversation whole, by trying it on marked copies.

A template passes over whatever it does not know, without a word. So it is tried once for each outline of
conversation, and a row is refused if no form brings all its texts, tools, calls and results into the prompt.
"""

import functools
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import jinja2

from ..protocol.bodies.messages import FunctionTool, Message
from ..protocol.errors import RequestError
from .outlines import Entry, Marked
from .reply_formats import ReplyFormat
from .rewrites import REWRITES
from .tokenizer import TextError, Tokenizer
from .turns import Form

_USER, _CALL, _RESULT = Entry("user"), Entry("assistant", texts=0, calls=1), Entry("tool")
# For each role, what goes before and after one of its messages in the shortest ordinary conversation.
_SETTINGS = {
    "user": ((), ()),
    "system": ((), (_USER,)),
    "assistant": ((_USER,), (_USER,)),
    "tool": ((_USER, _CALL), ()),
}
# A template that expects text prints a list of parts as data, and a call's arguments in Python's notation.
_PRINTED_PARTS = re.compile(r"""["']text\\?["']: ?\\?["']\d""")
_PRINTED_ARGUMENTS = "{'key': '"
_MAX_VARIABLE_CHARACTERS = 200  # longer ones are data, not switches, and stay out of the trials


@dataclass(frozen=True, slots=True)
class Fit:
    form: Form
    lost: tuple[str, ...] = ()  # the places of what must not be lost
    drops_names: bool = False


class ChatTemplate:
    """A few models keep a second template for conversations `with_tools`."""

    def __init__(self, tokenizer: Tokenizer, *, with_tools: bool) -> None:
        self._tokenizer = tokenizer
        self._described = (True,) * with_tools
        self.source = tokenizer.template_for(tools=with_tools)
        self.variables = _variables(self.source)
        self._fit = functools.lru_cache(maxsize=1024)(self._find_fit)

    @functools.cached_property
    def form(self) -> Form:
        """What holds for every conversation."""
        form = Form(knows_developer="developer" in self.source)
        for role in ("user", "system", "assistant"):
            form = self._with_content_of(role, form)
        if self._described:
            places = [replace(form, tools_in=at) for at in ("variable", "system message", "first text")]
            form = self._first_to_show("tools", places, [_USER], self._described)
            options = [form, replace(form, needs_descriptions=True)]
            form = self._first_to_show("tools", options, [_USER], [False])
        options = [form, replace(form, arguments_as_text=True)]
        form = self._first_to_show("messages[1]", options, [_USER, _CALL, _RESULT], self._described)
        return self._with_content_of("tool", form)

    @functools.cached_property
    def reply_format(self) -> ReplyFormat:
        return ReplyFormat(self._tokenizer, self.source)

    def fit(
        self,
        messages: Sequence[Message],
        tools: Sequence[FunctionTool],
        variables: Mapping[str, Any],
        *,
        add_generation_prompt: bool,
    ) -> Fit:
        switches = {
            name: value for name, value in variables.items() if len(repr(value)) <= _MAX_VARIABLE_CHARACTERS
        }
        described = tuple(tool.function.description is not None for tool in tools)
        outline = tuple(map(Entry.of, messages))
        fit = self._fit(outline, described, json.dumps(switches), add_generation_prompt)
        if fit.lost:
            place = fit.lost[0]
            index = re.match(r"messages\[(\d+)", place)
            whose = f", of a message with the role {messages[int(index[1])].role}" if index else ""
            message = (
                f'the model\'s chat template would leave out "{place}"{whose}; '
                "move or remove it, or serve the model with another --chat-template"
            )
            raise RequestError(message, code="invalid_value", param=place)
        return fit

    def _find_fit(
        self, outline: Sequence[Entry], described: Sequence[bool], switches: str, add_generation_prompt: bool
    ) -> Fit:
        marked = Marked(outline, described)
        options = {"variables": json.loads(switches), "add_generation_prompt": add_generation_prompt}
        nearest = None
        for form in self._forms_for(marked.messages):
            if (prompt := self._render(form, marked, **options)) is None:
                if not form.rewrites:  # if no form suits it, the template says why itself
                    nearest = Fit(form)
                continue
            missing = marked.missing_from(prompt)
            lost = tuple(place for place in missing if not place.endswith(".name"))
            if not lost:
                return Fit(form, drops_names=bool(missing))
            if nearest is None or len(lost) < len(nearest.lost):
                nearest = Fit(form, lost)
        assert nearest
        return nearest

    def _forms_for(self, messages: Sequence[Message]) -> Iterator[Form]:
        """With every choice of the rewrites that change these messages, the mildest first."""
        yield self.form
        useful = [rewrite for rewrite in REWRITES if list(rewrite(messages)) != messages]
        for choice in range(1, 2 ** len(useful)):
            yield replace(self.form, rewrites=tuple(r for at, r in enumerate(useful) if choice >> at & 1))

    def _with_content_of(self, role: str, form: Form) -> Form:
        before, after = _SETTINGS[role]
        place = f"messages[{len(before)}]"
        options = [form, replace(form, only_parts=form.only_parts | {role})]
        form = self._first_to_show(place, options, [*before, Entry(role), *after], self._described)
        joined = replace(form, only_text=form.only_text | {role})
        parts = [*before, Entry(role, texts=2, has_parts=True), *after]
        return form if self._shows(place, form, Marked(parts, self._described)) else joined

    def _first_to_show(
        self, place: str, forms: Sequence[Form], outline: Sequence[Entry], described: Sequence[bool]
    ) -> Form:
        marked = Marked(outline, described)
        return next((form for form in forms if self._shows(place, form, marked)), forms[0])

    def _shows(self, place: str, form: Form, marked: Marked) -> bool:
        prompt = self._render(form, marked, add_generation_prompt=True)
        if prompt is None or any(lost.startswith(place) for lost in marked.missing_from(prompt)):
            return False
        tried_calls = marked.messages[-1].role == "tool" and place == "messages[1]"
        return _PRINTED_ARGUMENTS not in prompt if tried_calls else not _PRINTED_PARTS.search(prompt)

    def _render(self, form: Form, marked: Marked, **options: Any) -> str | None:
        turns, tools = form.apply(marked.messages, marked.tools)
        try:
            return self._tokenizer.render_chat(turns, tools=tools, **options)
        except TextError:
            return None


def _variables(source: str) -> frozenset[str]:
    """The names in a template's code, less attributes. Its comments and its text do not count."""
    try:
        tokens = [token for token in jinja2.Environment().lex(source) if token[1] != "whitespace"]
    except jinja2.TemplateSyntaxError as error:
        raise TextError(f"the model's chat template is not valid Jinja: {error}") from None
    pairs = pairwise(tokens)
    return frozenset(word for (_, _, before), (_, kind, word) in pairs if kind == "name" and before != ".")
