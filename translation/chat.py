"""/v1/chat/completions: a conversation through the model's template, and the assistant's next message."""

import bisect
import json
from collections.abc import Sequence
from dataclasses import dataclass

from ..engine.requests import Choice, Generated, Request
from ..protocol.bodies.generation import ChatBody
from ..protocol.bodies.replies import ChatChoice, ChatCompletion, FinishReason, ReplyMessage, ReplyToolCall
from ..protocol.warnings import Remark
from . import answers, conversations, grammars, images, prompts, remarks
from .batching import Tokenizing
from .logprobs import chat_logprobs
from .records import Origin, Prepared, Prompt, Reply, ServedModel, Usage, derived_id, generation_fields
from .replies import Call, Parts, Reader
from .sampling import sampling_for


def prepare(model: ServedModel, body: ChatBody, origin: Origin) -> Tokenizing[Prepared]:
    continues, reach = body.continue_final_message, prompts.reach(model, body)
    seen = yield from model.see([image.url for each in body.messages for image in each.images], origin.scope)
    rendered = yield from conversations.render_request(
        model, body, reach=reach, add_generation_prompt=not continues, seen=seen
    )
    max_tokens = body.max_completion_tokens or body.max_tokens
    prompt = prompts.from_ids(model, body, rendered.encoded, max_tokens)
    images.check_whole(model.info, prompt.token_ids, seen.pictures)
    reply_format = conversations.chat_template(model, tools=bool(body.tools)).reply_format
    start = reply_format.start(rendered.text, body.messages[-1].text if continues else None)
    functions = {tool.function.name: tool.function for tool in body.callable_tools}
    hold = grammars.for_chat(model.tokenizer, body, reply_format, start)
    sampling = sampling_for(
        model,
        body,
        prompt,
        seed=origin.seed,
        max_tokens=max_tokens,
        logprobs=(body.top_logprobs or 0) if body.logprobs else None,
        grammar=hold.grammar,
        asides=reply_format.asides(start, calls=bool(functions)) if body.stop else (),
    )
    reader = Reader(model.tokenizer, reply_format, start, sampling, functions, continues)
    request = Request(prompt.token_ids, sampling, scope=origin.scope, images=seen.pictures)
    chat = _Chat(model, body, prompt, reader, hold, origin, origin.reply_id("chatcmpl-", [request]))
    noticed = [*remarks.on_inputs([prompt]), *rendered.remarks, *seen.remarks]
    if body.reasoning_effort == "none" and (start.thinking or reply_format.is_harmony):
        noticed.append(Remark("effort_unused", "`reasoning_effort` is none, but this model always reasons"))
    return Prepared((request,), chat.reply, tuple(noticed))


@dataclass(frozen=True, slots=True)
class _Chat:
    """What reading the answer needs to know of the question."""

    model: ServedModel
    body: ChatBody
    prompt: Prompt
    reader: Reader
    hold: grammars.Hold
    origin: Origin
    id: str

    def reply(self, results: Sequence[Generated]) -> Reply:
        read = [(choice, self.reader.read(choice)) for choice in results[0].choices]
        usage = Usage.of([self.prompt], results, sum(self._reasoning_tokens(*pair) for pair in read))
        reply: ChatCompletion = {
            "object": "chat.completion",
            "choices": [self._choice(index, *pair) for index, pair in enumerate(read)],
            **generation_fields(self.model, self.origin, self.id, usage),
        }
        left_out = (
            Remark("reply_part_unused", f"the reply has a part `{name}`, for which a message has no place")
            for _, parts in read
            for name in parts.others
        )
        return Reply(dict(reply), usage, tuple(left_out))

    def _choice(self, index: int, choice: Choice, parts: Parts) -> ChatChoice:
        finish_reason: FinishReason = "stop" if parts.stopped else choice.finish_reason
        if finish_reason == "stop":
            self.hold.check(parts.content, parts.calls, stopped=parts.stopped)
        message: ReplyMessage = {"role": "assistant", "content": parts.content, "refusal": None}
        if parts.reasoning:
            message["reasoning_content"] = parts.reasoning
        if calls := parts.calls if self.body.parallel_tool_calls else parts.calls[:1]:
            message["content"] = parts.content or None
            message["tool_calls"] = [self._call(call, index, place) for place, call in enumerate(calls)]
            finish_reason = "tool_calls" if finish_reason == "stop" else finish_reason
        read: ChatChoice = {
            "index": index,
            "message": message,
            "logprobs": None,
            "finish_reason": finish_reason,
            **self.prompt.truncation,
        }
        if choice.logprobs is not None:
            token_ids = answers.spoken_ids(self.reader.sampling, choice)
            content = chat_logprobs(self.model.tokenizer, token_ids, choice.logprobs[: len(token_ids)])
            read["logprobs"] = {"content": content, "refusal": None}
        return read

    def _call(self, call: Call, choice: int, place: int) -> ReplyToolCall:
        call_id = derived_id("call_", self.id, choice, place)
        call_id = call_id[-9:] if self.reader.format.family.short_call_ids else call_id
        written = json.dumps(call.arguments, ensure_ascii=False)
        return {"id": call_id, "type": "function", "function": {"name": call.name, "arguments": written}}

    def _reasoning_tokens(self, choice: Choice, parts: Parts) -> int:
        """Those up to the end of the reasoning, its closing mark included."""
        if not parts.thinks:
            return 0
        decode, token_ids = self.model.tokenizer.decode, choice.token_ids
        whole = decode(token_ids)
        end = whole.find(parts.reasoning) + len(parts.reasoning) if parts.reasoning in whole else 0
        closers = [marks.closer for marks in self.reader.format.thinking]
        ends = [at + len(closer) for closer in closers if (at := whole.find(closer, end)) >= 0]
        if not ends and not (parts.content or parts.calls):
            return len(token_ids)
        spent = whole[: min(ends, default=end)]
        return bisect.bisect_left(
            range(len(token_ids)), True, key=lambda count: decode(token_ids[:count]).startswith(spent)
        )
