"""Keeps a coordinator's lease while it works, and clears its record when an outage has stopped it."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from ..store.database import UNAVAILABLE


@contextmanager
def renewing(renew: Callable[[float], None], lease_seconds: float) -> Iterator[None]:
    """The one keeper of the lease, since any read, sort or upload can outlast it."""
    done = threading.Event()

    def keep() -> None:
        while not done.wait(lease_seconds / 3):
            with suppress(*UNAVAILABLE):  # the holder's next write meets the same
                renew(lease_seconds)

    threading.Thread(target=keep, name="lease", daemon=True).start()
    try:
        yield
    finally:
        done.set()


def once_available(write: Callable[[], None], lease_seconds: float) -> None:
    """Write now, or else in the background as soon as the database is back. Nothing is claimed meanwhile."""

    def succeeds() -> bool:
        with suppress(*UNAVAILABLE):
            write()
            return True
        return False

    def insist() -> None:
        while not succeeds():
            time.sleep(lease_seconds / 30)

    if not succeeds():
        threading.Thread(target=insist, name="excuse", daemon=True).start()
