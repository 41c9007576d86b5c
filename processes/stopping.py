"""How a service process ends: on a signal, and in bounded time."""

import os
import signal
import threading

DEADLINE_SECONDS = 9


def stop_on_signal() -> threading.Event:
    """SIGTERM or SIGINT sets the event. Should a frozen server then hold the process up, it ends anyway."""
    stopping = threading.Event()

    def stop() -> None:
        stopping.set()
        threading.Event().wait(DEADLINE_SECONDS)
        os._exit(1)

    for number in (signal.SIGTERM, signal.SIGINT):
        # In a thread, because the handler may interrupt the main thread while that holds the event's lock.
        signal.signal(number, lambda *_: threading.Thread(target=stop, daemon=True).start())
    return stopping
