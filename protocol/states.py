"""The states that a job and a webhook delivery pass through."""

from enum import StrEnum


class Status(StrEnum):
    """OpenAI's batch statuses, less `finalizing`: the write of the last result also ends the job."""

    VALIDATING = "validating"
    IN_PROGRESS = "in_progress"
    CANCELLING = "cancelling"  # cancelled before its rows were all read
    COMPLETED = "completed"
    FAILED = "failed"  # the input as a whole was refused, and no row ran
    CANCELLED = "cancelled"
    EXPIRED = "expired"

    @property
    def ended(self) -> bool:
        return self not in UNFINISHED


UNPLANNED = (Status.VALIDATING, Status.CANCELLING)
UNFINISHED = (*UNPLANNED, Status.IN_PROGRESS)


class DeliveryState(StrEnum):
    PENDING = "pending"
    DELIVERED = "delivered"
    FAILED = "failed"
