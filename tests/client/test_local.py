"""`batchyard.run` and `serve` in the places where people call them: a script, a notebook and a thread."""

import os
import re
import resource
import shutil
import signal
import sqlite3
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from types import SimpleNamespace

import batchyard
import psutil
import pytest
from jupyter_client.manager import start_new_kernel
from support.commands import EXAMPLES, ROOT, environment, execute, output_of, running
from support.models import tiny_model
from support.servers import wait_for

ROWS = 200
SETUP = f"""
import batchyard, pandas as pd
frame = pd.DataFrame({{"topic": [f"town {{n}}" for n in range({ROWS})]}}, index=range({ROWS}, 0, -1))
options = dict(template="Tell of {{topic}}.", max_tokens=32, ignore_eos=True)
"""


def rows_done(folder):
    for path in folder.glob("data/runs/*/batchyard.db"):
        with closing(sqlite3.connect(path)) as database:
            return database.execute("SELECT count(*) FROM results").fetchone()[0]
    return 0


def children_of(pid):
    return {child.pid for child in psutil.Process(pid).children(recursive=True)}


@contextmanager
def notebook(folder):
    manager, kernel = start_new_kernel(startup_timeout=300, cwd=str(folder), env=environment(folder))
    try:
        yield manager, kernel
    finally:
        kernel.stop_channels()
        manager.shutdown_kernel(now=True)


def cell(kernel, code):
    """How it ended, and everything that it showed."""
    shown = []
    reply = kernel.execute_interactive(code, timeout=600, output_hook=lambda m: shown.append(m))["content"]
    return reply.get("ename", reply["status"]), shown


def test_a_killed_script_and_an_interrupted_cell_leave_no_process_and_the_same_call_resumes(tmp_path):
    call = f"out = batchyard.run(frame, model={str(tiny_model())!r}, **options"
    slowly = f"{call}, max_sequences=1)"  # tuning is no part of a job's identity
    (tmp_path / "script.py").write_text(f"print('the script runs', flush=True)\n{SETUP}\n{slowly}")
    with running(tmp_path, sys.executable, "script.py") as script:
        script.wait_for(lambda: rows_done(tmp_path), ignoring=sqlite3.OperationalError)
        script.signal(signal.SIGKILL)
        assert script.log().count("the script runs") == 1
    after_kill = rows_done(tmp_path)

    with notebook(tmp_path) as (manager, kernel), ThreadPoolExecutor() as pool:
        assert cell(kernel, SETUP)[0] == "ok"
        interrupted = pool.submit(cell, kernel, slowly)
        wait_for(lambda: rows_done(tmp_path) > after_kill or interrupted.done(), "more rows", seconds=300)
        manager.interrupt_kernel()
        assert interrupted.result()[0] == "KeyboardInterrupt"
        assert children_of(manager.provisioner.pid) == set()
        kept = rows_done(tmp_path)
        assert after_kill < kept < ROWS

        ending, shown = cell(kernel, f"{call})")
        assert ending == "ok", shown
        assert int(re.search(rf"Resuming: (\d+) of {ROWS}", str(shown))[1]) >= kept
        bars = [message for message in shown if "text/html" in message["content"].get("data", {})]
        assert [message["msg_type"] for message in bars].count("display_data") == 1
        assert f'<progress value="{ROWS}" max="{ROWS}">' in bars[-1]["content"]["data"]["text/html"]
        checks = "assert out[['topic']].equals(frame) and out['output'].notna().all()"
        assert cell(kernel, f"{checks}\nimport sys\nassert 'torch' not in sys.modules")[0] == "ok"
        assert children_of(manager.provisioner.pid) == set()
    assert not list(tmp_path.glob("data/runs/*"))


def test_a_disk_that_fills_during_a_run_is_one_line_and_a_thread_can_resume_it(home, capfd):
    texts = [f"Tell of town {number}." for number in range(ROWS)]
    options = {"model": tiny_model(), "max_tokens": 32, "ignore_eos": True}
    before, limits = children_of(os.getpid()), resource.getrlimit(resource.RLIMIT_FSIZE)
    with ThreadPoolExecutor() as pool:
        first = pool.submit(batchyard.run, texts, max_sequences=1, **options)
        wait_for(lambda: first.done() or rows_done(home), "a row", 300, ignoring=sqlite3.OperationalError)
        resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, limits[1]))
        try:
            error = first.exception(300)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert isinstance(error, batchyard.StorageError)
        assert re.fullmatch(r"Cannot write in \S+: File too large. Finished rows are kept.*", str(error))
        kept = rows_done(home)
        out = pool.submit(batchyard.run, texts, **options).result()
    assert f"Resuming: {kept} of" in capfd.readouterr().err
    assert [row["text"] for row in out if row["output"] is not None] == texts
    assert children_of(os.getpid()) == before


def test_a_nearly_full_disk_is_named_before_the_model_loads(home, monkeypatch, capfd):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1 << 20))
    with pytest.raises(batchyard.StorageError, match="No space left"):
        batchyard.run(["Why?"], model="never-loaded")
    assert capfd.readouterr() == ("", "")


def test_the_readmes_first_screen_and_the_example_run_as_scripts(tmp_path):
    start = "".join((ROOT / "README.md").read_text().splitlines(keepends=True)[:40])
    code = re.search(r"```python\n(.*?)```", start, re.DOTALL)[1]
    assert (EXAMPLES / "answer_frame.py").read_text().endswith(code)
    small = code.replace("HuggingFaceTB/SmolLM2-135M-Instruct", str(tiny_model()))
    (tmp_path / "first.py").write_text(f"{small}\nprint(answers['answer'].notna().to_dict())")
    printed = output_of(execute(tmp_path, sys.executable, "first.py"))
    assert printed.endswith("{'fr': True, 'jp': True}\n")
    assert printed.count("'fr'") == 1


def test_importing_the_client_loads_nothing_slow(tmp_path):
    code = "from batchyard import run, serve, Client, Job; import sys; print(*sys.modules)"
    loaded = set(output_of(execute(tmp_path, sys.executable, "-c", code)).split())
    assert "batchyard.client.job" in loaded
    assert not loaded & {
        "click",
        "fastapi",
        "httpx2",
        "numpy",
        "pandas",
        "pyarrow",
        "rich",
        "sqlalchemy",
        "torch",
    }


@pytest.mark.parametrize(
    ("keywords", "cause"),
    [
        ({"dtpye": "float32"}, r"`dtpye` is not an option here. Did you mean `dtype`\?"),
        ({"dtype": "int3"}, "`dtype`: .*float32"),
        ({"temperature": -1}, "temperature.*greater"),
        ({"max_tokens": 4, "dimensions": 8}, "is not a supported field"),
        ({"priority": 1}, "`priority` is for a job on a service"),
        ({"output": "nowhere/out.csv"}, "nowhere"),
    ],
)
def test_a_wrong_keyword_is_refused_before_anything_starts(home, keywords, cause):
    with pytest.raises(batchyard.OptionError, match=cause):
        batchyard.run(["Why?"], model="never-loaded", **keywords)
    assert not (home / "data").exists()


def test_serve_names_what_is_neither_a_flag_nor_a_model(home):
    with pytest.raises(batchyard.OptionError, match="`port`"), batchyard.serve(chat="m", port=8000):
        pass
    with pytest.raises(batchyard.OptionError, match="Give `serve` a model"), batchyard.serve(dtype="float32"):
        pass


def test_a_model_that_will_not_load_is_raised_and_leaves_nothing(home):
    (left_by_a_kill := home / "data/served/old").mkdir(parents=True)
    (left_by_a_kill / "batchyard.db").touch()
    (home / "empty").mkdir()
    before = children_of(os.getpid())
    with pytest.raises(batchyard.StackError, match="empty"), batchyard.serve(chat=home / "empty"):
        pass
    assert children_of(os.getpid()) == before
    assert not list(home.glob("data/served/*"))


def test_a_terminal_gets_a_bar_that_is_cleared_at_the_end(served, monkeypatch, capsys):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    served.run(["a", "b"], model="embed", progress=False)
    assert capsys.readouterr() == ("", "")
    served.run(["a", "b"], model="embed")
    *_, last, blank, end = capsys.readouterr().err.split("\r")
    assert re.match(r"100%\|.*\| 2 of 2 rows", last)
    assert (blank.strip(), end) == ("", "")


def test_threads_share_one_served_client(served):
    batches = [[f"text {number}"] * (number + 1) for number in range(4)]
    with ThreadPoolExecutor() as pool:
        outs = pool.map(lambda texts: served.run(texts, model="embed"), batches)
        assert [[row["text"] for row in out] for out in outs] == batches
