"""`questions` and `labels` as the client takes them, before any model loads."""

import batchyard
import pytest
from batchyard.client.errors import InputError, OptionError
from batchyard.client.options import Options

ROWS = [{"text": "Hello"}]


def test_questions_may_be_yaml_in_which_yes_and_no_stay_texts(tmp_path):
    path = tmp_path / "questions.yaml"
    path.write_text(
        "sure: {type: choice, criteria: {yes: , no: Never}}\nspam: {type: noul, criteria: {true: Ads}}\n"
    )
    assert Options.of({"model": "chat", "questions": path}).request["questions"] == {
        "sure": {"type": "choice", "criteria": {"yes": None, "no": "Never"}},
        "spam": {"type": "noul", "criteria": {"true": "Ads"}},
    }


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"questions": "lost.json"}, "Cannot read the `questions` lost.json"),
        ({"questions": {"tone": {"type": "choice"}}}, "tone.*criteria"),
        ({"labels": "only"}, "`labels`.*at least 2"),
        ({"labels": "a,b", "max_tokens": 3}, "systemone.*max_tokens"),
        ({"labels": "a,b", "endpoint": "/v1/completions"}, "`labels` is for /v1/systemone"),
        ({"labels": "a,b", "shape": "messages"}, "decisions have none"),
        ({"labels": "a,b", "template": "{lost}"}, "lost"),
        ({"endpoint": "/v1/systemone"}, "no `questions`"),
    ],
)
def test_a_mistake_is_refused_before_the_model_is_looked_for(home, options, said):
    with pytest.raises((OptionError, InputError), match=said):
        batchyard.run(ROWS, model="./no-such-model", progress=False, **options)
