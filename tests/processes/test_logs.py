import json
import logging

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


def test_errors_are_described_without_the_rows_that_caused_them(database):
    row = {"job": 1, "index": 0, "line": 1, "data": b"a private prompt"}
    with pytest.raises(Exception, match=r"(?i)unique") as raised, database.write() as connection:
        connection.execute(tables.rows.insert(), [row, row])
    assert "private" not in str(raised.value) + logs.reason(raised.value)
    assert logs.origin(ValueError(row["data"])) == "ValueError"
