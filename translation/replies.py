"""A chat model's reply with its reasoning, its answer and its calls apart, read by transformers' parser."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..engine.requests import Choice, Sampling
from ..engine.scheduling.stops import names_a_mark
from ..protocol.bodies.messages import Function
from . import answers, schemas
from .reply_formats import ReplyFormat, Start
from .response_templates import Fields, has_untyped_arguments, kind_of, useful_for
from .tokenizer import Tokenizer


class Call(NamedTuple):
    name: str
    arguments: dict[str, Any]


@dataclass(slots=True)
class Parts:
    content: str = ""
    reasoning: str = ""
    thinks: bool = False  # it has a place for reasoning, if only an empty one
    calls: list[Call] = field(default_factory=list)
    stopped: bool = False  # a stop text cut it
    others: list[str] = field(default_factory=list)  # names of the parts that a message has no place for


@dataclass(slots=True)
class _Region:
    name: str
    text: str = ""
    value: Any = None


@dataclass(frozen=True, slots=True)
class Reader:
    """Reads the replies to one request."""

    tokenizer: Tokenizer
    format: ReplyFormat
    start: Start
    sampling: Sampling
    functions: Mapping[str, Function]  # those that may be called
    continues: bool

    def read(self, choice: Choice) -> Parts:
        """Unless every call is whole and to a known function, they all stay text."""
        if self.functions:
            for declared in (True, False) if self.format.declared else (False,):
                if (parts := self._read(choice, declared=declared, calls=True)) and parts.calls:
                    return parts
        theirs = self._read(choice, declared=True, calls=False) if self.format.declared else None
        if theirs and theirs.content:
            return theirs
        # A checkpoint's template may discard what stands outside the marks that it knows.
        ours = self._read(choice, declared=False, calls=False)
        assert ours
        is_sound = theirs is None or bool(ours.reasoning) or not (theirs.reasoning or theirs.others)
        return ours if theirs is None or (ours.content and is_sound) else theirs

    def _read(self, choice: Choice, *, declared: bool, calls: bool) -> Parts | None:
        marks = self.format.marks(calls=bool(self.functions))
        shown = self.tokenizer.special_tokens.values() if declared else marks
        text = answers.text_of(self.tokenizer, self.sampling, choice, continues=self.continues, marks=shown)
        whole_stops = [stop for stop in self.sampling.stop if names_a_mark(stop, self.sampling.asides)]
        text, stopped = answers.cut(text, whole_stops)
        fields = self.format.declared_fields if declared else self.format.fields
        fields = {name: spec for name, spec in fields.items() if calls or kind_of(name) != "calls"}
        try:
            if declared or calls or self.start.thinking or any(mark.rstrip() in text for mark in marks):
                regions = self._regions(text, fields, declared=declared)
            else:  # most replies have no marks, and are spared the parser
                regions = [_Region("content", text)]
            last = regions[-1] if regions else _Region("")
            unclosed = has_untyped_arguments(fields.get(last.name, {})) and text.endswith(last.text)
            # Only a checkpoint's template may close a call with the token that ends the reply.
            if unclosed and not (declared and choice.finish_reason == "stop"):
                return None
            parts = self._collect(regions, fields)
        except (ValueError, KeyError, RecursionError):
            return None
        specials = self.tokenizer.special_tokens
        for token in {specials[token_id] for token_id in specials.keys() & choice.token_ids} - marks:
            parts.content, parts.reasoning = (t.replace(token, "") for t in (parts.content, parts.reasoning))
        if parts.calls or (declared and not self.continues):
            parts.content = parts.content.strip()
        parts.reasoning, parts.stopped = parts.reasoning.strip(), parts.stopped or stopped
        return parts

    def _regions(self, text: str, fields: Fields, *, declared: bool) -> list[_Region]:
        if opened := self.start.thinking:  # some models write the opener again
            text = text.lstrip().removeprefix(opened.opener)
        if declared:
            template, prefix = {**(self.format.declared or {}), "fields": fields}, self.start.prefix
        else:
            template, prefix = {"start_anchor": "\0", "fields": useful_for(text, fields)}, ""
            text = opened.opener + text if opened else text
        parser = self.tokenizer.response_parser(template, prefix=prefix)
        regions: list[_Region] = []
        for event in [*parser.feed(text), *parser.finalize()[1]]:
            if event["type"] == "region_open" or not regions:  # the prompt may have opened the first
                regions.append(_Region(event["field"]))
            regions[-1].text += event.get("text", "")
            regions[-1].value = event.get("value")
        return regions

    def _collect(self, regions: Sequence[_Region], fields: Fields) -> Parts:
        parts, thoughts, texts = Parts(), [], []
        skips_space = self.start.skips_space
        for region in regions:
            match kind_of(region.name):
                case "content" if region.text.strip() or region is regions[-1]:
                    text = region.text.lstrip() if skips_space else region.text
                    text, parts.stopped = answers.cut(text, self.sampling.stop)
                    texts.append(text)
                    if parts.stopped:
                        break
                case "reasoning":
                    thoughts.append(region.text.strip())
                case "calls":
                    parts.calls += self._calls(region.value, has_untyped_arguments(fields[region.name]))
                case "other":
                    parts.others.append(region.name.partition("_")[2])
            skips_space = skips_space or kind_of(region.name) != "content"
        parts.content = ("\n" if self.format.is_harmony else "").join(texts)
        parts.reasoning, parts.thinks = "\n".join(thoughts), bool(thoughts)
        return parts

    def _calls(self, value: Any, untyped: bool) -> Iterator[Call]:
        value = json.loads(value) if isinstance(value, str) else value
        for item in value if isinstance(value, list) else [value]:
            call = item.get("function", item) if isinstance(item, dict) else None
            if not isinstance(call, dict) or not isinstance(call.get("name"), str):
                raise ValueError("not a call")
            function, arguments = self.functions[call["name"]], call.get("arguments", call.get("parameters"))
            arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
            if not isinstance(arguments, dict):
                raise ValueError("not a call's arguments")
            yield Call(
                function.name, schemas.typed(arguments, function.parameters or {}) if untyped else arguments
            )
