"""The kernels for adapters' terms, against the weights multiplied out."""

import pytest
import torch
from batchyard.engine.kernels import twins
from batchyard.engine.kernels.interface import Gate
from batchyard.engine.kernels.low_rank import Term

WIDTH = 300
# Each adapter's (rank, first column, columns). The first is the base, which has none.
SHAPES = [[], [(1, 0, WIDTH)], [(16, 0, 7), (33, 7, 150), (5, 200, 100)], [], [(8, 141, 3)]]


def case(depth, rows, dtype, device):
    seeded = torch.Generator().manual_seed(depth)

    def random(*shape, scale=1.0):
        return (torch.randn(shape, generator=seeded) * scale).to(device, dtype)

    terms = [
        [
            Term(random(rank, depth, scale=depth**-0.5), random(n, rank, scale=0.3), first)
            for rank, first, n in own
        ]
        for own in SHAPES
    ]
    adapters = torch.randint(len(SHAPES), (rows,), generator=seeded, dtype=torch.int32).to(device)
    return terms, random(rows, WIDTH), random(rows, depth), adapters


def multiplied_out(terms, out, x, adapters, after):
    weights = x.new_zeros((len(terms), WIDTH, x.shape[1]), dtype=torch.float32)
    for weight, own in zip(weights, terms, strict=True):
        for down, up, first in own:
            weight[first : first + len(up)] = up.float() @ down.float()
    total = out.float() + (weights[adapters.long()] @ x.float()[..., None])[..., 0]
    return twins.followed(lambda same: same, after)(total)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("depth", "rows", "after"), [(37, 70, Gate("silu")), (1100, 9, None), (64, 1, "gelu")]
)
def test_each_row_gets_its_own_adapters_terms(target, dtype, depth, rows, after):
    dtype = torch.float16 if target.name == "interpreter" and dtype == torch.bfloat16 else dtype
    terms, out, x, adapters = case(depth, rows, dtype, target.device)
    expected = multiplied_out(terms, out, x, adapters, after)
    margin = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 2e-2}[dtype] * float(
        expected.abs().max()
    )
    for kernels in (target.kernels, twins):
        found = kernels.low_rank(terms, after)(out.clone(), x, adapters)
        torch.testing.assert_close(found.float(), expected, rtol=0, atol=margin)


def test_a_row_has_the_same_bits_in_any_company_even_a_nans(target):
    terms, out, x, adapters = case(70, 40, torch.float32, target.device)
    correct = target.kernels.low_rank(terms)
    together = correct(out.clone(), x, adapters)
    x[1::2], adapters[1::2] = torch.nan, 2
    assert torch.equal(correct(out.clone(), x, adapters)[::2], together[::2])
    if target.name != "interpreter":  # where numpy rounds a row by its place in the block
        apart = [correct(out[[row]], x[[row]], adapters[[row]]) for row in range(0, len(x), 2)]
        assert torch.equal(torch.cat(apart), together[::2])
