"""The C++ kernels. They run on torch's own OpenMP threads."""

from .activations import STEADY
from .compiler import obstacle
from .layers import attend, convolve, gate, normalize, normalize_gated, recur, rotate, store, tiling
from .linear import Arithmetic, experts, linear
from .low_rank import low_rank
from .sampling import adjust, choose

__all__ = [
    "STEADY", "Arithmetic", "adjust", "attend", "choose", "convolve", "experts", "gate", "linear",
    "low_rank", "normalize", "normalize_gated", "obstacle", "recur", "rotate", "store", "tiling",
]  # fmt: skip
