import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

from minitrain.checkpoint.state import OPTIMIZER, count_bytes, declare_tensors
from minitrain.config.schema import LRSchedulerConfig, ModelConfig, OptimizerConfig
from minitrain.models import build_model
from minitrain.models.info import ModelInfo
from minitrain.optim import AdamW, formats
from minitrain.optim.schedule import lr_factor
from tests.allocations import AllocationLog


def run(make_optimizer, steps=20):
    torch.manual_seed(0)
    shapes = {"matrix": (40, 200), "stack": (3, 5, 128), "vector": (300,)}
    parameters = {name: nn.Parameter(torch.ones(shape)) for name, shape in shapes.items()}
    optimizer = make_optimizer(parameters)
    for step in range(steps):
        for name, parameter in parameters.items():
            idle = name == "stack" and step % 3 == 0
            parameter.grad = None if idle else torch.randn_like(parameter) + 0.3
        optimizer.step()
    return optimizer, {name: parameter.detach() - 1 for name, parameter in parameters.items()}


def ours(state_dtype, **options):
    settings = OptimizerConfig(lr=1e-2, state_dtype=state_dtype)
    return lambda parameters: AdamW(parameters.items(), settings, **options)


def theirs(parameters):
    matrix, stack, vector = parameters.values()
    groups = [{"params": [matrix, stack]}, {"params": [vector], "weight_decay": 0}]
    return torch.optim.AdamW(groups, lr=1e-2, betas=(0.9, 0.95), weight_decay=0.1)


@pytest.mark.parametrize(
    ("state_dtype", "compiled", "tolerance"),
    [
        ("float32", False, 1e-5),
        ("bfloat16", False, 5e-3),
        ("float8", False, 6e-2),
        pytest.param("float8", True, 6e-2, marks=pytest.mark.slow),
    ],
)
def test_updates_follow_torchs_adamw(state_dtype, compiled, tolerance):
    (_, found), (_, expected) = run(ours(state_dtype, compiled=compiled)), run(theirs)
    for name, update in expected.items():
        assert (found[name] - update).norm() <= tolerance * update.norm(), name


@pytest.mark.parametrize("state_dtype", ["bfloat16", "float8"])
def test_a_slow_decay_stays_alive(state_dtype):
    """Column 0 keeps its gradient, and so holds float8's scale still while the others decay."""
    parameter = nn.Parameter(torch.zeros(64, 128))
    optimizer = AdamW([("w", parameter)], OptimizerConfig(beta2=0.999, state_dtype=state_dtype))
    parameter.grad = torch.full_like(parameter, 1000**0.5)
    optimizer.step()
    parameter.grad.zero_()[:, 0] = 1
    for _ in range(500):
        optimizer.step()
    state = optimizer.state[parameter]
    square = state["exp_avg_sq"].float()
    if state_dtype == "float8":
        square = state["exp_avg_sq_scale"] * (square / 448) ** (1 / state["exp_avg_sq_power"])
    assert square[:, 1:].mean().item() == pytest.approx(0.999**500, rel=0.03)


def encoded(values):
    """One group as E4M3, rounded to nearest, and decoded again."""
    scale, power = formats.scale_and_power(*formats.extremes(values))
    codes = formats.to_float8(values, scale, power, torch.full_like(values, 2**15))
    assert torch.equal(codes.to(torch.float8_e4m3fn).float(), codes)
    return codes, formats.from_float8(codes.to(torch.float8_e4m3fn), scale, power)


@given(st.lists(st.floats(-(2.0**100), 2.0**100, width=32), min_size=1, max_size=128))
def test_float8_stays_finite_and_keeps_signs(numbers):
    values = torch.tensor([numbers])
    codes, back = encoded(values)
    assert back.isfinite().all()
    assert torch.equal(codes.sign(), values.sign())


@pytest.mark.parametrize("value", [0.0, 1e-30, -3.0])
def test_float8_holds_a_repeated_value_exactly(value):
    assert torch.equal(encoded(torch.full((1, 128), value))[1], torch.full((1, 128), value))


def test_range_expansion_fills_e4m3_and_beats_plain_scaling():
    values = torch.linspace(1, 3, 128)[None] * 1e-8
    codes, back = encoded(values)
    plain = (values / values.max() * 448).to(torch.float8_e4m3fn).float() / 448 * values.max()
    assert (codes.min(), codes.max()) == (2**-9, 448)
    assert (back - values).norm() < (plain - values).norm() / 4


def test_float8_bytes_on_llama_8b():
    info = ModelInfo.of(build_model(ModelConfig(flavor="8B")), 8192)
    state = {k: v for k, v in declare_tensors(info, "float8").items() if k.startswith(OPTIMIZER)}
    assert 2.12 < count_bytes(state) / info.n_parameters < 2.13


def test_the_update_never_unpacks_all_moments():
    parameter = nn.Parameter(torch.zeros(8192, 1024))
    parameter.grad = torch.ones_like(parameter)
    optimizer = AdamW([("w", parameter)], OptimizerConfig(state_dtype="float8"))

    with AllocationLog() as log:
        optimizer.step()
    assert 0 < log.peak < parameter.nbytes / 2


@pytest.mark.parametrize("state_dtype", ["bfloat16", "float8"])
def test_load_state_dict_keeps_dtype_and_values(state_dtype):
    saved = copy.deepcopy(run(ours(state_dtype), steps=2)[0].state_dict())
    fresh, _ = run(ours(state_dtype), steps=0)
    fresh.load_state_dict(saved)
    assert_close(fresh.state_dict()["state"], saved["state"], atol=0, rtol=0)
    with pytest.raises(ValueError, match="exp_avg of matrix"):
        run(ours("float32"), steps=0)[0].load_state_dict(saved)


def factors(steps, **settings):
    return [lr_factor(LRSchedulerConfig(**settings), steps, done) for done in range(steps)]


def test_schedules():
    linear = [1 / 2, 1, *(n / 8 for n in range(8, 0, -1))]
    assert factors(10, warmup_steps=2, decay_ratio=0.8) == linear == factors(10, warmup_steps=2)
    assert factors(3, warmup_steps=0, decay_ratio=0.0) == [1, 1, 1]
    assert factors(2, warmup_steps=4) == [1 / 4, 2 / 4]
    assert factors(3, warmup_steps=2, total_steps=10) == linear[:3]
    assert factors(4, warmup_steps=0, total_steps=2) == [1, 1 / 2, 1 / 2, 1 / 2]
    assert factors(4, warmup_steps=0, decay_type="sqrt")[1] == 0.5
    cosine = factors(3, warmup_steps=0, decay_type="cosine", min_lr_factor=0.2)
    assert cosine == pytest.approx([1, 0.8, 0.4])
