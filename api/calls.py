"""A single request is a hidden job of one row, ahead of all others, kept while its caller waits."""

import asyncio
import itertools
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from ..protocol import strict_json
from ..protocol.bodies import ENDPOINT_KINDS, Endpoint
from ..protocol.errors import RequestError
from ..rows.results import RowResult
from ..rows.spec import JobSpec
from ..stages.recipes import stages_for
from ..store import models, results, retention
from ..store.database import UNAVAILABLE
from ..store.job_records import CALL_TIER, Job, Terms
from ..store.jobs import NewJob
from .intake import Intake
from .unserved import unserved

POLL_SECONDS = 0.025
POLLS_PER_LOOK = 20  # at whether a model has failed to load


class Calls:
    def __init__(self, intake: Intake) -> None:
        self._intake = intake
        self._threads = ThreadPoolExecutor(4, "calls")
        self._waiting: dict[int, tuple[str, asyncio.Future[RowResult]]] = {}  # by job number, with its model
        self._watcher: asyncio.Task[None] | None = None

    async def call(
        self, owner: str, model: str, endpoint: Endpoint, body: dict[str, Any]
    ) -> tuple[int, dict[str, Any]]:
        """The status code and body of the reply. Cancelling the task that awaits this aborts the call."""
        seconds = self._intake.settings.call_timeout_seconds
        spec = JobSpec(ENDPOINT_KINDS[endpoint], model, endpoint, endpoint_fixed=True)
        stages, terms = stages_for(spec.kind, model, {}), Terms(tier=CALL_TIER, hidden=True)
        new = NewJob(owner, spec, stages, terms, window_seconds=seconds)
        submitted = self._threads.submit(self._intake.call, new, strict_json.dumps({"body": body}))
        try:
            async with asyncio.timeout(seconds):
                result = await self._result(await asyncio.wrap_future(submitted))
        except TimeoutError:
            message = (
                f"no answer within {seconds:g} seconds (BATCHYARD_CALL_TIMEOUT_SECONDS); submit a job instead"
            )
            raise RequestError(message, status_code=504, code="timeout") from None
        finally:
            submitted.add_done_callback(self._remove)
        return result.status_code, strict_json.load_own(result.reply())

    async def _result(self, job: Job) -> RowResult:
        answer = asyncio.Future[RowResult]()
        self._waiting[job.number] = job.spec.model, answer
        if self._watcher is None or self._watcher.done():
            self._watcher = asyncio.create_task(self._watch())
        try:
            return await answer
        finally:
            del self._waiting[job.number]

    async def _watch(self) -> None:
        """One query serves every waiting call."""
        polls = itertools.count(1)
        while self._waiting:
            await asyncio.sleep(POLL_SECONDS)
            with suppress(*UNAVAILABLE):
                found = await asyncio.to_thread(results.firsts, self._intake.database, list(self._waiting))
                for number, (_, answer) in self._waiting.items():
                    if number in found and not answer.done():
                        answer.set_result(found[number])
                if next(polls) % POLLS_PER_LOOK == 0:
                    await self._refuse_unloadable()

    async def _refuse_unloadable(self) -> None:
        known = await asyncio.to_thread(models.list_all, self._intake.database)
        failed = {model.name: model for model in known if model.load_error and not model.ready}
        for name, answer in self._waiting.values():
            if name in failed and not answer.done():
                answer.set_exception(unserved(failed[name]))

    def _remove(self, submitted: Future[Job]) -> None:
        if not submitted.cancelled() and submitted.exception() is None:
            self._threads.submit(retention.remove_call, self._intake.database, submitted.result().number)
