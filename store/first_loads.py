"""A model is listed without its weights or its device, so its first worker settles its dtype and length.

Until then none of its rows has run, and the jobs that wait for it can take what that worker has.
"""

from dataclasses import asdict
from typing import Any

from sqlalchemy import Connection, Row, select, update

from ..engine.model_info import ModelInfo
from ..protocol.states import UNFINISHED
from ..rows.spec import JobSpec
from .tables import jobs, listings, models

_UNFINISHED = select(*jobs.c["number", "spec", "provenance"]).where(jobs.c.status.in_(UNFINISHED))


def leaves_dtype_open(connection: Connection, name: str) -> bool:
    """A job that reuses earlier answers has been checked against the provisional one, and so fixes it."""
    if connection.scalar(select(listings.c.loaded).where(listings.c.name == name)) is not False:
        return False
    return not any(JobSpec.load(job.spec).memo_file_id for job in _waiting(connection, name))


def settle(connection: Connection, name: str, info: ModelInfo) -> None:
    """The caller holds the model's lock, so no job is accepted meanwhile."""
    for job in _waiting(connection, name, lock=True):
        provenance = job.provenance | {name: asdict(info)}
        connection.execute(update(jobs).where(jobs.c.number == job.number).values(provenance=provenance))
    connection.execute(update(models).where(models.c.name == name).values(info=asdict(info)))


def _waiting(connection: Connection, name: str, *, lock: bool = False) -> list[Row[*tuple[Any, ...]]]:
    query = _UNFINISHED.order_by(jobs.c.number)
    found = connection.execute(query.with_for_update() if lock else query).all()
    return [job for job in found if name in job.provenance]
