"""The Triton kernels. None of them waits for the host, so all can be captured in a CUDA graph."""

from torch import Tensor

from .. import twins
from ..interface import After, Product
from ..twins import adjust
from .attention import attend, tiling
from .experts import experts
from .layers import gate, normalize, normalize_gated, rotate, store
from .recurrent import convolve, recur
from .sampling import choose


def linear(weight: Tensor, bias: Tensor | None, after: After = None) -> Product:
    return twins.followed(twins.linear(weight, bias), after, gate)  # cuBLAS


__all__ = [
    "adjust", "attend", "choose", "convolve", "experts", "gate", "linear", "normalize", "normalize_gated",
    "recur", "rotate", "store", "tiling",
]  # fmt: skip
