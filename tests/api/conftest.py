import pytest
from batchyard.settings import Settings
from support.local_api import local_api


@pytest.fixture
def api(settings):
    """On each database."""
    with local_api(settings) as api:
        yield api


@pytest.fixture
def embedded(tmp_path):
    """Settings for what does not depend on the database."""
    return Settings(data_dir=tmp_path)
