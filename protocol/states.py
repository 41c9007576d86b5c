"""The states that a job and a webhook delivery pass through."""

from enum import StrEnum


class Status(StrEnum):
    """OpenAI's batch statuses."""

    VALIDATING = "validating"
    IN_PROGRESS = "in_progress"
    FINALIZING = "finalizing"  # only with an `output_url`: every row is done, and the parts are being written
    CANCELLING = "cancelling"  # cancelled before its rows were all read
    COMPLETED = "completed"
    FAILED = "failed"  # the input as a whole was refused, or the parts could not be written
    CANCELLED = "cancelled"
    EXPIRED = "expired"

    @property
    def ended(self) -> bool:
        return self not in UNFINISHED


UNPLANNED = (Status.VALIDATING, Status.CANCELLING)
UNFINISHED = (*UNPLANNED, Status.IN_PROGRESS, Status.FINALIZING)


class DeliveryState(StrEnum):
    PENDING = "pending"
    DELIVERED = "delivered"
    FAILED = "failed"
