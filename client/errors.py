"""What the client raises. A message is one line that names the cause and the remedy.

It names an option in backticks, as `input_column`, which the command line shows as its flag.
"""

import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager


class BatchyardError(Exception):
    """The root of every error that batchyard raises on purpose."""


class OptionError(BatchyardError, TypeError, ValueError):
    """A keyword is unknown, or its value is not one that it takes."""


class InputError(BatchyardError, ValueError):
    """The input as a whole is refused, and no row has run."""


class StorageError(BatchyardError, OSError):
    """A file cannot be written, as on a full disk. Finished rows and an earlier output are kept."""


class StackError(BatchyardError):
    """A model will not load on this machine, or a part of the embedded stack cannot be kept running."""


class ServiceError(BatchyardError):
    """The service refused a call. `status_code` and `code` are those of its reply, if there was one."""

    def __init__(self, message: str, status_code: int | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status_code = status_code
        self.code = code


class AuthenticationError(ServiceError):
    """The API key is missing, unknown or revoked."""


class UnavailableError(ServiceError):
    """The service stayed down or busy through every retry. The same call may work later."""


class FailedRowsWarning(UserWarning):
    """Some rows have `error` set, in place of an answer."""


def cannot_update(output: object, cause: str) -> OptionError:
    remedy = "To run every row again, leave `update` out or give another `output`."
    return OptionError(f"Cannot update {output}: {cause}. {remedy}")


@contextmanager
def writing(what: object, remedy: str = "") -> Iterator[None]:
    """Says what was being written when the system refused."""
    try:
        yield
    except (BatchyardError, BrokenPipeError):
        raise
    except OSError as error:
        raise StorageError(f"Cannot write {what}: {error.strerror or error}. {remedy}".strip()) from None


def writing_temporary(what: str) -> AbstractContextManager[None]:
    return writing(f"{what} to {tempfile.gettempdir()}", "Make room there, or set TMPDIR.")
