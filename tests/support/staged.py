"""Stages that several tests use, on the models of `local_api`."""

import json

SEED = {"seed": 5}
ROWS = [{"id": number, "q": f"Question {number}?"} for number in range(3)]


def generate(n=4, **fields):
    return {"op": "generate", "model": "chat", "template": "{q}", "output": "a", "params": {"n": n}} | fields


def score(**fields):
    return {"op": "score", "model": "judge", "prompt": "{q}", "response": "{a}", "output": "r"} | fields


def split(**fields):
    return {"op": "split", "model": "embed", "column": "q", "tokens": 4} | fields


def embed(**fields):
    return {"op": "embed", "model": "embed", "template": "{chunk}", "output": "v"} | fields


def ran(api, *stages, inputs=ROWS, params=SEED, **options):
    source = {} if "input_file_id" in options else {"inputs": inputs}
    reply = api.submit(stages=stages, params=params, **source, **options)
    assert reply.is_success, reply.text
    return api.finished(reply.json()["id"])


def records(api, *stages, **options):
    """Of each row."""
    return [body["records"] for body in api.bodies(ran(api, *stages, **options))]


def lines(api, job, **query):
    return [*map(json.loads, api.export(job, **{"shape": "columns"} | query).splitlines())]


def counts(job):
    names = ("records_in", "records_out", "dropped", "failed")
    return [tuple(stage[name] for name in names) for stage in job["stages"]]
