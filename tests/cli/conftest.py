import subprocess
import sys

import pytest
from batchyard.cli.main import main


@pytest.fixture
def call(tmp_path, monkeypatch, capsys):
    """Runs a command in this process, which spares it the imports."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("BATCHYARD_DATA_DIR", str(tmp_path / "data"))

    def call(*arguments):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["batchyard", *map(str, arguments)])
        with pytest.raises(SystemExit) as end:
            main()
        return subprocess.CompletedProcess(arguments, end.value.code or 0, *capsys.readouterr())

    return call
