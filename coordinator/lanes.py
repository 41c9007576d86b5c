"""Background threads with a cap for each key, so that what is slow holds up only its own kind."""

import logging
import threading
from collections import Counter
from collections.abc import Callable, Hashable, Mapping

from ..processes import logs
from ..store.database import UNAVAILABLE

log = logging.getLogger(__name__)


class Lanes:
    def __init__(self) -> None:
        self._open: Counter[Hashable] = Counter()
        self._lock = threading.Lock()

    def start(self, work: Callable[[], object], caps: Mapping[Hashable, int]) -> None:
        """Run `work` in a new thread, unless one of the keys has its cap of threads already."""
        with self._lock:
            if any(self._open[key] >= cap for key, cap in caps.items()):
                return
            self._open += Counter(caps.keys())
        threading.Thread(target=self._run, args=(work, caps), daemon=True).start()

    def _run(self, work: Callable[[], object], caps: Mapping[Hashable, int]) -> None:
        try:
            work()
        except UNAVAILABLE as error:  # the sweep will start the work again
            log.warning("cannot use the database", extra={"error": logs.reason(error)})
        finally:
            with self._lock:
                self._open -= Counter(caps.keys())
