"""The pool in which Celery runs our tasks.

Celery's own thread pool goes on reading tickets while it is full, so they wait behind long tasks though
another process is idle. It also keeps a process from ending before its tasks, and ours may be cut short.
"""

import os
import threading
import time
from collections.abc import Callable
from typing import Any

from celery.concurrency.base import BasePool, apply_target


class Pool(BasePool):  # type: ignore[misc]
    body_can_be_buffer = True
    signal_safe = False

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._running = 0
        self._changed = threading.Condition()

    def on_apply(
        self,
        target: Callable[..., object],
        args: Any,
        kwargs: Any,
        *,
        callback: Callable[..., None],
        accept_callback: Callable[[int, float], None],
        **_: object,
    ) -> None:
        """Celery's consumer calls this with each ticket, and reads the next only once it has returned."""
        accept_callback(os.getpid(), time.monotonic())  # the ack, which belongs in the consumer's thread
        with self._changed:
            self._changed.wait_for(
                lambda: self.try_start(lambda: apply_target(target, args, kwargs, callback))
            )
            self._changed.wait_for(lambda: self._running < self.limit)

    def try_start(self, work: Callable[[], object]) -> bool:
        """False if every slot is taken."""
        with self._changed:
            if self._running == self.limit:
                return False
            threading.Thread(target=self._run, args=(work,), name="task", daemon=True).start()
            self._running += 1
            return True

    def _run(self, work: Callable[[], object]) -> None:
        try:
            self.app.set_current()
            work()
        finally:
            with self._changed:
                self._running -= 1
                self._changed.notify()
