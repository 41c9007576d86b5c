"""A worker times its kernels' blocks once, and no choice changes a reproducible result."""

import itertools
from importlib import import_module

import pytest
import torch
from batchyard.engine.kernels.interface import Attention, Experts, Gate
from batchyard.engine.model_info import ModelError

DEFAULT, FAST, OTHER = (1,), (2,), (3,)


@pytest.fixture
def tuning(monkeypatch, tmp_path):
    pytest.importorskip("triton")
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    return import_module("batchyard.engine.kernels.gpu.tuning")


def start(tuning, times=(1.0, 0.5, 0.7), outputs=(1.0, 1.0, 1.0), reproducible=False, work=("kernel", 64)):
    """What a new worker chooses for a made-up kernel, and the blocks that it timed."""
    timed = []

    def checked(blocks, _):
        if isinstance(output := outputs[blocks[0] - 1], Exception):
            raise output
        return torch.tensor([output])

    def timer(run):
        run()
        return times[timed[-1][0] - 1]

    trial = tuning.Trial(timed.append, checked, lambda: torch.ones(1))
    return tuning.Tuner(reproducible, timer).choose(work, [DEFAULT, FAST, OTHER], lambda: trial), timed


def test_the_fastest_blocks_are_chosen_and_later_starts_time_nothing(tuning):
    assert start(tuning) == (FAST, [DEFAULT, FAST, OTHER])
    assert start(tuning, times=(1, 9, 9)) == (FAST, [])


def test_a_gain_within_the_noise_keeps_the_default(tuning):
    assert start(tuning, times=(1.0, 0.99, 1.2))[0] == DEFAULT


@pytest.mark.parametrize("change", ["device", "triton", "source", "work", "mode", "damage"])
def test_a_choice_holds_only_for_what_it_was_timed_on(tuning, monkeypatch, tmp_path, change):
    start(tuning)
    if change == "device":
        monkeypatch.setattr(tuning, "_device", lambda: ("another card",))
    elif change == "triton":
        monkeypatch.setattr("triton.__version__", "0.1")
    elif change == "source":
        (tmp_path / "attention.py").write_text("edited")
        monkeypatch.setattr(tuning, "__file__", str(tmp_path / "tuning.py"))
        monkeypatch.setattr(tuning, "_sources", tuning._sources.__wrapped__)
    elif change == "damage":
        next(tmp_path.glob("*/blocks.txt")).write_bytes(b"\xff(")
    changed = {"work": {"work": ("kernel", 128)}, "mode": {"reproducible": True}}.get(change, {})
    assert start(tuning, times=(1.0, 0.7, 0.5), **changed)[0] == OTHER


def test_nothing_is_timed_or_kept_while_a_graph_is_captured(tuning, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(tuning, "_capturing", lambda: True)
        assert start(tuning) == (DEFAULT, [])
    assert start(tuning)[0] == FAST


@pytest.mark.parametrize(
    ("output", "reproducible", "chosen"),
    [(1 + 2**-23, False, FAST), (1 + 2**-23, True, OTHER), (1.5, False, OTHER), (torch.nan, False, OTHER)],
)
def test_blocks_that_change_the_result_are_left_out(tuning, output, reproducible, chosen):
    assert start(tuning, outputs=(1.0, output, 1.0), reproducible=reproducible)[0] == chosen


def test_blocks_that_cannot_run_are_left_out_unless_they_are_the_default(tuning):
    too_large = import_module("triton").OutOfResources(2, 1, "shared memory")
    with pytest.raises(type(too_large)):
        start(tuning, outputs=(too_large, 1.0, 1.0))
    assert start(tuning, outputs=(1.0, too_large, 1.0))[0] == OTHER


def test_a_device_on_which_the_default_is_not_reproducible_is_refused(tuning):
    with pytest.raises(
        ModelError, match="kernel gives results that depend on the batch; start without --rep"
    ):
        start(tuning, outputs=(1 + 2**-23, 1.0, 1.0), reproducible=True)


def test_a_start_with_no_memory_to_spare_leaves_the_timing_to_the_next(tuning):
    assert start(tuning, outputs=(1.0, torch.OutOfMemoryError(), 1.0))[0] == DEFAULT
    assert start(tuning)[0] == FAST


@pytest.fixture
def small_trials(tuning, triton_target, monkeypatch):
    """For the interpreter. A GPU runs them at their real sizes."""
    sizes = {
        "linear": {"CHECKED_OUTPUTS": 1, "_ROWS": (32,)},
        "experts": {"CHECKED_OUTPUTS": 256, "_LOADS": (16,)},
        "attention_plans": {
            "CHECKED_OUTPUTS": 256, "SPLIT_KEYS": 128, "_SHARED_TOKENS": 64, "_TIMED_LENGTH": 16,
            "_TIMED_NUMBERS": 1024, "_WHOLE_LENGTH": 40,
        },
    }  # fmt: skip
    for module, changes in sizes.items() if triton_target.name == "interpreter" else ():
        for name, value in changes.items():
            monkeypatch.setattr(f"batchyard.engine.kernels.gpu.{module}.{name}", value)


def outputs_of(kernels, kernel, device):
    torch.manual_seed(0)
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float16

    def draw(*shape):
        return torch.randn(shape).to(device, dtype)

    if kernel == "linear":
        return kernels.linear(draw(256, 80), draw(256), Gate("silu"))(draw(20, 80))
    if kernel == "experts":
        shares, chosen = draw(9, 2).topk(2)
        return kernels.experts(Experts(draw(2, 64, 80), draw(2, 80, 32), Gate("silu")))(
            draw(9, 80), chosen, shares
        )
    step = import_module("batchyard.engine.kernels.gpu.attention_plans").made_up_step
    paged, cuts = kernel == "attention", kernels.tiling(2, 1, 16, dtype)
    steps = [
        step(draw(1, 2, 16), 1, 16 * paged, 0, cuts, 1, 140, new) for new in ((1, 70) if paged else (140,))
    ]
    return torch.cat([kernels.attend(*inputs, Attention(0.25, paged)).flatten() for inputs in steps])


@pytest.mark.usefixtures("small_trials")
@pytest.mark.parametrize(
    ("kernel", "reproducible"),
    [("linear", True), ("experts", True), ("attention", True), ("attention", False), ("encoder", True)],
)
def test_tuned_kernels_give_what_the_default_ones_give(tuning, triton_target, tmp_path, kernel, reproducible):
    build, device, runs = type(triton_target.kernels), triton_target.device, itertools.count(1)

    def later_is_faster(run):
        if (number := next(runs)) == 1 or device.type == "cuda":
            assert (tuning.time_on_device(run) > 0) if device.type == "cuda" else run().isfinite().all()
        return 0.5**number

    tuned = outputs_of(build(reproducible, later_is_faster), kernel, device)
    assert next(runs) > 2 * len(list(tmp_path.glob("*/blocks.txt"))) > 0, "other blocks were allowed"
    margin = 0 if reproducible else 0.02
    torch.testing.assert_close(tuned, outputs_of(build(reproducible), kernel, device), atol=margin, rtol=0)
