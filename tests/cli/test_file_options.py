from batchyard.cli import flags
from batchyard.client import local as local_job
from support.commands import batchyard, read_rows
from support.models import tiny_model


def test_file_options_change_the_name_of_a_runs_folder_only_when_they_are_given(tmp_path):
    (rows := tmp_path / "rows.csv").write_text("text\nHi\n")

    def folder(**given):
        return local_job._identity(
            rows, flags.job_flags("m") | flags.file_flags(**given), flags.engine_flags()
        )

    assert folder() == "9f6440cb8a1992448c5ec4f7"  # as version 0.1.0 names it
    assert len({folder(), folder(column_names="a"), folder(skip_lines=1), folder(sheet="a")}) == 4


def test_run_takes_a_table_with_a_title_and_no_header_and_tells_of_a_skipped_record(tmp_path):
    (tmp_path / "rows.csv").write_text("Towns\n1,Brest\n,\n2,Cork\n")
    options = ["--column-names", "id, text", "--skip-lines", "1", "-p", "max_tokens=2", "-o", "out.jsonl"]
    result = batchyard(tmp_path, "run", "rows.csv", "-m", tiny_model(), *options)
    assert result.returncode == 0, result.stderr
    assert [row["columns"]["text"] for row in read_rows(tmp_path / "out.jsonl")] == ["Brest", "Cork"]
    assert "line 3: a record of empty cells is skipped" in result.stderr
