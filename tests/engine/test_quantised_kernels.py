"""Products on quantised weights equal those on the same weights multiplied out."""

from dataclasses import replace

import pytest
import torch
from batchyard.engine.kernels import cpu, twins
from batchyard.engine.kernels.fusing import side_by_side
from batchyard.engine.kernels.interface import Experts, Gate
from batchyard.engine.kernels.quantised import Quantised, joined, stacked
from batchyard.engine.model_info import ModelError
from batchyard.engine.quantisation.rounding import rounded
from support.quantised import FORMS, weight_of


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def layers(form, dtype):
    """Depths that end within a word, a vector and a group; widths that end within a panel."""
    for rows, depth, width, after in [(1, 6, 2, None), (7, 330, 70, Gate("silu")), (20, 256, 48, "gelu")]:
        bias = torch.randn(width).to(dtype) if after else None
        yield torch.randn(rows, depth).to(dtype), weight_of(form, (width, depth), dtype), bias, after


def mixture(form, dtype, plain_down=False):
    up, down = weight_of(form, (3, 80, 160), dtype), weight_of(form, (3, 160, 40), dtype)
    biases = torch.randn(3, 80).to(dtype), torch.randn(3, 160).to(dtype)
    shares, chosen = torch.rand(9, 3).to(dtype).topk(2)
    weights = Experts(up, down.multiplied_out() if plain_down else down, Gate("silu", 1.7, 1.0, 1.0), *biases)
    return weights, (torch.randn(9, 160).to(dtype), chosen, shares)


def multiplied_out(weights):
    return [weight.multiplied_out() if isinstance(weight, Quantised) else weight for weight in weights]


def moved(values, device):
    return [value.to(device) if isinstance(value, torch.Tensor | Quantised) else value for value in values]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("form", FORMS)
def test_a_cpu_gives_the_very_bits_of_the_plain_weights(form, dtype):
    for x, *layer in layers(form, dtype):
        assert torch.equal(cpu.linear(*layer)(x), cpu.linear(*multiplied_out(layer))(x))
    for plain_down in (False, True):
        weights, inputs = mixture(form, dtype, plain_down)
        assert torch.equal(
            cpu.experts(weights)(*inputs), cpu.experts(Experts(*multiplied_out(weights)))(*inputs)
        )


@pytest.mark.parametrize("form", FORMS)
def test_triton_and_the_twins_give_the_products_of_the_plain_weights(triton_target, form):
    kernels, device = triton_target.kernels, triton_target.device
    for x, *layer in layers(form, torch.float32):
        expected = twins.linear(*multiplied_out(layer))(x)
        torch.testing.assert_close(twins.linear(*layer)(x), expected)
        ours = kernels.linear(*moved(layer, device))(x.to(device))
        torch.testing.assert_close(ours.cpu(), expected, atol=3e-5, rtol=3e-5)
    weights, inputs = mixture(form, torch.float32)
    expected = twins.experts(Experts(*multiplied_out(weights)))(*inputs)
    torch.testing.assert_close(twins.experts(weights)(*inputs), expected)
    ours = kernels.experts(Experts(*moved(weights, device)))(*moved(inputs, device))
    torch.testing.assert_close(ours.cpu(), expected, atol=3e-5, rtol=3e-5)


@pytest.mark.parametrize("form", ["FP8 by block", "MXFP4", "4 bits with zeros"])
def test_triton_decodes_each_weight_exactly_in_half_precision(triton_target, form):
    weight, device = weight_of(form, (40, 192), torch.float16), triton_target.device
    read = triton_target.kernels.linear(weight.to(device), None)(torch.eye(192, device=device).half())
    assert torch.equal(read.cpu().T, weight.multiplied_out())


def test_inputs_are_rounded_to_fp8_as_torch_rounds_them(triton_target):
    from batchyard.engine.kernels.gpu import scaled

    exact = torch.arange(127, dtype=torch.uint8).view(torch.float8_e4m3fn).float()
    ties = torch.cat([exact, -(exact[1:] + exact[:-1]) / 2])
    x = torch.stack([torch.cat([ties, torch.randn(2100) * 0.02]), torch.zeros(2353), torch.ones(2353)])
    x[2, 2300] = torch.nan
    codes, scales = (part.cpu() for part in scaled.rounded(x.to(triton_target.device)))
    assert float(scales[0]) == pytest.approx(1) and scales[1] > 0 and scales[2].isnan()
    if triton_target.name == "interpreter":  # a GPU's division may be off by a bit, and break a tie
        assert torch.equal(codes[:2].float(), x[:2].to(torch.float8_e4m3fn).float())
    torch.testing.assert_close(codes[:2].float(), x[:2], rtol=1 / 15, atol=2**-9)


def test_torchs_scaled_product_is_off_by_no_more_than_the_rounding_of_its_inputs(triton_target):
    from batchyard.engine.kernels.gpu import scaled

    device = triton_target.device
    if device.type == "cuda" and not scaled.has_instructions(device):
        pytest.skip("this card has no FP8")
    weight = rounded((torch.randn(48, 256) * torch.rand(48, 1)).bfloat16())
    x, bias = (torch.randn(2, 5, 256) * torch.rand(2, 5, 1)).bfloat16(), torch.randn(48).bfloat16()
    ours = scaled.linear(weight.to(device), bias.to(device))(x.to(device)).cpu()
    expected = weight.product(x, bias)
    assert (ours - expected).norm() < 0.04 * expected.norm()
    assert scaled.fits(weight)
    assert not any(
        map(scaled.fits, [weight[:40], weight.to(torch.float32), replace(weight, rounds_inputs=False)])
    )


@pytest.mark.parametrize("form", FORMS)
def test_a_part_of_a_weight_stands_for_that_part_of_its_tensor(form):
    weight = weight_of(form, (3, 10, 800))
    for index in [
        1,
        (slice(None), slice(None, None, 2)),
        (..., slice(384, None)),
        (2, [4, 1], slice(0, 384)),
    ]:
        assert torch.equal(weight[index].multiplied_out(), weight.multiplied_out()[index])
    assert torch.equal(joined([weight, weight]).multiplied_out(), weight.multiplied_out().repeat(1, 2, 1))
    assert torch.equal(stacked([weight[2], weight[0]]).multiplied_out(), weight.multiplied_out()[[2, 0]])


def test_a_group_is_never_cut():
    with pytest.raises(ModelError, match="groups of 128"):
        weight_of("4 bits", (4, 256))[:, :64]


def test_experts_stay_quantised_if_only_some_have_an_order():
    ordered = weight_of("4 bits reordered", (8, 256))
    experts = [replace(ordered, groups=None), ordered]
    assert torch.equal(stacked(experts).codes[1], ordered.codes)
    assert torch.equal(stacked(experts).multiplied_out(), torch.stack(multiplied_out(experts)))


def test_layers_of_unlike_forms_share_an_input():
    weights = [weight_of("4 bits reordered", (16, 256)) for _ in range(2)] + [torch.randn(32, 256) / 16]
    x, bias = torch.randn(5, 256), torch.randn(64)
    expected = twins.linear(torch.cat(multiplied_out(weights)), bias, Gate("silu"))(x)
    torch.testing.assert_close(side_by_side(cpu, weights, bias, Gate("silu"))(x), expected)
