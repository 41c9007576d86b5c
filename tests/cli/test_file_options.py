from support.commands import batchyard, read_rows
from support.models import tiny_model


def test_run_takes_a_table_with_a_title_and_no_header_and_tells_of_a_skipped_record(tmp_path):
    (tmp_path / "rows.csv").write_text("Towns\n1,Brest\n,\n2,Cork\n")
    options = ["--column-names", "id, text", "--skip-lines", "1", "-p", "max_tokens=2", "-o", "out.jsonl"]
    result = batchyard(tmp_path, "run", "rows.csv", "-m", tiny_model(), *options)
    assert result.returncode == 0, result.stderr
    assert [row["columns"]["text"] for row in read_rows(tmp_path / "out.jsonl")] == ["Brest", "Cork"]
    assert "line 3: a record of empty cells is skipped" in result.stderr
