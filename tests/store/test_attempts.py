"""Only the deaths that its input may have caused count against a job, and those are bounded."""

import io
import json
import threading
from dataclasses import replace

import pytest
from batchyard.coordinator import first_pass, passes, planning
from batchyard.store import files, plans, tables
from batchyard.store.sources import NewSource
from sqlalchemy.exc import OperationalError
from support.yard import OWNER, SPEC

ROWS = 18
KINDS = {
    "file": (SPEC, {}),
    "dry run": (SPEC, {"dry_run": True}),
    "first pass": (replace(SPEC, id_column="id"), {}),
}


class Death(BaseException):
    """Nothing catches it, so it leaves what a kill would."""


def die():
    raise Death


class Planners:
    """Each plans a job of small pages until it is struck."""

    def __init__(self, yard, monkeypatch, kind):
        self._yard, self._monkeypatch, self._kind = yard, monkeypatch, kind
        for module in (planning, first_pass):
            monkeypatch.setattr(module, "PAGE_ROWS", 4)
        data = "\n".join(json.dumps({"prompt": f"row {row}", "id": str(row)}) for row in range(ROWS))
        file = files.save(yard.database, OWNER, files.NewFile("any"), io.BytesIO(data.encode()))
        spec, options = KINDS[kind]
        self.job = yard.submit([], spec, sources=[NewSource(file_id=file.id)], **options)

    def plan(self, row, fault=die):
        """`fault` strikes as the planner reads this row. Returns whether it died."""
        owner, name = (first_pass.IdCheck, "add") if self._kind == "first pass" else (passes, "parse_row")
        read = getattr(owner, name)

        def struck(*arguments, **named):
            if arguments[self._kind == "first pass"].index == row:
                fault()
            return read(*arguments, **named)

        self._yard.expire_leases()
        with self._monkeypatch.context() as patch:
            patch.setattr(owner, name, struck)
            try:
                planning.plan_next(self._yard.settings, self._yard.database)
            except Death:
                return True
        return False

    def deaths_until_end(self, row):
        deaths = 0
        while self.plan(row):
            deaths += 1
            assert deaths < 100
        return deaths

    def end(self):
        self._yard.expire_leases()
        job = self._yard.run(self.job)
        return job.errors[0].code if job.status == "failed" else job.completed


@pytest.fixture(params=KINDS)
def planners(request, yard, monkeypatch):
    return Planners(yard, monkeypatch, request.param)


def test_deaths_among_rows_that_a_planner_has_survived_do_not_count(planners):
    assert all(planners.plan(row) for row in (13, 0, 5, 11, 13, 2, 9, 0, 14, 7, 3))
    assert planners.end() == ROWS


def test_getting_further_clears_the_count(planners):
    assert all(planners.plan(row) for row in (1, 1, 1, 5, 5, 5, 17, 17, 17))
    assert planners.end() == ROWS


@pytest.mark.parametrize("row", [0, 13, 17])
def test_a_row_that_kills_every_planner_fails_its_job_after_four(planners, row):
    assert planners.deaths_until_end(row) == planning.EXHAUSTED
    assert planners.end() == "coordinator_crashed"


def test_a_row_that_kills_all_but_the_first_planner_fails_its_job_in_the_end(planners):
    assert planners.plan(13)
    assert 1 + planners.deaths_until_end(2) == planning.MAX_ATTEMPTS
    assert planners.end() == "coordinator_crashed"


def test_deaths_after_the_last_row_count(yard, monkeypatch):
    planners = Planners(yard, monkeypatch, "file")
    monkeypatch.setattr(plans, "finish", lambda *_: die())
    assert planners.deaths_until_end(None) == planning.EXHAUSTED
    assert planners.end() == "coordinator_crashed"


@pytest.mark.parametrize("taken_over", [False, True])
def test_an_outage_does_not_count_though_it_cannot_be_recorded_until_it_ends(yard, monkeypatch, taken_over):
    planners, down, write = Planners(yard, monkeypatch, "file"), threading.Event(), yard.database.write
    yard.settings = yard.settings.model_copy(update={"lease_seconds": 1})
    assert planners.plan(13)

    def unless_down():
        if down.is_set():
            raise OperationalError("", None, ConnectionError())
        return write()

    def outage():
        if taken_over:  # by a planner that dies before it comes to new rows
            yard.expire_leases()
            assert plans.claim(yard.database, 60)
        down.set()

    monkeypatch.setattr(yard.database, "write", unless_down)
    for _ in range(planning.EXHAUSTED + 1):
        assert not planners.plan(13, outage)
        excuses = [thread for thread in threading.enumerate() if thread.name == "excuse"]
        down.clear()
        for thread in excuses:
            thread.join()
    [source] = yard.records(tables.sources)
    assert (source.strikes, source.attempts) == (1, 1 + taken_over * (planning.EXHAUSTED + 1))
    assert planners.end() == ROWS


def test_a_planner_that_outlives_its_lease_has_not_died(yard, monkeypatch):
    planners = Planners(yard, monkeypatch, "file")
    for _ in range(planning.EXHAUSTED + 1):
        assert not planners.plan(13, lambda: yard.change(tables.sources, lease_token="another's"))
    assert planners.end() == ROWS
