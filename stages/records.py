"""What an operation is. A row is a list of *records*, and each stage maps that list to a new one."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

from ..engine.model_info import Kind, ModelInfo
from ..protocol.bodies import Endpoint
from ..translation import Reply
from .cells import Cells, Record
from .columns import Columns

Records = Sequence[Record]
StageType = TypeVar("StageType")


class Ask(NamedTuple):
    """A request to the stage's model."""

    endpoint: Endpoint
    body: dict[str, Any]


class Operation(Generic[StageType]):
    """One stage of one job. RequestError refuses the job in `declare` and `check`, and elsewhere fails a row.

    No method is called for a row that has no records left.
    """

    kinds: ClassVar[tuple[Kind, ...]] = ()  # of the models that it can use
    endpoint: Endpoint | None = None  # that it asks. Without one, it runs wherever its row happens to be
    drops: ClassVar[bool] = False  # the records that it does not pass on count as dropped
    sequences = 1  # that it runs for each record

    def __init__(self, stage: StageType, model: ModelInfo | None) -> None:
        """`model` is None if it has none, and also where a job is looked at before its models load."""
        self.stage = stage
        self.model = model

    def declare(self, columns: Columns) -> None:
        """Says what it reads and adds. It runs whenever a worker takes up the job, so it must be quick."""

    def check(self, max_n: int) -> None:
        """Whatever else can be refused without the rows. It runs once, when the job is made."""

    def ask(self, row: Cells, records: Records) -> Sequence[Ask]:
        return ()

    def apply(self, row: Cells, records: Records, replies: Sequence[Reply]) -> Records:
        """Given a reply to each `Ask`. It makes new records, and changes none."""
        raise NotImplementedError


def extras(output: str, answer: Mapping[str, Any], names: Sequence[str]) -> Record:
    """What only some answers have, as `OUTPUT_NAME`."""
    return {f"{output}_{name}": answer[name] for name in names if answer.get(name) is not None}
