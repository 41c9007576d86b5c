"""A tiny model, trained to give each family's replies, through the real engine and the openai package."""

import json

import pytest
import torch
from batchyard.engine.engine import Engine
from batchyard.engine.loading.tokenizer_files import saved_files
from batchyard.engine.model_info import EngineOptions
from batchyard.translation import Translator
from support.answers import serving, user
from support.models import EOS, tiny_model
from support.reply_families import ARGUMENTS, FAMILIES, TIDE
from support.translating import CHAT
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

NAMES = ["gpt-oss", "gemma 4, declared", "qwen3.5", "glm"]
DOCUMENT = json.dumps(ARGUMENTS)
SCHEMA = {"type": "json_schema", "json_schema": {"name": "tide", "schema": TIDE["function"]["parameters"]}}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """One network for all, which answers "A" in words, "B" in JSON, and a request with tools by a call."""
    tokenizer = AutoTokenizer.from_pretrained(tiny_model())
    tokenizer.add_tokens([mark for name in NAMES for mark in FAMILIES[name].marks], special_tokens=True)
    lessons = []
    for family in map(FAMILIES.get, NAMES):
        answers = [family.answer.format("Dry. Go."), family.answer.format(DOCUMENT), family.call]
        for question, tools, answer in zip("ABC", [None, None, [TIDE]], answers, strict=True):
            prompt = tokenizer.apply_chat_template(
                user(question), tools, chat_template=family.template, return_dict=False
            )
            reply = [*tokenizer.encode(family.thought + answer), EOS]
            lessons.append((torch.tensor(prompt + reply), torch.tensor([-100] * len(prompt) + reply)))
    ids, labels = (
        torch.nn.utils.rnn.pad_sequence(column, batch_first=True, padding_value=padding)
        for column, padding in zip(zip(*lessons, strict=True), (EOS, -100), strict=True)
    )
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_config(
            AutoConfig.from_pretrained(tiny_model(), vocab_size=len(tokenizer))
        )
    optimizer, taught = torch.optim.Adam(model.parameters(), lr=5e-3), labels[:, 1:] >= 0
    for _ in range(1000):
        output = model(ids, labels=labels)
        if output.logits[:, :-1].softmax(-1)[taught].gather(1, labels[:, 1:][taught][:, None]).min() > 0.6:
            break
        output.loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    else:
        pytest.fail("the model did not learn its replies")
    folders = {name: tmp_path_factory.mktemp("trained") for name in NAMES}
    for name, folder in folders.items():
        tokenizer.chat_template, tokenizer.response_template = (
            FAMILIES[name].template,
            FAMILIES[name].declared,
        )
        tokenizer.save_pretrained(folder)
        model.save_pretrained(folder)
    return folders


@pytest.mark.parametrize("name", NAMES)
def test_the_engines_replies_come_apart_under_stop_texts_schemas_and_forced_calls(folders, name):
    engine = Engine.load(EngineOptions(str(folders[name]), device="cpu", dtype="float32", cache_tokens=2048))
    translator = Translator("tiny", engine.info, saved_files(engine.tokenizer), max_n=1)

    def ask(question, **body):
        prepared = translator.prepare(CHAT, {"messages": user(question), "temperature": 0, **body}, 0, "")
        reply = translator.reply(prepared, engine.run(prepared.requests))
        message = reply.body["choices"][0]["message"]
        assert message["reasoning_content"] == "Look out."
        calls = [json.loads(call["function"]["arguments"]) for call in message.get("tool_calls", ())]
        return calls or message["content"], reply.usage.completion_tokens

    (whole, tokens), (cut, fewer) = ask("A"), ask("A", stop=".")
    assert (whole, cut) == ("Dry. Go.", "Dry") and fewer < tokens
    assert ask("B", response_format=SCHEMA)[0] == DOCUMENT
    for body in ({}, {"tool_choice": "required"}, {"stop": "."}):
        assert ask("C", tools=[TIDE], **body)[0] == [ARGUMENTS]
    # Here the grammar overrules what the model has learnt, from the answer's first token.
    only = {"type": "json_schema", "json_schema": {"schema": {"const": [7]}}}
    assert json.loads(ask("A", response_format=only)[0]) == [7]


def test_chat_responses_and_their_streams_show_the_same_parts(folders, tmp_path):
    with serving(tmp_path, tiny=folders["gpt-oss"]) as service:
        chat, responses = service.openai.chat.completions, service.openai.responses
        usual, flat = (
            {"model": "tiny", "temperature": 0},
            [{"type": "function", "strict": True, **TIDE["function"]}],
        )

        deltas = [chunk.choices[0].delta for chunk in chat.create(**usual, messages=user("A"), stream=True)]
        assert "".join(getattr(delta, "reasoning_content", "") for delta in deltas) == "Look out."
        assert "".join(delta.content or "" for delta in deltas) == "Dry. Go."
        message = chat.create(**usual, messages=user("C"), tools=[TIDE]).choices[0].message
        assert (message.reasoning_content, message.content) == ("Look out.", None)
        assert json.loads(message.tool_calls[0].function.arguments) == ARGUMENTS

        assert responses.create(**usual, input="A", text={"verbosity": "low"}).output_text == "Dry. Go."
        with responses.stream(**usual, input="C", tools=flat) as stream:
            events = {event.type: event.delta for event in stream if event.type.endswith(".delta")}
            output = stream.get_final_response().output
        assert events == {
            "response.reasoning_text.delta": "Look out.",
            "response.function_call_arguments.delta": DOCUMENT,
        }
        result = {"type": "function_call_output", "call_id": output[1].call_id, "output": "High."}
        again = [*user("C"), *(item.model_dump() for item in output), result]
        assert responses.create(**usual, input=again, max_output_tokens=1).status == "incomplete"
