"""Five reports from users of other serving systems, each ruled out over HTTP."""

import json
import textwrap
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.answers import Generator, Scorer, copy_of, edit_json, exchange, serving, user
from support.models import BOS, CHAT_TEMPLATE, EOS, tiny_model
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # openai's word for /v1/completions

GREEDY = {"temperature": 0, "max_tokens": 8}
PROMPT = "the lighthouse keeper wrote"
OWN_TEMPLATE = (
    "{% for message in messages %}[{{ message.role }}] {{ message.content }}\n{% endfor %}[assistant]"
)
OWN_CODE = """
    from transformers import LlamaConfig, LlamaForCausalLM


    class OwnConfig(LlamaConfig):
        model_type = "own"


    class OwnModel(LlamaForCausalLM):
        config_class = OwnConfig

        def __init__(self, config):
            super().__init__(config)
            self.model.embed_tokens.register_forward_hook(lambda module, ids, vectors: -vectors)
"""


@pytest.fixture(scope="module")
def chatting():
    return Generator(tiny_model(adds_bos=True))


@pytest.fixture(scope="module")
def rewarding():
    return tiny_model("llama", "reward", adds_bos=True, pad_token_id=None)


@pytest.fixture(scope="module")
def own(tmp_path_factory):
    """A model as ChatGLM3 came: with its own code, no chat template, and a stop token that no file lists."""
    folder = copy_of(tiny_model(), tmp_path_factory.mktemp("own") / "own")
    (folder / "chat_template.jinja").unlink()
    (folder / "own.py").write_text(textwrap.dedent(OWN_CODE))
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    edit_json(folder / "config.json", model_type="own", architectures=["OwnModel"], auto_map=classes)
    reference = Generator(folder, trust_remote_code=True)
    prompt = reference.chat_ids(user(PROMPT), chat_template=OWN_TEMPLATE)
    return folder, reference, prompt, reference.greedy_ids(prompt, 8)


@pytest.fixture(scope="module")
def service(tmp_path_factory, rewarding, own):
    home = tmp_path_factory.mktemp("service")
    (home / "own.jinja").write_text(OWN_TEMPLATE)
    folder, _, _, answer = own
    operator = (
        "--trust-remote-code",
        "--kind",
        "generation",
        "--chat-template",
        home / "own.jinja",
        "--stop-token-ids",
        answer[4],
    )
    with serving(
        home,
        packed=tiny_model(adds_bos=True),
        padded=(tiny_model(adds_bos=True), "--backend", "padded"),
        t5=tiny_model("t5"),
        own=(folder, *operator),
        reward=rewarding,
    ) as service:
        yield service


def test_reward_is_the_same_for_messages_text_and_ids(service, rewarding):
    reference, messages = Scorer(rewarding), exchange("How many?", "Ten.")
    text, token_ids = reference.chat_ids(messages, tokenize=False), reference.chat_ids(messages)
    expected, doubled = reference.score(token_ids), reference.tokenizer(text).input_ids
    assert doubled[:2] == [BOS, BOS] and abs(reference.score(doubled) - expected) > 0.01

    def score(**body):
        return service.post("/v1/rewards", model="reward", **body)["data"][0]["score"]

    scores = [
        score(messages=messages),
        score(prompt="How many?", responses=["Ten."]),
        score(input=text),
        score(input=text.removeprefix("<s>")),
        score(input=token_ids),
        *service.post("/judge", conv=messages)["embedding"],
        *service.post("/classify", text=text)["embedding"],
        *service.post("/classify", input_ids=token_ids)["embedding"],
        *(item["embedding"][0] for item in service.post("/judge", conv=[messages] * 2)),
        *(item["embedding"][0] for item in service.post("/classify", text=[text])),
        *(item["embedding"][0] for item in service.post("/classify", input_ids=[token_ids])),
        *service.post("/get_reward", query=[text], prompts=["How many?"], labels=[""])["rewards"],
    ]
    assert scores == pytest.approx([expected] * 13, abs=1e-4)
    assert score(input=text, add_special_tokens=True) == pytest.approx(reference.score(doubled), abs=1e-4)
    assert score(input=[*token_ids, EOS]) == pytest.approx(reference.score([*token_ids, EOS]), abs=1e-4)
    assert service.post("/tokenize", model="reward", messages=messages)["tokens"] == token_ids


@pytest.mark.parametrize("n", [1, 3])
@pytest.mark.parametrize("model", ["packed", "padded", "t5"])
def test_every_back_end_keeps_one_contract(service, chatting, model, n):
    reference = Generator(tiny_model("t5"), AutoModelForSeq2SeqLM) if model == "t5" else chatting
    prompts = [PROMPT, "ten or three"]
    token_ids = reference.tokenizer(prompts).input_ids
    reply = service.openai.completions.create(model=model, prompt=prompts, n=n, logprobs=2, **GREEDY)
    assert [choice.index for choice in reply.choices] == list(range(2 * n))
    assert [choice.text for choice in reply.choices] == [
        reference.greedy(ids, 8) for ids in token_ids for _ in range(n)
    ]
    assert reply.usage.prompt_tokens == sum(map(len, token_ids))
    assert reply.usage.completion_tokens == sum(len(choice.logprobs.tokens) for choice in reply.choices)
    if model != "t5":
        reply = service.openai.chat.completions.create(model=model, messages=user(PROMPT), n=n, **GREEDY)
        expected = reference.greedy(reference.chat_ids(user(PROMPT), add_generation_prompt=True), 8)
        assert [choice.message.content for choice in reply.choices] == [expected] * n


@pytest.mark.parametrize("model", ["packed", "padded"])
def test_each_caller_gets_a_whole_answer_alone_or_among_others(service, chatting, model):
    prompts = [f"{PROMPT} {'that ' * count}" for count in range(12)]
    expected = [chatting.greedy(chatting.tokenizer(prompt).input_ids, 8) for prompt in prompts]
    assert len(set(expected)) > 6

    def call(prompt):
        return service.post("/v1/completions", model=model, prompt=prompt, **GREEDY)["choices"][0]["text"]

    assert call(prompts[3]) == expected[3]
    with ThreadPoolExecutor(12) as callers:
        assert list(callers.map(call, prompts)) == expected
    rows = [{"prompt": prompt} for prompt in prompts]
    bodies = service.job("generation", model, rows, endpoint="/v1/completions", params=GREEDY)
    assert [body["choices"][0]["text"] for body in bodies] == expected


def test_a_client_without_the_hub_can_download_the_tokenizer(service, chatting, tmp_path):
    for stem, content in service.get("/get_tokenizer", model="packed").items():
        (tmp_path / f"{stem}.json").write_text(json.dumps(content))
    downloaded = AutoTokenizer.from_pretrained(tmp_path, local_files_only=True)
    assert downloaded("naïve 🙂").input_ids == chatting.tokenizer("naïve 🙂").input_ids
    assert downloaded.apply_chat_template(user("Hi"), return_dict=False) == chatting.chat_ids(user("Hi"))
    assert service.get("/get_tokenizer", model="own")["tokenizer_config"]["chat_template"] == OWN_TEMPLATE


def test_an_evaluation_client_can_tokenize_and_score_remotely(service, chatting):
    """These are lm-evaluation-harness's requests."""
    info = service.get("/tokenizer_info", model="packed")
    tokens = {"eos_token": "</s>", "bos_token": "<s>", "pad_token": "<pad>"}
    assert info == tokens | {"chat_template": "{{ bos_token }}" + CHAT_TEMPLATE}
    reply = service.post("/tokenize", model="packed", prompt=PROMPT, add_special_tokens=False)
    token_ids = chatting.tokenizer(PROMPT, add_special_tokens=False).input_ids
    assert (reply["tokens"], reply["count"]) == (token_ids, len(token_ids))
    assert service.post("/detokenize", tokens=token_ids) == {"prompt": PROMPT}
    assert "vocabulary" in service.refusal("/detokenize", tokens=[2**40])["message"]
    asked = chatting.chat_ids(user(PROMPT), add_generation_prompt=True)
    assert service.post("/tokenize", model="packed", messages=user(PROMPT))["tokens"] == asked

    body = {"prompt": [token_ids], "echo": True, "logprobs": 1, "max_tokens": 1, "temperature": 0}
    reply = service.post("/v1/completions", model="packed", logit_bias={EOS: 100}, stop=list("vwxyz"), **body)
    logprobs, table = reply["choices"][0]["logprobs"], chatting.logprobs(token_ids)
    expected = [table[position, token].item() for position, token in enumerate([*token_ids[1:], EOS])]
    assert logprobs["token_logprobs"][0] is None
    assert logprobs["token_logprobs"][1:] == pytest.approx(expected, abs=1e-4)
    listed = [
        top[token] for token, top in zip(logprobs["tokens"][1:], logprobs["top_logprobs"][1:], strict=True)
    ]
    assert listed == logprobs["token_logprobs"][1:]


def test_the_operators_template_stop_ids_and_code_apply_and_the_prompt_is_not_echoed(service, own):
    _, reference, prompt, answer = own
    assert Generator(tiny_model()).greedy_ids(prompt, 8) != answer, "the model's own code must matter"
    expected = reference.tokenizer.decode(answer[: answer.index(answer[4])], skip_special_tokens=True)
    assert expected
    (choice,) = service.openai.chat.completions.create(model="own", messages=user(PROMPT), **GREEDY).choices
    assert (choice.message.content, choice.finish_reason) == (expected, "stop")
    (choice,) = service.openai.completions.create(model="own", prompt=prompt, **GREEDY).choices
    assert (choice.text, choice.finish_reason) == (expected, "stop")


def test_chat_without_a_template_names_the_remedy(service):
    message = service.refusal("/v1/chat/completions", model="t5", messages=user(PROMPT))["message"]
    assert "--chat-template" in message and "/v1/completions" in message
