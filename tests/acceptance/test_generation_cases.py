"""Generation over HTTP, against plain transformers and through the openai package's strict validation."""

import json
from collections import Counter

import jsonschema
import openai
import pydantic
import pytest
import torch
import transformers
from scipy.stats import chisquare
from support.answers import SMOL, Generator, copy_of, edit_json, serving, user
from support.models import tiny_model

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # openai's word for /v1/completions

CHAT = "/v1/chat/completions"
KEEPER = "The lighthouse keeper wrote"
QUESTION = user("What is the capital of France?")
COMMA = 11
WEATHER = {
    "name": "weather",
    "parameters": {
        "type": "object",
        "properties": {"city": {"enum": ["Paris", "Oslo"]}},
        "required": ["city"],
        "additionalProperties": False,
    },
}


class Capital(pydantic.BaseModel):
    city: str = pydantic.Field(max_length=12)
    coastal: bool


@pytest.fixture(scope="module")
def gpt2_folder(tmp_path_factory):
    """gpt2, with a comma as a second end of text."""
    folder = copy_of("openai-community/gpt2", tmp_path_factory.mktemp("gpt2") / "gpt2")
    edit_json(folder / "generation_config.json", eos_token_id=[50256, COMMA])
    return folder


@pytest.fixture(scope="module")
def references(gpt2_folder):
    return {"smol": Generator(SMOL), "gpt2": Generator(gpt2_folder)}


@pytest.fixture(scope="module")
def service(tmp_path_factory, gpt2_folder):
    models = {"smol": SMOL, "gpt2": gpt2_folder, "reward": tiny_model("llama", "reward")}
    with serving(tmp_path_factory.mktemp("service"), **models) as service:
        yield service


def complete(service, model, prompt, **body):
    return service.post("/v1/completions", model=model, prompt=prompt, **{"temperature": 0} | body)[
        "choices"
    ][0]


def contents(bodies):
    return [choice["message"]["content"] for body in bodies for choice in body["choices"]]


@pytest.mark.parametrize("model", ["smol", "gpt2"])
def test_neighbours_do_not_change_the_answer(service, references, model):
    reference = references[model]
    expected = reference.greedy(reference.tokenizer(KEEPER).input_ids, 10, eos_token_id=None)
    params = {"temperature": 0, "max_tokens": 10, "ignore_eos": True}
    assert complete(service, model, KEEPER, **params)["text"] == expected
    rows = [{"prompt": f"{count} ships" + " passed" * count} for count in range(15)]
    rows.insert(7, {"prompt": KEEPER})
    bodies = service.job("generation", model, rows, endpoint="/v1/completions", params=params)
    assert bodies[7]["choices"][0]["text"] == expected


def test_only_the_bad_rows_fail_each_with_its_cause(service):
    prompts = [KEEPER, " river" * 1100, "", [13, 50257], KEEPER]
    rows = [{"body": {"prompt": prompt, "temperature": 0, "max_tokens": 3}} for prompt in prompts]
    first, long, empty, unknown, last = service.job("generation", "gpt2", rows, endpoint="/v1/completions")
    assert first["choices"] == last["choices"]
    assert "1,100" in long["error"]["message"] and "1,024" in long["error"]["message"]
    assert "empty" in empty["error"]["message"]
    assert "50257" in unknown["error"]["message"]


def test_a_stop_string_across_tokens_and_a_second_eos_id_end_the_answer(service, references):
    reference = references["gpt2"]
    prompt = reference.tokenizer(KEEPER).input_ids
    unstopped = reference.greedy_ids(prompt, 16, eos_token_id=None)
    text, pieces = (
        reference.tokenizer.decode(unstopped),
        reference.tokenizer.batch_decode([[i] for i in unstopped]),
    )
    stop = pieces[3][-1] + pieces[4][:2]
    choice = complete(service, "gpt2", KEEPER, stop=stop, ignore_eos=True)
    assert (choice["text"], choice["finish_reason"]) == (text[: text.index(stop)], "stop")

    prompt = "One, two, three, four and five"
    text = reference.greedy(reference.tokenizer(prompt).input_ids, 16, eos_token_id=None)
    assert "," in text[:-1]
    choice = complete(service, "gpt2", prompt)
    assert (choice["text"], choice["finish_reason"]) == (text[: text.index(",")], "stop")


def test_seeded_samples_differ_from_each_other_and_repeat(service):
    story = {"messages": user("Invent a word."), "max_tokens": 6, "temperature": 1}
    four = contents([service.post(CHAT, model="smol", n=4, seed=5, **story)])
    assert len(set(four)) > 1
    assert contents([service.post(CHAT, model="smol", n=4, seed=5, **story)]) == four
    own_seed = {"body": story | {"n": 4, "seed": 5}}
    first, again = (
        contents(service.job("generation", "smol", [{"body": story}] * 4 + others, params={"seed": 9}))
        for others in ([], [own_seed])
    )
    assert len(set(first)) > 1
    assert again == first + four


def test_a_misspelt_or_unsupported_setting_is_refused_by_name(service):
    for name in ("temprature", "web_search_options"):
        with pytest.raises(openai.BadRequestError) as caught:
            service.openai.chat.completions.create(model="smol", messages=QUESTION, extra_body={name: {}})
        assert caught.value.param == name
    (row,) = service.job("generation", "smol", [{"body": {"messages": QUESTION, "temprature": 0}}])
    assert row["error"]["param"] == "temprature"
    assert service.post(CHAT, model="smol", messages=QUESTION, max_tokens=1, user="me", store=False)[
        "choices"
    ]


@pytest.mark.parametrize("temperature", [0.3, 1.5])
def test_logprobs_are_the_raw_log_softmax_at_any_temperature(service, references, temperature):
    reference = references["smol"]
    table = reference.logprobs(reference.chat_ids(QUESTION, add_generation_prompt=True))[-1]
    reply = service.openai.chat.completions.create(
        model="smol",
        messages=QUESTION,
        temperature=temperature,
        seed=1,
        max_tokens=1,
        logprobs=True,
        top_logprobs=5,
    )
    (entry,) = reply.choices[0].logprobs.content
    best = table.topk(5)
    assert [rival.token for rival in entry.top_logprobs] == [
        reference.tokenizer.decode(i) for i in best.indices
    ]
    assert [rival.logprob for rival in entry.top_logprobs] == pytest.approx(best.values.tolist(), abs=1e-3)
    assert entry.logprob == pytest.approx(table[reference.tokenizer.encode(entry.token)].item(), abs=1e-3)


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_echo_scores_every_prompt_token_even_after_the_prefix_is_cached(service, references, max_tokens):
    reference, prompt = references["gpt2"], f"{KEEPER} of storms, ships and gulls. " * 7
    token_ids = reference.tokenizer(prompt).input_ids
    cached = [service.post("/v1/completions", model="gpt2", prompt=prompt, max_tokens=1) for _ in range(2)]
    assert cached[1]["usage"]["prompt_tokens_details"]["cached_tokens"] > 0
    table = reference.logprobs(token_ids)
    scored = token_ids[1:] + [table[-1].argmax().item()] * max_tokens
    choice = complete(service, "gpt2", prompt, echo=True, logprobs=0, max_tokens=max_tokens)
    first, *rest = choice["logprobs"]["token_logprobs"]
    assert choice["text"].startswith(prompt) and first is None
    assert rest == pytest.approx([table[at, token].item() for at, token in enumerate(scored)], abs=1e-3)


def test_a_character_that_spans_tokens_is_whole_and_has_its_true_bytes(service):
    only = {"type": "json_schema", "json_schema": {"name": "only", "schema": {"const": "🦩鱻"}}}
    (choice,) = service.openai.chat.completions.create(
        model="smol", messages=QUESTION, response_format=only, temperature=0, logprobs=True
    ).choices
    pieces = [bytes(entry.bytes) for entry in choice.logprobs.content]
    assert choice.message.content == '"🦩鱻"'
    assert b"".join(pieces) == '"🦩鱻"'.encode()
    assert any("\ufffd" in piece.decode(errors="replace") for piece in pieces)


def test_200_samples_under_a_schema_validate_or_run_out_of_tokens(service):
    schema = Capital.model_json_schema() | {"additionalProperties": False}
    params = {"n": 50, "seed": 3, "temperature": 1, "max_tokens": 24}
    params["response_format"] = {"type": "json_schema", "json_schema": {"name": "capital", "schema": schema}}
    bodies = service.job("generation", "smol", [{"messages": QUESTION}] * 4, params=params)
    choices = [choice for body in bodies for choice in body["choices"]]
    whole = [choice["message"]["content"] for choice in choices if choice["finish_reason"] != "length"]
    assert len(choices) == 200 and len(whole) > 100 and len(set(whole)) > 10
    for text in whole:
        jsonschema.validate(json.loads(text), schema)


def test_a_schema_that_cannot_be_enforced_is_refused(service):
    bad = {"type": "json_schema", "json_schema": {"name": "bad", "schema": {"type": "nonsense"}}}
    assert (
        "nonsense" in service.refusal(CHAT, model="smol", messages=QUESTION, response_format=bad)["message"]
    )


def test_sampled_frequencies_fit_transformers_distribution(service, references):
    reference = references["gpt2"]
    logits = reference.logprobs(reference.tokenizer(KEEPER).input_ids)[-1:]
    warpers = [
        transformers.TemperatureLogitsWarper(1.4),
        transformers.TopKLogitsWarper(30),
        transformers.TopPLogitsWarper(0.9),
        transformers.MinPLogitsWarper(0.05),
    ]
    shares = transformers.LogitsProcessorList(warpers)(None, logits.clone())[0].double().softmax(-1)
    kept = shares.nonzero().flatten()
    settings = {"temperature": 1.4, "top_k": 30, "top_p": 0.9, "min_p": 0.05, "max_tokens": 1, "logprobs": 0}
    rows, params = [{"prompt": KEEPER}] * 3, settings | {"n": 250, "seed": 2}
    bodies = service.job("generation", "gpt2", rows, endpoint="/v1/completions", params=params)
    drawn = Counter(choice["logprobs"]["tokens"][0] for body in bodies for choice in body["choices"])
    counts = [drawn[reference.tokenizer.decode(token)] for token in kept]
    assert sum(counts) == 750
    assert chisquare(counts, shares[kept] * 750).pvalue > 0.01
    assert chisquare(counts, torch.softmax(logits[0, kept].double(), 0) * 750).pvalue < 1e-6


def test_best_of_n_picks_what_separate_jobs_pick(service):
    questions, params = (
        ["Name a bird.", "Name a river."],
        {"n": 4, "seed": 4, "max_tokens": 8, "temperature": 1},
    )
    rows = [{"prompt": question} for question in questions]
    best = service.job("best_of_n", "smol", rows, params=params | {"reward_model": "reward"})
    answers = [contents([body]) for body in service.job("generation", "smol", rows, params=params)]
    scored = service.job(
        "reward", "reward", [row | {"responses": texts} for row, texts in zip(rows, answers, strict=True)]
    )
    for body, texts, rewards in zip(best, answers, scored, strict=True):
        scores = [reward["score"] for reward in rewards["data"]]
        order = sorted(range(4), key=lambda index: -scores[index])
        assert contents([body]) == [texts[index] for index in order]
        assert [choice["score"] for choice in body["choices"]] == pytest.approx(
            sorted(scores)[::-1], abs=1e-4
        )


def test_chat_gives_transformers_answer_whole_or_streamed(service, references):
    reference = references["smol"]
    expected = reference.greedy(reference.chat_ids(QUESTION, add_generation_prompt=True), 12)
    request = {
        "model": "smol",
        "messages": QUESTION,
        "temperature": 0,
        "max_tokens": 12,
        "n": 2,
        "logprobs": True,
    }
    whole = service.openai.chat.completions.create(**request)
    with service.openai.chat.completions.stream(**request, stream_options={"include_usage": True}) as stream:
        streamed = stream.get_final_completion()
    for reply in (whole, streamed):
        assert [(choice.message.content, choice.finish_reason) for choice in reply.choices] == [
            (expected, "stop")
        ] * 2
        assert "".join(entry.token for entry in reply.choices[1].logprobs.content) == expected
    assert streamed.usage.total_tokens == whole.usage.total_tokens


def test_completions_stream(service):
    request = {"model": "gpt2", "prompt": KEEPER, "temperature": 0, "max_tokens": 4}
    chunks = list(service.openai.completions.create(**request, stream=True))
    assert [chunk.choices for chunk in chunks] == [service.openai.completions.create(**request).choices]


def test_responses_give_chats_answer_whole_or_streamed(service):
    chat = service.post(CHAT, model="smol", messages=QUESTION, temperature=0, max_tokens=12)
    request = {"model": "smol", "input": QUESTION[0]["content"], "temperature": 0, "top_logprobs": 1}
    whole = service.openai.responses.create(**request, store=False, include=["reasoning.encrypted_content"])
    with service.openai.responses.stream(**request) as stream:
        deltas = [event.delta for event in stream if event.type == "response.output_text.delta"]
        assert [whole.output_text] == [stream.get_final_response().output_text] == deltas == contents([chat])
    assert (whole.status, whole.usage.total_tokens) == ("completed", chat["usage"]["total_tokens"])
    *_, last = service.openai.responses.create(**request, max_output_tokens=2, stream=True)
    assert (last.type, last.response.incomplete_details.reason) == (
        "response.incomplete",
        "max_output_tokens",
    )


def test_the_sdk_parses_structured_answers(service):
    request = {"model": "smol", "temperature": 0}
    chat = service.openai.chat.completions.parse(**request, messages=QUESTION, response_format=Capital)
    response = service.openai.responses.parse(**request, input=QUESTION, text_format=Capital)
    assert isinstance(response.output_parsed, Capital)
    assert response.output_parsed == chat.choices[0].message.parsed


def test_a_required_call_comes_back_as_a_call_on_both_routes(service):
    request = {"model": "smol", "temperature": 0, "tool_choice": "required", "parallel_tool_calls": False}
    tools = [{"type": "function", "function": WEATHER}]
    with service.openai.chat.completions.stream(**request, messages=QUESTION, tools=tools) as stream:
        (choice,) = stream.get_final_completion().choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, call.function.name) == ("tool_calls", "weather")
    jsonschema.validate(json.loads(call.function.arguments), WEATHER["parameters"])
    with service.openai.responses.stream(
        **request, input=QUESTION, tools=[{"type": "function", **WEATHER}]
    ) as stream:
        (item,) = stream.get_final_response().output
    assert (item.name, item.arguments) == ("weather", call.function.arguments)


def test_a_wrong_model_is_named_with_what_would_work(service):
    with pytest.raises(openai.NotFoundError, match="smol"):
        service.openai.chat.completions.create(model="gpt-4o", messages=QUESTION, stream=True)
    with pytest.raises(openai.BadRequestError, match="generation"):
        service.openai.embeddings.create(model="smol", input="river")
