import json

import pytest
from batchyard.protocol.errors import RequestError
from batchyard.protocol.strict_json import dumps
from batchyard.rows.lines import Row
from batchyard.rows.parsing import parse_row
from batchyard.rows.result_lines import line_of
from batchyard.rows.results import refused, succeeded
from batchyard.rows.spec import ENDPOINTS, JobSpec
from batchyard.rows.templates import check_template
from batchyard.rows.validation import MAX_LISTED_ERRORS, BatchCheck
from batchyard.settings import Settings

LIMITS = Settings(max_line_bytes=1000)
CHAT, COMPLETIONS, RESPONSES = "/v1/chat/completions", "/v1/completions", "/v1/responses"


def turn(role, content):
    return {"role": role, "content": content}


HI = [turn("user", "Hi")]
YES, NO = [turn("assistant", "Yes")], [turn("assistant", "No")]


def parse(row, kind="generation", line=1, **spec):
    data = row if isinstance(row, bytes) else json.dumps(row).encode()
    spec = JobSpec(kind, "m", **{"endpoint": ENDPOINTS[kind][0], **spec})
    return parse_row(Row(line - 1, line, data), spec, LIMITS)


def request(row, *arguments, **spec):
    parsed = parse(row, *arguments, **spec)
    assert parsed.error is None
    assert parsed.body.pop("model") == "m"
    return parsed.endpoint, parsed.body


@pytest.mark.parametrize("column", ["messages", "prompt", "input", "text", "Text"])
def test_a_bare_text_is_one_user_turn_whatever_its_column_is_called(column):
    assert request({column: "Hi", "other": 1}) == (CHAT, {"messages": HI})


def test_a_bare_text_is_a_raw_prompt_for_completions():
    assert request({"text": "Hi"}, endpoint=COMPLETIONS) == (COMPLETIONS, {"prompt": "Hi"})
    assert request({"messages": HI}, endpoint=COMPLETIONS) == (CHAT, {"messages": HI})


def test_a_data_set_with_a_body_column_is_not_taken_for_envelopes():
    assert request({"body": "Dear all", "text": "Hi"}) == (CHAT, {"messages": HI})
    assert request({"body": {"size": 1}, "q": "Hi"}, input_column="q") == (CHAT, {"messages": HI})


@pytest.mark.parametrize(
    ("row", "body"),
    [
        ({"messages": HI + YES}, {"messages": HI + YES}),
        ({"text": "Hi Yes"}, {"input": "Hi Yes"}),
        ({"input_ids": [1, 2]}, {"input": [1, 2]}),
        ({"prompt": "Hi", "response": "Yes"}, {"prompt": "Hi", "responses": ["Yes"]}),
        ({"prompt": HI, "responses": ["Yes", NO]}, {"prompt": HI, "responses": ["Yes", NO]}),
        ({"prompt": "Hi", "chosen": YES, "rejected": NO}, {"prompt": "Hi", "responses": [YES, NO]}),
        ({"prompt": "Hi", "chosen": HI + YES, "rejected": HI + NO}, {"messages": [HI + YES, HI + NO]}),
        ({"chosen": "Hi Yes", "rejected": "Hi No"}, {"input": ["Hi Yes", "Hi No"]}),
    ],
)
def test_reward_rows_in_the_shapes_that_data_sets_use(row, body):
    assert request(row, "reward") == ("/v1/rewards", body)


def test_answers_are_not_scored_without_a_prompt_that_may_be_in_another_column():
    row = {"question": "Hi", "chosen": "Yes", "rejected": "No"}
    assert "'question'" in parse(row, "reward").error.message
    assert request(row, "reward", input_column="question")[1] == {"prompt": "Hi", "responses": ["Yes", "No"]}


@pytest.mark.parametrize(
    "fields",
    [{}, {"url": "/chat/completions"}, {"url": "v1/chat/completions/", "method": "post"}, {"url": None}],
)
def test_an_envelope_needs_only_its_body(fields):
    assert request({**fields, "body": {"messages": HI}}, batch=True) == (CHAT, {"messages": HI})


def test_an_envelope_without_a_url_goes_where_its_body_fits():
    assert request({"body": {"prompt": "Hi"}})[0] == COMPLETIONS
    assert request({"body": {"input": "Hi"}})[0] == RESPONSES


def test_params_fill_what_the_body_lacks_or_leaves_null():
    row = {"body": {"messages": HI, "top_p": 0.5, "temperature": None}}
    _, body = request(row, params={"top_p": 1, "temperature": 0})
    assert body == {"messages": HI, "top_p": 0.5, "temperature": 0}


def test_the_system_message_goes_to_rows_that_have_none():
    own = [turn("system", "Mine"), *HI]
    assert request({"prompt": "Hi"}, system="Ours")[1] == {"messages": [turn("system", "Ours"), *HI]}
    assert request({"messages": own}, system="Ours")[1] == {"messages": own}
    assert request({"text": "Hi"}, system="Ours", endpoint=RESPONSES)[1]["instructions"] == "Ours"


def test_a_template_fills_in_columns_once_and_evaluates_nothing():
    row = {"a b": "{n}", "n": [1, "\u00e9"], "n.__class__": True}
    _, body = request(row, "embedding", template="{{{a b}}} {n} {n.__class__}")
    assert body == {"input": '{{n}} [1, "\u00e9"] true'}


@pytest.mark.parametrize("template", ["no column", "{{text}}", "{text", "{text}}"])
def test_a_template_that_cannot_be_meant_is_refused(template):
    with pytest.raises(RequestError, match="template"):
        check_template(template)


@pytest.mark.parametrize(
    ("row", "spec", "cause"),
    [
        (b"7", {}, "the row is a number"),
        (b'[{"prompt": "Hi"}]', {}, "the row is an array"),
        (b'{"prompt": "Hi"', {}, "not valid JSON"),
        (b'{"prompt": "caf\xe9"}', {}, "not UTF-8"),
        (b'{"body": {"prompt": "Hi", "top_p": NaN}}', {}, "is not a finite number"),
        (b'{"body": {"prompt": "Hi", "top_p": 1e999}}', {}, "is not a finite number"),
        (b'{"x":' + b"[" * 64 + b"]" * 64 + b"}", {}, "BATCHYARD_MAX_JSON_DEPTH"),
        (b"[" * 100_000, {}, "BATCHYARD_MAX_JSON_DEPTH"),
        ({"question": "Hi"}, {}, "the row has 'question'"),
        ({"prompt": None}, {}, "'prompt' is null"),
        (b"{}\r{}", {}, "more follows the first value"),
        ({"prompt": 7}, {}, "must be a text or a list of messages"),
        ({"q": None}, {"input_column": "q"}, "is null"),
        ({"q": "Hi"}, {"template": "{text}"}, "'text', which `template` names, is missing"),
        ({"q": "x" * 400}, {"template": "{q}{q}{q}"}, "BATCHYARD_MAX_LINE_BYTES"),
        ({"body": {"model": "other"}}, {"batch": True}, "'other', but its job runs 'm'"),
        ({"body": {"model": "other"}}, {"other_models": ["other"]}, "'other', but its job runs 'm'"),
        ({"body": {}, "url": "/v1/embeddings"}, {}, "`url` is '/v1/embeddings'"),
        ({"body": {}, "method": "GET"}, {}, "must be POST"),
        ({"prompt": "Hi"}, {"batch": True}, "`body` must be an object"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_a_bad_row_gets_an_error_that_names_its_line_and_its_cause(row, spec, cause):
    parsed = parse(row, line=412, **spec)
    response = json.loads(line_of("job", refused(parsed, parsed.error), Row(0, 412, b"{}")))["response"]
    assert response["status_code"] == 400
    assert response["body"]["error"]["message"].startswith("line 412: ")
    assert cause in response["body"]["error"]["message"]


def test_nesting_up_to_the_limit_and_brackets_in_text_are_fine():
    assert parse(b'{"prompt":"' + b"[" * 500 + b'","x":' + b"[" * 63 + b"]" * 63 + b"}").error is None


def test_columns_come_back_digit_for_digit():
    data = '{"prompt":"\U0001f600\u2028","price":1.10,"id":1234567890123456789012,"odd":"\\ud800\\u0000"}'
    line = line_of("job", succeeded(parse(data.encode()), b"{}"), Row(0, 1, data.encode()))
    assert data.replace("\U0001f600\u2028", "\\ud83d\\ude00\\u2028").encode() in line


def test_a_result_never_holds_nan_but_may_hold_the_word():
    assert b'"NaN"' in dumps({"text": "NaN"})
    with pytest.raises(ValueError, match="not JSON compliant"):
        dumps({"score": float("nan")})


def test_a_refused_row_keeps_its_id_and_columns():
    data = b'{"custom_id": "a", "question": "Hi"}'
    parsed = parse(data)
    line = json.loads(line_of("job", refused(parsed, parsed.error), Row(0, 1, data)))
    assert (line["custom_id"], line["columns"]) == ("a", {"custom_id": "a", "question": "Hi"})


def test_a_repeated_custom_id_is_reported_with_both_lines():
    check = BatchCheck()
    for line, custom_id in enumerate(["a", "b", None, None, "a", "1", 1], 1):
        check.add(parse({"custom_id": custom_id, "body": {}}, line=line, batch=True))
    [error] = check.errors()
    assert (error.line, error.message) == (5, 'line 5: the custom_id "a" is already on line 1')


def test_bad_lines_past_those_listed_are_counted():
    check = BatchCheck()
    for line in range(1, MAX_LISTED_ERRORS + 6):
        check.add(parse(b"7", line=line, batch=True))
    *listed, rest = check.errors()
    assert [error.line for error in listed] == list(range(1, MAX_LISTED_ERRORS + 1))
    assert rest.message.startswith("5 more")
