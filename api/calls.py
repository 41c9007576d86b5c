"""A synchronous call is a hidden job of one row, ahead of all others, kept while its caller waits."""

import asyncio
import json
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from ..protocol import strict_json
from ..protocol.bodies import ENDPOINT_KINDS, Endpoint
from ..protocol.errors import RequestError
from ..rows.spec import JobSpec
from ..store import results, retention
from ..store.database import UNAVAILABLE
from ..store.jobs import CALL_PRIORITY, Job, NewJob
from .intake import Intake

POLL_SECONDS = 0.025


class Calls:
    def __init__(self, intake: Intake) -> None:
        self._intake = intake
        self._threads = ThreadPoolExecutor(4, "calls")
        self._waiting: dict[int, asyncio.Future[bytes]] = {}  # by job number
        self._watcher: asyncio.Task[None] | None = None

    async def call(
        self, owner: str, model: str, endpoint: Endpoint, body: dict[str, Any]
    ) -> tuple[int, dict[str, Any]]:
        """The status code and body of the reply. Cancelling the task that awaits this aborts the call."""
        seconds = self._intake.settings.call_timeout_seconds
        spec = JobSpec(ENDPOINT_KINDS[endpoint], model, endpoint, endpoint_fixed=True)
        new = NewJob(owner, spec, priority=CALL_PRIORITY, window_seconds=seconds, synchronous=True)
        submitted = self._threads.submit(self._intake.submit, new, [strict_json.dumps({"body": body})])
        try:
            async with asyncio.timeout(seconds):
                line = await self._result(await asyncio.wrap_future(submitted))
        except TimeoutError:
            message = (
                f"no answer within {seconds:g} seconds (BATCHYARD_CALL_TIMEOUT_SECONDS); submit a job instead"
            )
            raise RequestError(message, status_code=504, code="timeout") from None
        finally:
            submitted.add_done_callback(self._remove)
        response = json.loads(line)["response"]
        return response["status_code"], response["body"]

    async def _result(self, job: Job) -> bytes:
        answer = self._waiting[job.number] = asyncio.Future[bytes]()
        if self._watcher is None or self._watcher.done():
            self._watcher = asyncio.create_task(self._watch())
        try:
            return await answer
        finally:
            del self._waiting[job.number]

    async def _watch(self) -> None:
        """One query serves every waiting call."""
        while self._waiting:
            await asyncio.sleep(POLL_SECONDS)
            with suppress(*UNAVAILABLE):
                lines = await asyncio.to_thread(
                    results.first_lines, self._intake.database, list(self._waiting)
                )
                for number, line in lines.items():
                    if (answer := self._waiting.get(number)) and not answer.done():
                        answer.set_result(line)

    def _remove(self, submitted: Future[Job]) -> None:
        if not submitted.cancelled() and submitted.exception() is None:
            self._threads.submit(retention.remove_call, self._intake.database, submitted.result().number)
