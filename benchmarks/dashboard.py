"""How long a job's page takes with a thousand rows and with a million, in Chromium over a real API process.

    python benchmarks/dashboard.py

A job of three rows runs, one of them cut and one failed, and SQL then copies their rows and results. In one
large job, ten rows failed and ten were cut. In the other, all but ten failed, for thirty causes. PostgreSQL
has no statistics on them, as with a job that has just run, unless --analyze is given.
"""

import argparse
import shutil
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from playwright.sync_api import Browser, Page, sync_playwright
from sqlalchemy import text

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))

from support.local_api import envelope
from support.servers import Postgres, Redis
from support.stack import Stack

RARE_ROWS = 10
CAUSES = 30
PROMPT = "Say in a few sentences why the tide comes in twice a day, for somebody who has never seen the sea. "
SUCCEEDED, CUT, FAILED = range(3)
_NUMBERS = "WITH RECURSIVE n(i) AS (SELECT 3 UNION ALL SELECT i + 1 FROM n WHERE i + 1 < :rows)"


@contextmanager
def open_stack(database: str) -> Iterator[Stack]:
    with ExitStack() as exits:
        urls = {}
        if database == "postgresql":
            exits.callback((postgres := Postgres()).remove)
            exits.callback((redis := Redis()).stop)
            urls = {"database_url": postgres.new_url(), "broker_url": redis.new_url()}
        stack = exits.enter_context(Stack(exits.enter_context(tempfile.TemporaryDirectory()), **urls))
        if urls:
            with stack.database.write() as connection:
                for table in ("rows", "results"):
                    connection.exec_driver_sql(f"ALTER TABLE {table} SET (autovacuum_enabled = off)")
        stack.start_api()
        stack.start_stand_in("chat", answer_tokens=200)
        stack.wait_until_ready("chat")
        yield stack


def job_of(stack: Stack, rows: int, usual: int, rare: int) -> str:
    """Its rows are copies of the `usual` one, but for a few late ones that are `rare` or cut."""
    inputs = [
        {"id": 1, "prompt": PROMPT},
        envelope("cut", PROMPT, max_tokens=50),
        {"id": 3, "question": PROMPT},
    ]
    job_id = stack.wait_for_end(stack.submit(model="chat", inputs=inputs, params={"max_tokens": 256}))["id"]
    like = f"CASE (:rows - 1 - i) / {RARE_ROWS} WHEN 0 THEN {rare} WHEN 1 THEN {CUT} ELSE {usual} END"
    with stack.database.write() as connection:
        job, source = connection.execute(
            text("SELECT job, sources.number FROM sources, jobs WHERE job = jobs.number AND id = :id"),
            {"id": job_id},
        ).one()
        for statement in (
            f"""{_NUMBERS} INSERT INTO rows (source, position, line, data) SELECT source, i, i + 1, data
            FROM n CROSS JOIN (SELECT * FROM rows WHERE source = :source AND position < 3) first
            WHERE position = {like}""",
            f"""{_NUMBERS} INSERT INTO results
            (job, "index", seq, size, status_code, created_at, cause, custom_id, columns, body, cut)
            SELECT job, i, i + 1, size, status_code, created_at + i / 1000.0, cause || (i % {CAUSES}),
            custom_id, columns, body, cut
            FROM n CROSS JOIN (SELECT * FROM results WHERE job = :job AND "index" < 3) first
            WHERE "index" = {like}""",
            "UPDATE sources SET rows = :rows, span = :rows, stored_until = :rows WHERE number = :source",
            """UPDATE jobs SET total = :rows, last_seq = :rows,
            failed = (SELECT count(cause) FROM results WHERE job = :job) WHERE number = :job""",
            "UPDATE jobs SET completed = total - failed WHERE number = :job",
        ):
            connection.execute(text(statement), {"rows": rows, "job": job, "source": source})
    return str(job_id)


def visit(page: Page, url: str, rows: int) -> dict[str, float]:
    """Milliseconds from each action until the page shows its outcome, the driver's own delay included."""
    times = {}

    def timed(name: str, action: Callable[[], object], shown: str) -> None:
        began = time.perf_counter()
        action()
        page.wait_for_function("selector => document.querySelector(selector)", arg=shown, polling=2)
        times[name] = (time.perf_counter() - began) * 1000

    def press(selector: str) -> Callable[[], object]:
        return lambda: page.dispatch_event(selector, "click")

    def row(index: int) -> str:
        return f'.sheet tr[data-index="{index}"]'

    def jump(unit: str, number: int) -> Callable[[], object]:
        page.select_option(".jump select", unit)
        page.fill(".jump input", str(number))
        return press(".jump button")

    timed("Open the page", lambda: page.goto(url), row(0))
    opened = time.perf_counter() - times["Open the page"] / 1000
    page.wait_for_function("() => document.querySelector('a[href*=like]')", polling=2)
    page.wait_for_function("() => document.querySelector('.chart rect')", polling=2)
    times["and its causes and charts"] = (time.perf_counter() - opened) * 1000
    timed("Next page", press(".pager :text('Next')"), row(25))
    timed("Last page", press(".pager :text('Last')"), row(rows - 1))
    timed("Go to a row", jump("row", rows // 2), row(rows // 2))
    timed("Go to a line", jump("line", rows // 3 + 1), row(rows // 3))
    timed("Open a row", press(f"{row(rows // 3)} a"), "dialog section")
    page.keyboard.press("Escape")
    for name in ("Failed", "Cut", "Succeeded"):
        done = f'.filters a[aria-current][href$="{name.lower()}"]'
        timed(
            f"{name} rows",
            press(f".filters :text('{name}')"),
            f".reader:has({done}) .sheet[aria-busy=false]",
        )
    shown = ".reader:not(:has(.filters [aria-current])) .sheet[aria-busy=false]"
    timed("One cause's rows", press("a[href*=like] >> nth=-1"), shown)
    return times


def measure(browser: Browser, database: str, options: argparse.Namespace) -> None:
    with open_stack(database) as stack:
        cases = [
            (1000, SUCCEEDED, FAILED),
            (options.rows, SUCCEEDED, FAILED),
            (options.rows, FAILED, SUCCEEDED),
        ]
        jobs = {job_of(stack, *case): case[0] for case in cases}
        if options.analyze:
            with stack.database.write() as connection:
                connection.exec_driver_sql("ANALYZE")
        columns = []
        for job_id, rows in jobs.items():
            visits = []
            for _ in range(options.repeats):
                with browser.new_context() as context:
                    visits.append(visit(context.new_page(), f"{stack.url}/#/jobs/{job_id}", rows))
            columns.append({name: statistics.median(each[name] for each in visits) for name in visits[0]})
    print(f"{database + ', ms':<28}{'1,000 rows':>12}{options.rows:>12,}{'most failed':>14}")
    for name in columns[0]:
        print(
            f"  {name:<26}{columns[0][name]:>12,.0f}{columns[1][name]:>12,.0f}{columns[2][name]:>14,.0f}",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "--database", choices=["sqlite", "postgresql"], nargs="+", default=["sqlite", "postgresql"]
    )
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--analyze", action="store_true")
    options = parser.parse_args()
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=["--disable-quic"]
        )
        for database in options.database:
            measure(browser, database, options)


if __name__ == "__main__":
    main()
