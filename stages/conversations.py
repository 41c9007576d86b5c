"""A row with each of its answers as a conversation, in the form that TRL and OpenAI's fine-tuning read."""

from collections.abc import Mapping
from typing import Any

from ..protocol.bodies.responses import ResponsesBody
from ..rows.answers import answers_in
from ..rows.images import part_of, urls_in
from ..rows.layouts.turns import is_conversation
from ..rows.parsing import ParsedRow
from ..translation.responses import as_chat

PROMPT_FIELDS = ("tools", "chat_template_kwargs")  # a trainer renders the conversation with these
Message = dict[str, Any]


def conversations_of(row: ParsedRow, reply: Mapping[str, Any]) -> list[dict[str, Any]]:
    """A prompt of token ids makes none. Of ranked answers, only the best does."""
    body = row.body
    if row.endpoint == "/v1/systemone":
        return []
    if row.endpoint == "/v1/responses":
        body, answers = _chat_body(body), [_turn_of_response(dict(reply))]
    else:
        choices = reply["choices"][:1] if "score" in reply["choices"][0] else reply["choices"]
        answers = [each.get("message") or {"role": "assistant", "content": each["text"]} for each in choices]
    fields = {name: body[name] for name in PROMPT_FIELDS if body.get(name)}
    prompts = _prompts(body)
    return [
        {"messages": _joined(prompts[place * len(prompts) // len(answers)], answer, body), **fields}
        for place, answer in enumerate(answers if prompts else ())
    ]


def beyond_plain_turns(row: ParsedRow, reply: Mapping[str, Any]) -> dict[str, Any] | None:
    """What a survey must see of the row's conversations. Most have only roles and texts, and add nothing."""
    conversations = conversations_of(row, reply)
    turns = [turn for each in conversations for turn in each["messages"] if not _is_plain(turn)]
    fields = {name: True for each in conversations for name in each if name in PROMPT_FIELDS}
    return {"messages": turns, **fields} if turns or fields else None


def beyond_plain_cells(row: ParsedRow, reply: Mapping[str, Any]) -> dict[str, Any] | None:
    """The same for a job of stages, where such turns come from the input, or have images or reasoning."""
    given = (value for value in row.body.get("columns", {}).values() if is_conversation(value))
    turns = [turn for each in given for turn in each if isinstance(turn, dict) and "role" in turn]
    if next(urls_in(row.body), None):
        turns.append({"content": [part_of("")]})
    if any(name.endswith("_reasoning") for record in reply["added"] for name in record):
        turns.append({"reasoning_content": ""})
    turns = [turn for turn in turns if not _is_plain(turn)]
    return {"messages": turns} if turns else None


def _is_plain(turn: Message) -> bool:
    return len(turn) == 2 and isinstance(turn.get("content"), str)


def _prompts(body: Mapping[str, Any]) -> list[list[Message]]:
    if "messages" in body:
        return [[*map(_without_nulls, body["messages"])]]
    texts = [body["prompt"]] if isinstance(body["prompt"], str) else body["prompt"]
    return [[{"role": "user", "content": text}] for text in texts if isinstance(text, str)]


def _joined(prompt: list[Message], answer: Message, body: Mapping[str, Any]) -> list[Message]:
    answer, last = _without_nulls(answer), prompt[-1].get("content") or ""
    if body.get("echo"):
        return [*prompt, answer | {"content": answer["content"].removeprefix(last)}]
    if not body.get("continue_final_message"):
        return [*prompt, answer]
    begun = last if isinstance(last, str) else "".join(part.get("text", "") for part in last)
    return [*prompt[:-1], prompt[-1] | answer | {"content": begun + answer.get("content", "")}]


def _without_nulls(turn: Message) -> Message:
    return {name: value for name, value in turn.items() if value is not None}


def _chat_body(body: Mapping[str, Any]) -> dict[str, Any]:
    chat = as_chat(ResponsesBody.model_validate(body))
    return chat.model_dump(include={"messages", *PROMPT_FIELDS}, exclude_none=True, by_alias=True)


def _turn_of_response(reply: dict[str, Any]) -> Message:
    said = [part["text"] for item in reply["output"] if item["type"] == "message" for part in item["content"]]
    calls = [
        {
            "id": item["call_id"],
            "type": "function",
            "function": {key: item[key] for key in ("name", "arguments")},
        }
        for item in reply["output"]
        if item["type"] == "function_call"
    ]
    return {
        "role": "assistant",
        "content": "".join(said) if said or not calls else None,
        "reasoning_content": answers_in(reply)[0]["reasoning"],
        "tool_calls": calls or None,
    }
