"""The CUDA path against the CPU's. `./run_tests.sh -m gpu` runs these alone."""

import pytest
import torch

from minitrain.nn import CausalAttention, grouped_linear
from minitrain.nn.masks import document_mask
from tests.harness import assert_same, curve, layout, tiny, traced, trained, uneven_documents

pytestmark = pytest.mark.gpu

# The debug models, because the fused kernels refuse the odd widths of the tiny ones.
MODELS = pytest.mark.parametrize("name", ["llama3", "deepseek_v3", "gpt_oss"])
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


DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
HEADS = pytest.mark.parametrize(
    "widths", [(12, 10), (128, 128), (192, 128), (256, 256), (512, 512)], ids=str
)


def heads(tokens, widths, dtype):
    torch.manual_seed(0)
    shapes = [(4, widths[0]), (2, widths[0]), (2, widths[1])]
    return [torch.randn(1, tokens, *shape).to(dtype) for shape in shapes]


def results_on(device, dtype, function, inputs, *integers):
    leaves = [x.to(device, dtype).requires_grad_() for x in inputs]
    out = function(*leaves, *(x.to(device) for x in integers))
    return dict(enumerate([out, *torch.autograd.grad(out.float().square().sum(), leaves)]))


def assert_matches_the_cpu(function, inputs, *integers):
    dtype = inputs[0].dtype
    found = results_on("cuda", dtype, function, inputs, *integers)
    for place, expected in results_on("cpu", torch.float32, function, inputs, *integers).items():
        gap = (found[place].cpu() - expected).norm() / expected.norm()
        assert gap < (1e-4 if dtype == torch.float32 else 2e-2), place
    return found


@DTYPES
@pytest.mark.parametrize("counts", [[162, 0, 2577, 446, 0, 83, 0], [0, 1], [0, 3] * 512])
def test_an_expert_with_no_tokens_gets_a_zero_gradient(counts, dtype):
    counts = torch.tensor(counts)
    inputs = [torch.randn(int(counts.sum()), 256), torch.randn(len(counts), 128, 256)]
    for size in (2**18, 2**28):  # the caching allocator hands these out again
        torch.full((size,), torch.nan, dtype=dtype, device="cuda")
    found = assert_matches_the_cpu(grouped_linear, [x.to(dtype) for x in inputs], counts)
    assert not found[2].cpu()[counts == 0].any()


@DTYPES
@HEADS
@pytest.mark.parametrize("window", [None, 100])
def test_masked_attention_builds_for_every_size_of_head(widths, window, dtype):
    def attend(q, k, v, documents):
        return CausalAttention(widths[0] ** -0.5, window)(q, k, v, document_mask(documents))

    assert_matches_the_cpu(attend, heads(500, widths, dtype), torch.arange(500)[None] // 230)


def test_a_window_in_a_compiled_block_at_a_length_where_sorting_compiles_slowly():
    def attend(q, k, v):
        layer = CausalAttention(0.125, window=300)
        return (torch.compile(layer, fullgraph=True) if q.is_cuda else layer)(q, k, v)

    assert_matches_the_cpu(attend, heads(106 * 128, (64, 64), torch.bfloat16))


@DTYPES
@HEADS
def test_causal_attention_keeps_no_square_of_scores(widths, dtype):
    tokens, attend = 2**14, CausalAttention(widths[0] ** -0.5)
    assert_matches_the_cpu(attend, heads(300, widths, dtype))
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    results_on("cuda", dtype, attend, heads(tokens, widths, dtype))
    assert torch.cuda.max_memory_allocated() - before < 4 * tokens**2 * dtype.itemsize


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("axis", ["shard", "replicate", "tp", "ep", "etp", "cp", "pp"])
def test_two_gpus_match_one(axis, tmp_path):
    settings = debug_model(tmp_path, "deepseek_v3") | CUDA
    assert_same(traced(2, settings | layout(**{axis: 2})), traced(1, settings), tolerance=2e-3)
