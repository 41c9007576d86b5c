"""What a reward model reads of a data set's row, against transformers' own rendering."""

import json

import numpy as np
import pytest
import torch
from batchyard.engine.requests import Pooled
from batchyard.protocol.errors import RequestError
from batchyard.rows.bare import bare_request
from batchyard.rows.spec import JobSpec
from support.models import CHAT_TEMPLATE
from support.translating import Desk
from transformers.utils import get_json_schema

WITH_TOOLS = "{% if tools %}{{ tools | tojson }}{% endif %}{{ mood }}" + CHAT_TEMPLATE
ASKED = [{"role": "user", "content": "Why?"}]
ANSWERS = {"chosen": "Tides.", "rejected": "Wind."}


def answer(text):
    return [{"role": "assistant", "content": text}]


def tide(port: str) -> float:
    """The sea's height.

    Args:
        port: Where.

    Returns:
        Metres.
    """


def token_ids(desk, row, kind="reward", endpoint="/v1/rewards"):
    endpoint, body = bare_request(json.loads(json.dumps(row)), JobSpec(kind, "tiny", endpoint), 10_000, [])
    return [list(request.token_ids) for request in desk.prepare(endpoint, **body).requests]


def test_a_rows_tools_system_message_and_variables_reach_the_template():
    tools = [get_json_schema(tide)]
    row = {"prompt": ASKED, "system": "Be brief.", "tools": tools, "chat_template_kwargs": {"mood": "calm"}}
    row |= {name: answer(text) for name, text in ANSWERS.items()}
    start, judge = (
        [{"role": "system", "content": "Be brief."}, *ASKED],
        Desk(WITH_TOOLS, kind="reward", output_size=1),
    )

    def rendered(messages, **options):
        return judge.tokenizer.apply_chat_template(messages, tools, mood="calm", return_dict=False, **options)

    assert token_ids(judge, row) == [rendered(start + answer(text)) for text in ANSWERS.values()]
    asked = token_ids(Desk(WITH_TOOLS), row, "generation", "/v1/chat/completions")
    assert asked == [rendered(start, add_generation_prompt=True)]


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "Why?", **{name: ASKED + answer(text) for name, text in ANSWERS.items()}},
        {"prompt": ASKED, **{name: answer(text) for name, text in ANSWERS.items()}},
        {name: ASKED + answer(text) for name, text in ANSWERS.items()},
    ],
    ids=["repeated", "explicit", "implicit"],
)
def test_a_model_with_no_template_reads_lists_of_messages_as_pairs_of_texts(row):
    desk = Desk(None, kind="reward", output_size=1)
    assert token_ids(desk, row) == [desk.tokenizer("Why?", text).input_ids for text in ANSWERS.values()]
    with pytest.raises(RequestError, match="no place for tools"):
        token_ids(desk, row | {"tools": [{"name": "tide"}]})


def test_a_score_is_the_raw_logit_unless_its_activation_is_asked_for():
    desk, logits = Desk(None, kind="reward", output_size=1), [-900.0, 0.5, 900.0]

    def scores(**fields):
        prepared = desk.prepare("/v1/score", text_1="Why?", text_2=["a", "b", "c"], **fields)
        reply = desk.translator.reply(prepared, [Pooled(np.float32([logit])) for logit in logits])
        return [item["score"] for item in reply.body["data"]]

    assert scores() == logits
    assert scores(use_activation=True) == pytest.approx(torch.tensor(logits).sigmoid().tolist())
