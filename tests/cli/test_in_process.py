import re
import runpy
import sys

import pytest
import torch
from batchyard.engine.engine import Engine
from support.commands import EXAMPLES, output_of
from support.models import tiny_model
from transformers import AutoModelForCausalLM, AutoTokenizer


def test_the_in_process_example_prints_the_models_own_answer(monkeypatch, capsys):
    folder = tiny_model()
    monkeypatch.setattr(sys, "argv", ["in_process.py", str(folder)])
    runpy.run_path(str(EXAMPLES / "in_process.py"))

    tokenizer = AutoTokenizer.from_pretrained(folder)
    messages = [{"role": "user", "content": "Name a river."}]
    prompt = torch.tensor([tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]])
    tokens = AutoModelForCausalLM.from_pretrained(folder).generate(prompt, max_new_tokens=24, do_sample=False)
    answer = tokenizer.decode(tokens[0, prompt.shape[1] :], skip_special_tokens=True)
    assert capsys.readouterr().out.endswith(f"Name a river. {answer!r}\n")


@pytest.mark.parametrize(
    "model", [("llama", "generation"), ("gpt2", "generation"), ("bert", "embedding"), ("llama", "reward")]
)
def test_verify_passes_on_the_users_rows(call, model):
    result = call(
        "verify", tiny_model(*model), "--rows", EXAMPLES / "questions.jsonl", "--input-column", "topic"
    )
    assert re.search(r"same input ids +6 of 6 rows +ok", output_of(result))
    assert "agrees with transformers" in result.stderr


def test_verify_fails_when_the_service_would_tokenize_differently(call, monkeypatch):
    files = Engine.tokenizer_files
    monkeypatch.setattr(
        Engine,
        "tokenizer_files",
        lambda self, adapter: files(self, adapter) | {"chat_template.jinja": b"{{ messages[0].content }}"},
    )
    result = call("verify", tiny_model())
    assert result.returncode == 1
    assert re.search(r"same input ids +0 of \d+ rows +FAULT", result.stdout)
