import dataclasses
import re
import shlex
import sys

import pytest
from batchyard.cli.main import app
from batchyard.engine.model_info import EngineOptions
from support.commands import EXAMPLES, ROOT, execute, output_of

COMMANDS = app.commands


def flags_of(command):
    return {flag for parameter in command.params for flag in parameter.opts} | {"--help"}


def test_help_loads_nothing_slow(tmp_path):
    result = execute(tmp_path, sys.executable, "-X", "importtime", "-m", "batchyard", "run", "--help")
    assert "batchyard run questions.jsonl" in output_of(result)
    loaded = set(re.findall(r"\| +(\w+)", result.stderr))
    assert "click" in loaded
    assert not loaded & {"celery", "fastapi", "httpx2", "numpy", "pydantic_settings", "sqlalchemy", "torch"}


@pytest.mark.parametrize("name", ["run", "serve", "worker", "verify"])
def test_every_engine_option_has_a_flag(name):
    fields = {field.name for field in dataclasses.fields(EngineOptions)} - {"model", "former_revision"}
    assert {f"--{field.replace('_', '-')}" for field in fields} <= flags_of(COMMANDS[name])


def test_commands_in_the_manual_and_the_help_use_only_real_flags():
    pages = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("cli/**/*.py"), *EXAMPLES.glob("*.sh")]
    text = "\n".join(page.read_text() for page in pages).replace("\\\n", " ")
    lines = re.findall(r"^ *(?:\.venv/bin/)?batchyard (\w.*)", text, re.MULTILINE)
    lines = [line for line in lines if line.split()[0] in COMMANDS]
    assert len(lines) > 20
    for line in lines:
        name, *words = shlex.split(line.partition(" | ")[0], comments=True)
        command = COMMANDS[name].commands[words[0]] if hasattr(COMMANDS[name], "commands") else COMMANDS[name]
        assert {word for word in words if re.fullmatch(r"--?[a-z-]+", word)} <= flags_of(command), line
