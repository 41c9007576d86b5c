"""A real worker whose model is in bfloat16 by default: python -m support.slow_load NAME FILE

Its first load creates FILE, and ends when that is removed.
"""

import sys
from pathlib import Path

from batchyard.engine.model_info import EngineOptions
from support.servers import wait_for
from support.stand_in import StandIn


def load(options):
    if options.dtype is None:
        (sign := Path(options.model)).touch()
        wait_for(lambda: not sign.exists(), "the test to end the load", 300)
    return StandIn(dtype=options.dtype or "bfloat16")(options)


if __name__ == "__main__":
    from batchyard.settings import Settings
    from batchyard.workers.worker import run_worker

    run_worker(Settings(), sys.argv[1], EngineOptions(sys.argv[2]), load)
