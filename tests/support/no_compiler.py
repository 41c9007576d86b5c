"""A real worker with the Triton kernels, where there is no GPU: python -m support.no_compiler NAME FOLDER

Triton is told that it has a card. Before it asks that anything, it compiles its driver with the host's C.
"""

import sys

from batchyard.engine.model_info import EngineOptions


def load(options):
    from batchyard.engine.engine import Engine
    from batchyard.engine.kernels import checked, gpu
    from triton.backends.nvidia.driver import CudaDriver

    CudaDriver.is_active = staticmethod(lambda: True)
    checked._twins_can_serve = lambda device: False
    return Engine.load(options, gpu.TritonKernels(reproducible=False))


if __name__ == "__main__":
    from batchyard.settings import Settings
    from batchyard.workers.worker import run_worker

    run_worker(Settings(), sys.argv[1], EngineOptions(sys.argv[2], device="cpu"), load)
