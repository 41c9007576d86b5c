"""`models add`, `list` and `remove`, with no service running."""

import json
import re
import shutil

from support.adapters import tiny_adapter
from support.commands import mistake_of, output_of
from support.models import tiny_model


def test_a_model_is_listed_with_its_flags_and_adapters_and_removed_with_them(call, tmp_path):
    shutil.copytree(tiny_model(), tmp_path / "local")
    sql = tiny_adapter(tiny_model())
    output_of(call("models", "add", "chat=local", "--max-model-len", "100", "--lora", f"sql={sql}"))
    listed = json.loads(output_of(call("models", "list", "--json")))
    assert [(each["name"], each["source"], each["base"], each["info"]["max_length"]) for each in listed] == [
        ("chat", str(tmp_path / "local"), None, 100),
        ("sql", str(sql), "chat", 100),
    ]
    assert re.search(r"sql +generation .* 0 +\S+, on chat", output_of(call("models", "list")))
    assert "Removed chat, sql." in call("models", "remove", "chat").stderr
    assert "chat" in mistake_of(call("models", "remove", "chat"))
