import batchyard
import pytest
from support.models import tiny_model


@pytest.fixture(scope="session")
def served(tmp_path_factory):
    """One `batchyard.serve` for every test of this folder that only needs models to answer."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("BATCHYARD_DATA_DIR", str(tmp_path_factory.mktemp("served")))
        stack = batchyard.serve(chat=tiny_model(), embed=tiny_model("bert", "embedding"), dtype="float32")
        client = stack.__enter__()
    yield client
    stack.__exit__(None, None, None)


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("BATCHYARD_DATA_DIR", str(tmp_path / "data"))
    return tmp_path
