"""A reply's ids come from its row, so that a rerun gives the same reply."""

import json
import re

import pytest
from batchyard.engine.requests import Choice, Generated
from batchyard.translation import Order
from support.models import CHAT_TEMPLATE
from support.translating import Desk

CALL = '{"name": "clock", "arguments": {}}'
CHAT = {"n": 2, "tools": [{"type": "function", "function": {"name": "clock"}}]}
TAGGED = "<think>So.</think>Now." + f"<tool_call>{CALL}</tool_call>" * 2
CASES = {  # the template's marks, the endpoint, the body, what the model writes, and the ids in the reply
    "chat": ("<tool_call>", "/v1/chat/completions", CHAT, TAGGED, 5),
    "short ids": ("[TOOL_CALLS]", "/v1/chat/completions", CHAT, f"[TOOL_CALLS] [{CALL}, {CALL}]", 5),
    "responses": (
        "<tool_call></think>",
        "/v1/responses",
        {"tools": [{"type": "function", "name": "clock"}]},
        TAGGED,
        7,
    ),
    "completions": ("", "/v1/completions", {}, "Now.", 1),
}


@pytest.mark.parametrize("case", CASES)
def test_ids_are_the_same_on_a_rerun_and_differ_between_rows_turns_and_calls(case):
    marks, endpoint, body, written, count = CASES[case]
    desk = Desk(
        "{{ tools | tojson }}{# " + marks + " #}" + CHAT_TEMPLATE, special=["[TOOL_CALLS]"] * ("[" in marks)
    )

    def reply(seed, text):
        asked = {"/v1/responses": {"input": text}, "/v1/completions": {"prompt": text}}
        asked = asked.get(endpoint, {"messages": [{"role": "user", "content": text}], "seed": 3})
        [prepared] = desk.translator.prepare_all([Order(endpoint, body | asked, seed, "", None, 1234.5)])
        choices = (Choice((*desk.ids(written), desk.end), "stop"),) * body.get("n", 1)
        return json.dumps(desk.translator.reply(prepared, [Generated(choices)]).body)

    replies = [reply(1, "When?"), reply(2, "When?"), reply(1, "And now?")]
    assert reply(1, "When?") == replies[0]
    assert re.search(r'"created(_at)?": 1234,', replies[0])
    ids = re.findall(r'"(?:call_)?id": "(.*?)"', "".join(replies))
    assert len(set(ids)) == len(ids) == 3 * count
    assert sum(len(each) == 9 for each in ids) == 12 * (case == "short ids")
