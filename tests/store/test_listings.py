"""Listed models, the work that waits for them, and a worker's claims for several names."""

from collections import Counter
from dataclasses import replace

import pytest
from batchyard.engine.model_info import EngineOptions
from batchyard.store import jobs, leases, listings, models, standbys, tables
from batchyard.store.errors import Conflict
from batchyard.store.shares import Room
from batchyard.store.workers import Worker
from support import listed
from support.stand_in import StandIn, tokenizer_files
from support.yard import OWNER, SPEC

INFO = StandIn().info
ON_A_GPU = replace(INFO, dtype="bfloat16", max_length=1024)


def submit(yard, model, rows=1, **options):
    return yard.submit(rows, replace(SPEC, model=model), **options)


def load(yard, name, info=INFO, on_demand=True):
    worker = Worker(f"{name} {info.fingerprint}", name, info.fingerprint, info.max_length, on_demand)
    models.register(yard.database, name, info, tokenizer_files(), (worker, 60))
    return worker


def test_a_listing_gives_back_its_flags_and_adapters(yard):
    flags = {"stop_token_ids": (2, 11), "chat_template": "{{ é }}\0", "ignore_weights": ("a.*",)}
    listed.add(yard.database, "chat", adapters=["sql", "law"], flags=flags)
    [listing] = listings.list_all(yard.database).values()
    assert listing.options == EngineOptions("unread", lora=(("law", "/law"), ("sql", "/sql")), **flags)
    known = {model.name: (model.source, model.base) for model in models.list_all(yard.database)}
    assert (known["chat"], known["sql"], known["writer"]) == (
        ("unread", None),
        ("/sql", "chat"),
        (None, None),
    )


def test_waiting_jobs_take_the_dtype_and_length_of_the_first_load_and_keep_them(yard):
    listed.add(yard.database, "chat")
    job, options = submit(yard, "chat"), EngineOptions("folder")
    assert models.resuming(yard.database, "chat", options) == options
    worker = load(yard, "chat", ON_A_GPU)
    pinned = yard.job(job).provenance["chat"]
    assert (pinned["dtype"], pinned["max_length"]) == ("bfloat16", 1024)
    assert len(yard.claim(worker=worker)) == 1

    listed.add(yard.database, "chat")  # as a restart of `serve --on-demand` does
    assert models.resuming(yard.database, "chat", options).dtype == "bfloat16"
    with pytest.raises(Conflict, match="began with dtype bfloat16"):
        load(yard, "chat")
    load(yard, "chat", replace(ON_A_GPU, max_length=512))
    assert yard.job(job).provenance["chat"] == pinned


def test_a_job_that_reuses_answers_holds_the_first_load_to_their_dtype(yard):
    listed.add(yard.database, "chat")
    submit(yard, "chat")
    yard.change(tables.jobs, spec=replace(SPEC, model="chat", memo_file_id="file-1").dump())
    with pytest.raises(Conflict, match="began with dtype float32"):
        load(yard, "chat", ON_A_GPU)
    assert models.resuming(yard.database, "chat", EngineOptions("folder")).dtype == "float32"


def test_a_worker_on_demand_serves_only_what_is_listed_and_any_other_takes_the_name_over(yard):
    listed.add(yard.database, "chat", adapters=["sql"])
    other = replace(INFO, revision="retrained")
    with pytest.raises(Conflict, match="listed with revision stand-in, but this worker has revision retr"):
        load(yard, "chat", other)
    with pytest.raises(Conflict, match="no longer listed"):
        load(yard, "writer")
    load(yard, "chat", on_demand=False)
    assert list(listings.list_all(yard.database)) == ["chat"]
    yard.change(tables.workers, expires_at=0)
    load(yard, "chat", other, on_demand=False)
    assert listings.list_all(yard.database) == {}


def test_a_listing_is_neither_changed_nor_removed_under_its_jobs_but_may_be_while_it_is_loaded(yard):
    listed.add(yard.database, "chat", adapters=["sql", "law"])
    load(yard, "chat")
    held = [submit(yard, "chat"), submit(yard, "sql")]
    with pytest.raises(Conflict, match="chat has unfinished jobs that began with dtype float32"):
        listed.add(yard.database, "chat", adapters=["sql"], flags={"dtype": "float16"}, dtype="float16")
    jobs.cancel(yard.database, OWNER, held[0].id)
    with pytest.raises(Conflict, match="sql has unfinished jobs"):
        listed.add(yard.database, "chat", adapters=["law"])
    with pytest.raises(Conflict, match="sql has unfinished jobs"):
        models.remove(yard.database, "chat")
    with pytest.raises(Conflict, match="chat is the base of law, sql"):
        listed.add(yard.database, "other", adapters=["chat"])
    assert models.remove(yard.database, "law") == []
    assert listings.list_all(yard.database)["chat"].options.lora == (("sql", "/sql"),)
    jobs.cancel(yard.database, OWNER, held[1].id)
    assert models.remove(yard.database, "chat") == ["sql"]
    assert [model.name for model in models.list_all(yard.database)] == ["writer", "judge"]


def test_demand_counts_an_adapters_rows_for_its_base_and_no_row_that_a_worker_holds(yard):
    listed.add(yard.database, "chat", adapters=["sql"])
    listed.add(yard.database, "quiet")
    plain, tuned = submit(yard, "chat", 10), submit(yard, "sql", 3, owner="other", priority=5)
    yard.submit(7)
    yard.claim(4, load(yard, "chat"))
    assert {name: each.has_work for name, each in listings.list_all(yard.database).items()} == {
        "chat": True,
        "quiet": False,
    }
    yard.change(tables.jobs, created_at=tables.jobs.c.created_at - 1000)
    found = sorted(listings.demands(yard.database, ["chat", "sql", "quiet"]), key=lambda demand: demand.job)
    assert [(each.name, each.job, each.owner, each.rank, each.sequences) for each in found] == [
        ("chat", plain.number, OWNER, 0, 6),
        ("chat", tuned.number, "other", -5, 3),
    ]
    assert all(each.unserved_seconds == each.age_seconds >= 1000 for each in found)
    listings.note_served(yard.database, listings.list_all(yard.database)["chat"])
    assert all(each.unserved_seconds < 500 for each in listings.demands(yard.database, ["chat", "sql"]))


def test_two_free_workers_do_not_both_take_one_model(yard):
    listed.add(yard.database, "chat")
    for name in "ab":
        standbys.beat(yard.database, name, None, 0, 60)
    assert [standbys.reserve(yard.database, name, "chat", others=0) for name in "ab"] == [True, False]
    assert listings.list_all(yard.database)["chat"].workers == 1
    assert not standbys.reserve(yard.database, "b", "writer", others=0)


def test_a_failure_is_kept_until_a_load_succeeds_or_the_model_is_listed_again(yard):
    def errors():
        return [models.require(yard.database, name).load_error for name in ("chat", "sql")]

    listed.add(yard.database, "chat", adapters=["sql"])
    standbys.beat(yard.database, "a", None, 0, 60)
    listing = listings.list_all(yard.database)["chat"]
    assert models.require(yard.database, "sql").ready
    listings.note_failure(yard.database, listing, "no memory", 60)
    assert (errors(), models.require(yard.database, "sql").ready) == (["no memory"] * 2, False)
    load(yard, "chat")
    assert errors()[0] is None
    listed.add(yard.database, "chat", adapters=["sql"])
    listings.note_failure(yard.database, listing, "of the listing before", 60)
    assert errors() == [None, None]


def test_an_adapter_that_is_left_out_has_its_own_error_and_is_no_work_for_its_base(yard):
    listed.add(yard.database, "chat", adapters=["sql", "law"])
    submit(yard, "sql")
    for name in ("chat", "law"):
        load(yard, name, models.require(yard.database, name).info)
    whole = listings.list_all(yard.database)["chat"]
    listings.note_failure(yard.database, whole, "no weights", 60, "sql")
    errors = {model.name: model.load_error for model in models.list_all(yard.database) if model.load_error}
    assert errors == {"sql": "no weights"}
    rest = whole.without({"sql"})
    assert (whole.has_work, whole.workers, rest.has_work, rest.workers) == (True, 0, False, 1)
    assert rest.options.lora == (("law", "/law"),)
    assert listings.demands(yard.database, [*rest.members]) == []


def test_one_claim_mixes_a_model_with_its_adapters_by_priority_and_owner(yard):
    names = ["chat", "sql", "law"]
    listed.add(yard.database, "chat", adapters=names[1:])
    own = [load(yard, name, models.require(yard.database, name).info) for name in names]
    for name in [*names, "writer"]:
        submit(yard, name, 40)

    def claim(sequences):
        claimed = leases.claim(yard.database, own, Room(sequences, 2**30), 60)
        return Counter((lease.model, lease.shard.owner) for lease in claimed)

    assert claim(24) == {(name, OWNER): 2 for name in names}
    submit(yard, "law", 40, priority=1)
    submit(yard, "sql", 40, owner="other")
    assert claim(24) == {("law", OWNER): 3, ("sql", "other"): 3}
