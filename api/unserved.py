"""The refusal of a single request for a model that no worker will answer for."""

from ..protocol.errors import RequestError
from ..store.models import Model


def unserved(model: Model) -> RequestError:
    if model.load_error:
        code, message = "load_failed", f"{model.name} could not be loaded: {model.load_error}"
    else:
        code = "no_worker"
        message = f"no worker for {model.name} is running; start one, or submit a job, which waits"
    return RequestError(message, status_code=503, code=code, headers={"Retry-After": "10"})
