"""The Triton kernels. None of them waits for the host, so all can be captured in a CUDA graph."""

from .attention import attend, tiling
from .layers import gate, normalize, rotate, store
from .sampling import choose

__all__ = ["attend", "choose", "gate", "normalize", "rotate", "store", "tiling"]
