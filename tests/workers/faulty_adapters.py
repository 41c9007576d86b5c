"""A loader for a worker's process, which cannot import a test's own module."""

from dataclasses import replace

from batchyard.engine.model_info import ModelError
from support.listed import Adapted


def load(file, options):
    """While the file exists, `sql` has no weights, and `law` is not what was listed."""
    engine, faulty = Adapted(options), file.exists()
    if faulty and "sql" in engine.adapters:
        raise ModelError("the adapter /sql has no weights")
    if faulty and "law" in engine.adapters:
        engine.adapters["law"] = replace(engine.info, revision="retrained")
    return engine
