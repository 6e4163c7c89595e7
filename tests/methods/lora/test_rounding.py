"""A young adapter's term is below the last digit of a 16-bit sum, and must survive it."""

from contextlib import nullcontext

import pytest
import torch
from torch.testing import assert_close

from minitrain import ConfigError
from minitrain.config import from_settings
from minitrain.methods.lora.adapter import Adapter
from minitrain.methods.lora.low_rank import adapted_linear
from minitrain.methods.lora.rounding import check_rounding
from minitrain.training.build.model import full_model
from tests import cuda_on_cpu

COUNTS = [70, 0, 129, 1]


def operands(grouped, size):
    torch.manual_seed(0)
    stack = [len(COUNTS)] * grouped
    shapes = (200, 40), (*stack, 256, 40), (200, 3), (*stack, 256, 3)
    x, weight, low, b = (torch.randn(shape).bfloat16() for shape in shapes)
    return [x, weight, low, b * size], torch.tensor(COUNTS).cumsum(0).int() if grouped else None


def exactly(x, weight, low, b):
    if weight.ndim == 2:
        return x.double() @ weight.double().T + low.double() @ b.double().T
    return torch.cat(list(map(exactly, x.split(COUNTS), weight, low.split(COUNTS), b)))


KERNELS = {
    "onednn": nullcontext,
    "plain": lambda: torch.backends.mkldnn.flags(enabled=False, allow_tf32=None),
    "gpu": cuda_on_cpu.cuda_branches,
}


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("grouped", [False, True])
def test_the_sum_is_rounded_once(grouped, kernel):
    tensors, ends = operands(grouped, size=2**-9)
    with KERNELS[kernel]():
        found = adapted_linear(*tensors, ends)
    # Rounding the base's product first gets about a fifth of them wrong.
    assert (found != exactly(*tensors).bfloat16()).float().mean() < 0.01


@pytest.mark.parametrize("grouped", [False, True])
def test_its_gradients_are_the_formulas(grouped):
    tensors, ends = operands(grouped, size=1)
    tensors, grad = [x.requires_grad_() for x in tensors], torch.randn(200, 256).bfloat16()
    found = torch.autograd.grad(adapted_linear(*tensors, ends), tensors, grad)
    assert_close(found, torch.autograd.grad(exactly(*tensors), tensors, grad.double()))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_16_bit_export_keeps_a_young_adapter(dtype):
    torch.manual_seed(0)
    base = torch.randn(512, 512).to(dtype).float()
    change = torch.randn(512, 512) * torch.finfo(dtype).eps / 32
    change[0] = 0

    def export():
        tensors = {"layer.weight": torch.empty_like(base, dtype=dtype)}
        rounding = Adapter({"layer.weight": [1, 1]}, {}).rounding
        rounding(lambda wanted: wanted["layer.weight"].copy_(base + change))(tensors)
        return tensors["layer.weight"]

    moved = export().float() - base
    assert (moved * change).sum() / change.square().sum() == pytest.approx(1, abs=0.03)
    assert not moved[0].any() and torch.equal(export(), export())
    assert_close(export(), (base + change).to(dtype))


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", ["gpt_oss", "qwen3_5_moe"])
def test_verify_sees_a_term_that_is_added_after_rounding(name, compiled):
    model = full_model(from_settings({"model.name": name, "lora.rank": 4}), torch.float32)
    check_rounding(model, compiled)
    block = model.model.layers["3"]
    for layer, words in ((block.mlp.experts, "experts"), (block.self_attn.o_proj, "o_proj")):
        layer.__class__ = type("Own", (type(layer),), {"is_plain_matmul": False})
        del layer.is_plain_matmul
        with pytest.raises(ConfigError, match=f"update to .*{words}.* has .?.% of its effect"):
            check_rounding(model, compiled=False)
