"""The settings, with a mistake in one of them as an error of ours."""

from typing import TYPE_CHECKING, Any

from pydantic import ValidationError

from .errors import OptionError

if TYPE_CHECKING:
    from ..settings import Settings


def read_settings(**given: Any) -> "Settings":
    """What is not given, or is None, comes from its variable."""
    from ..settings import Settings  # slow to import

    try:
        return Settings(**{name: value for name, value in given.items() if value is not None})
    except ValidationError as error:
        problem = error.errors()[0]
        raise OptionError(f"BATCHYARD_{str(problem['loc'][0]).upper()}: {problem['msg']}") from None
