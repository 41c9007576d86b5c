"""A real coordinator to which every file is large: python -m support.slow_planner PULSE

It stores short pages with a pause after each, and queues rows while it reads. It writes PULSE at each page.
"""

import sys
import time
from pathlib import Path

from batchyard.cli.main import main
from batchyard.coordinator import planning

PAGE_SECONDS = 0.05


def slowed(pages, pulse):
    def slow_pages(*arguments):
        for page, last in pages(*arguments):
            pulse.write_bytes(b"" if last else b".")
            yield page, last
            time.sleep(PAGE_SECONDS)

    return slow_pages


if __name__ == "__main__":
    assert planning.PAGE_ROWS and planning.WINDOW_ROWS
    planning.PAGE_ROWS, planning.WINDOW_ROWS = 20, 50
    planning._pages = slowed(planning._pages, Path(sys.argv[1]))
    sys.argv[1:] = ["coordinator"]
    main()
