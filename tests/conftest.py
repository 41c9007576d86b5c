"""Fixtures for both databases and Redis. They import late, so the engine's tests need none of this."""

import os
import signal

os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # test processes share the cores, so none may spin

import pytest
from batchyard.engine.slow_imports import slow_imports

with slow_imports():
    import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when triton is imported, which transformers does too

for variable in [name for name in os.environ if name.startswith(("BATCHYARD_", "AWS_"))]:
    del os.environ[variable]  # the tests must never reach a developer's own service or buckets
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"

# A shell's background job ignores Ctrl-C, and the commands under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:  # likewise under nohup; a handler is not inherited
    signal.signal(signal.SIGHUP, lambda *_: None)


def pytest_addoption(parser):
    parser.addoption("--fault-rounds", type=int, default=1, help="repeat each fault with this many seeds")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    with slow_imports():
        return (yield)


def pytest_make_parametrize_id(val, argname):
    """Parallel runs need the same test names in every process, and bytes such as gzip's hold the time."""
    return argname if isinstance(val, bytes) else None


def pytest_generate_tests(metafunc):
    if "fault_seed" in metafunc.fixturenames:
        metafunc.parametrize("fault_seed", range(metafunc.config.getoption("fault_rounds")))


@pytest.fixture(scope="session")
def postgres():
    from support.servers import Postgres

    server = Postgres()
    yield server
    server.remove()


@pytest.fixture(scope="session")
def redis_server():
    from support.servers import Redis

    server = Redis()
    yield server
    server.stop()


@pytest.fixture(scope="session")
def s3_server():
    from support.buckets import S3Server

    server = S3Server()
    yield server
    server.remove()


@pytest.fixture
def bucket(s3_server, monkeypatch):
    """The URL of an empty folder in a bucket. This process and its children have the keys to it."""
    for name, value in s3_server.environment().items():
        monkeypatch.setenv(name, value)
    return s3_server.new_url()


@pytest.fixture(params=["disk", "s3"])
def place(request, tmp_path):
    """An empty folder of each kind."""
    from support.buckets import InBucket, OnDisk

    if request.param == "disk":
        return OnDisk(tmp_path / "place")
    return InBucket(request.getfixturevalue("s3_server"), request.getfixturevalue("bucket") + "/place")


@pytest.fixture(params=["sqlite", "postgresql"])
def settings(request, tmp_path):
    """An empty database of each kind, with the embedded broker."""
    from batchyard.settings import Settings

    url = request.getfixturevalue("postgres").new_url() if request.param == "postgresql" else None
    return Settings(data_dir=tmp_path / "data", database_url=url)


@pytest.fixture
def database(settings):
    """The database of `settings`, migrated."""
    from batchyard.store.database import Database
    from batchyard.store.schema import migrate

    database = Database(settings)
    migrate(database)
    yield database
    database.close()


@pytest.fixture
def yard(settings, database):
    from support.yard import Yard

    yard = Yard(settings, database)
    yield yard
    yard.intake.close()
