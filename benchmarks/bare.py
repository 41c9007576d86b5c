"""Makes a checkout importable as `batchyard` where it is not installed, here and in child processes."""

import os
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]

if find_spec("batchyard") is None:
    _folder = tempfile.mkdtemp(prefix="batchyard-path-")
    Path(_folder, "batchyard").symlink_to(ROOT)
    sys.path.append(_folder)
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), _folder]))
