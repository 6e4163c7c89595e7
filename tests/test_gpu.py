"""The CUDA path against the CPU's. `./run_tests.sh -m gpu` runs these alone."""

import pytest
import torch

from tests.harness import assert_same, curve, layout, tiny, traced, trained, uneven_documents

pytestmark = pytest.mark.gpu

# The debug models, because the fused kernels refuse the odd widths of the tiny ones.
MODELS = pytest.mark.parametrize("name", ["llama3", "deepseek_v3"])
CUDA = {"job.device": "cuda"}
BFLOAT16 = {"training.mixed_precision_param": "bfloat16"}


def debug_model(folder, name, run="run"):
    return tiny(folder, {"model.name": name}, run) | {"training.seq_len": 128}


def without_start(trace):
    """erfinv may differ in its last bit between devices."""
    return {name: tensor for name, tensor in trace.items() if name.startswith("step")}


@MODELS
@pytest.mark.parametrize("edit", [None, uneven_documents], ids=["causal", "documents"])
def test_float32_matches_the_cpu(name, edit, tmp_path):
    settings = debug_model(tmp_path, name)
    found, expected = (without_start(traced(1, settings | s, edit)) for s in (CUDA, {}))
    assert_same(found, expected, tolerance=2e-3)


@MODELS
@pytest.mark.parametrize("edit", [None, uneven_documents], ids=["causal", "documents"])
@pytest.mark.parametrize("mode", ["none", "selective"])
def test_the_fast_path_follows_the_cpu(name, edit, mode, tmp_path):
    settings = debug_model(tmp_path, name)
    fast = CUDA | BFLOAT16 | {"compile.enable": True, "optimizer.state_dtype": "float8"}
    fast |= {"activation_checkpoint": {"mode": mode, "selective_ac_option": "op"}}
    found, expected = (traced(1, settings | s, edit) for s in (fast, {}))
    for key in ("step 1/grad_norm", "step 1/loss", "step 3/loss"):
        assert found[key].item() == pytest.approx(expected[key].item(), rel=0.02)


@MODELS
def test_a_deterministic_resume_is_bit_identical(name, tmp_path):
    extra = CUDA | BFLOAT16 | {"debug.deterministic": True, "training.steps": 6}
    extra |= {"checkpoint": {"enable": True, "interval": 2, "async_mode": "async"}}
    straight, broken = (debug_model(tmp_path, name, run) | extra for run in "ab")
    expected = trained(1, straight)
    trained(1, broken | {"training.steps": 3})
    found = trained(1, broken | {"checkpoint.load_step": 2})
    torch.testing.assert_close(found, expected, atol=0, rtol=0)
    assert (curve(broken) == curve(straight)).all()


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("axis", ["shard", "replicate", "tp", "ep", "etp", "cp", "pp"])
def test_two_gpus_match_one(axis, tmp_path):
    settings = debug_model(tmp_path, "deepseek_v3") | CUDA
    assert_same(traced(2, settings | layout(**{axis: 2})), traced(1, settings), tolerance=2e-3)
