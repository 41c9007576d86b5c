import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

TESTS = Path(__file__).parents[1]


@pytest.mark.parametrize("architecture", [80, 90])
def test_every_triton_kernel_compiles(architecture):
    pytest.importorskip("triton")
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, TESTS / "support/compile_kernels.py", str(architecture)]
    built = json.loads(subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout)
    sources = "".join(path.read_text() for path in (TESTS.parent / "engine/kernels/gpu").glob("*.py"))
    assert {kernel["name"] for kernel in built} == set(re.findall(r"def (\w+_kernel)\(", sources))
    assert all(kernel["bytes"] and kernel["shared"] <= 99 * 1024 for kernel in built)
