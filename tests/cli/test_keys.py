import json

from batchyard.cli.main import app
from click.testing import CliRunner


def test_the_list_shows_which_keys_outrank(tmp_path):
    def keys(*arguments):
        result = CliRunner().invoke(app, ["keys", *arguments, "--data-dir", str(tmp_path)])
        assert result.exit_code == 0, result.output
        return result.stdout

    keys("create", "guest")
    keys("create", "production", "--outrank")
    outranks = {"guest": False, "production": True}
    assert {key["name"]: key["outranks"] for key in json.loads(keys("list", "--json"))} == outranks
    header, _, *lines = [line.split() for line in keys("list").splitlines()]
    assert header[-1] == "outranks"
    assert {line[1]: line[-1] == "yes" for line in lines} == outranks
