"""Which model answers a route at the root, where a request need not name one."""

from collections.abc import Callable

from ...protocol.errors import RequestError
from ...store import models
from ...store.database import Database


def choose_model(
    database: Database, name: str | None, wanted: str, fits: Callable[[models.Model], bool]
) -> models.Model:
    """The oldest that fits, preferring one with a worker, then a generator, as evaluation clients mean."""
    if name is not None:
        return models.require(database, name)
    fitting = filter(fits, models.list_all(database))
    if model := min(fitting, key=lambda model: (not model.ready, model.kind != "generation"), default=None):
        return model
    raise RequestError(f"no {wanted} is served here", status_code=404, code="model_not_found", param="model")
