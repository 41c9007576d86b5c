import pytest
from batchyard.protocol.errors import RequestError
from batchyard.translation import Order
from support.translating import Desk

COMPLETIONS = "/v1/completions"


@pytest.mark.parametrize("pinned", [16, 64])
def test_a_row_goes_by_the_length_that_its_job_pinned(pinned):
    desk, text = Desk(max_length=32), "river " * 100
    bodies = [
        {"prompt": text, "max_tokens": 4},
        {"prompt": text, "max_tokens": 4, "truncate": "left"},
        {"prompt": [5] * 10, "max_tokens": 1000},
    ]
    refused, cut, short = desk.translator.prepare_all(
        [Order(COMPLETIONS, body, 0, "", pinned) for body in bodies]
    )
    assert isinstance(refused, RequestError) and f"takes {pinned}," in refused.message
    assert cut.requests[0].token_ids == desk.ids(text)[4 - pinned :]
    assert short.requests[0].sampling.max_tokens == pinned - 10
