"""`--quantize fp8`: which weights it rounds, and how."""

import re

import torch
from torch import Tensor

from ..kernels.quantised import Quantised, stacked

LARGEST = torch.finfo(torch.float8_e4m3fn).max
# Published FP8 checkpoints leave these as they are too: what reads images or sound, and what steers tokens.
_DELICATE = re.compile(
    r"vis(ual|ion)|audio|projector|connector|pooler|router|[._]gate$|in_proj_[ab]$|dt_proj$"
)


def is_rounded(module: str) -> bool:
    """`module` is the name of a linear layer or of experts, within the model's body."""
    return not _DELICATE.search(module)


def rounded(weight: Tensor) -> Quantised:
    """With a scale for each row."""
    if weight.ndim == 3:
        experts = stacked([rounded(expert) for expert in weight])
        assert isinstance(experts, Quantised)
        return experts
    exact = weight.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
    scales = exact.abs().amax(-1, keepdim=True).clamp_(min=1e-30) / LARGEST
    codes = exact.div_(scales).clamp_(-LARGEST, LARGEST).to(torch.float8_e4m3fn).view(torch.uint8)
    return Quantised("e4m3", codes, scales, weight.shape[-1], weight.dtype, rounds_inputs=True)
