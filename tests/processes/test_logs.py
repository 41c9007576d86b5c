import json
import logging
from pathlib import Path

import pytest
from batchyard.processes import logs
from batchyard.settings import Settings
from batchyard.store import tables


@pytest.fixture
def log_one(capsys, monkeypatch):
    monkeypatch.setattr(logging.root, "handlers", [])

    def log_one(log_format):
        logs.configure(Settings(log_format=log_format))
        logging.getLogger("httpx2").info("POST https://hooks.test/?token=secret")
        logging.getLogger("batchyard.test").info("job accepted", extra={"job": "batch_1", "owner": "a\nb"})
        [line] = capsys.readouterr().err.splitlines()
        return line

    return log_one


def test_a_record_is_one_line_with_its_fields(log_one):
    assert log_one("text").endswith(' INFO job accepted job="batch_1" owner="a\\nb"')
    assert json.loads(log_one("json")).items() >= {"level": "INFO", "job": "batch_1", "owner": "a\nb"}.items()


@pytest.mark.parametrize("log_format", ["text", "json"])
def test_a_line_has_exactly_the_documented_shape(capsys, monkeypatch, log_format):
    monkeypatch.setattr(logging.root, "handlers", [])
    logs.configure(Settings(log_format=log_format))
    record = {"name": "uvicorn.error", "levelno": 40, "levelname": "ERROR", "created": 1767225600.25}
    record |= {"msg": "%d rows", "args": (3,), "exc_info": (ValueError, ValueError("why"), None)}
    record |= {"path": Path("/é"), "rows": [1, None], "color_message": "\33[1m", "data": {"args": "private"}}
    logging.root.handle(logging.makeLogRecord(record))
    lines = {
        "text": '2026-01-01T00:00:00.250+00:00 ERROR 3 rows path="/\\u00e9" rows=[1, null]\n'
        "ValueError: why\n",
        "json": '{"time": "2026-01-01T00:00:00.250+00:00", "level": "ERROR", "logger": "uvicorn.error", '
        '"message": "3 rows", "path": "/\\u00e9", "rows": [1, null], "exception": "ValueError: why"}\n',
    }
    assert capsys.readouterr().err == lines[log_format]


def test_errors_are_described_without_the_rows_that_caused_them(database):
    row = {"source": 1, "position": 0, "line": 1, "data": b"a private prompt"}
    with pytest.raises(Exception, match=r"(?i)unique") as raised, database.write() as connection:
        connection.execute(tables.rows.insert(), [row, row])
    assert "private" not in str(raised.value) + logs.reason(raised.value)
    assert logs.origin(ValueError(row["data"])) == "ValueError"
