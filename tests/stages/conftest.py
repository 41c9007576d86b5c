import pytest
from batchyard.settings import Settings
from support.local_api import local_api


@pytest.fixture(scope="module")
def api(tmp_path_factory):
    """On SQLite, for what does not depend on the database."""
    with local_api(Settings(data_dir=tmp_path_factory.mktemp("stages"))) as api:
        yield api
