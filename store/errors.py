"""What the store refuses. Each message is for the user, and names the remedy."""


class StoreError(Exception):
    def __init__(self, message: str, *, code: str | None = None, param: str | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.code = code
        self.param = param


class NotFound(StoreError):
    """There is no such thing, or it is another owner's."""


class Conflict(StoreError):
    """What is stored does not allow the change."""


class Invalid(StoreError):
    """The value cannot be stored as it was given."""
