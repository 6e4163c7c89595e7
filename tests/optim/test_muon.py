"""Muon against torch.optim.Muon, an SVD and a plain loop, and on every kind of mesh."""

import copy
import re

import numpy as np
import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from minitrain.config import from_settings
from minitrain.config.schema import OptimizerConfig
from minitrain.models import build_model
from minitrain.optim import Muon, matrices
from minitrain.optim.groups import assign_groups
from minitrain.shards import local
from minitrain.tools.plan.memory import memory_of
from tests import reference
from tests.harness import (
    DEEPSEEK,
    assert_same,
    assert_same_updates,
    curve,
    each,
    from_folder,
    layout,
    make_trainer,
    merged,
    messages,
    on_ranks,
    piece,
    record,
    run_cases,
    sizes,
    tiny,
    trained,
)

MUON = {"optimizer.name": "Muon"}


@pytest.mark.parametrize("shape", [(24, 40), (40, 24), (16, 16)])
def test_in_bfloat16_it_is_torchs_muon(shape):
    torch.manual_seed(0)
    ours, theirs = (torch.nn.Parameter(x) for x in torch.randn(shape).repeat(2, 1, 1).clone())
    mine = Muon([("w", ours)], OptimizerConfig(lr=0.02, weight_decay=0.3, momentum=0.8))
    mine.compute_dtype = torch.bfloat16
    peer = torch.optim.Muon([theirs], 0.02, 0.3, 0.8, adjust_lr_fn="match_rms_adamw")
    for grad in torch.randn(4, *shape):
        ours.grad, theirs.grad = grad.clone(), grad.clone()
        mine.step()
        peer.step()
    assert_close(ours, theirs)


def by_svd(matrix):
    """Newton-Schulz keeps the singular vectors, and applies a polynomial to the values."""
    u, values, v = torch.linalg.svd(matrix.double(), full_matrices=False)
    values = values / values.norm().clamp(min=1e-7)
    for _ in range(5):
        values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
    return ((u * values) @ v).float()


@given(st.integers(2, 20), st.integers(2, 20), st.sampled_from([0.0, 1e-4, 1.0, 1e4]))
def test_orthogonalising_is_a_polynomial_of_the_singular_values(rows, columns, scale):
    matrix = scale * torch.randn(rows, columns, generator=torch.Generator().manual_seed(0))
    assert_close(Muon.orthogonalize(matrix), by_svd(matrix), atol=1e-4, rtol=0)


class PlainMuon:
    def __init__(self, net):
        inside = {p: name for name, p in net.named_parameters() if ".layers." in name}
        self.names = {p: n for p, n in inside.items() if p.ndim > 1 and "gate.weight" not in n}
        self.momenta = {p: torch.zeros_like(p) for p in self.names}

    def beside_adamw(self, groups):
        for group in groups:
            group["params"] = [p for p in group["params"] if p not in self.names]
        self.adamw = reference.adamw(groups)
        return self

    @torch.no_grad()
    def step(self):
        self.adamw.step()
        for p, name in self.names.items():
            self.momenta[p] = 0.95 * self.momenta[p] + p.grad
            direction = p.grad + 0.95 * self.momenta[p]
            rows = p.shape[-2] // (2 if "gate_up" in name else 1)
            update = torch.stack([by_svd(x) for x in direction.view(-1, rows, p.shape[-1])])
            p -= 1e-2 * (0.1 * p + 0.2 * max(rows, p.shape[-1]) ** 0.5 * update.view_as(p))


@pytest.mark.slow
def test_a_plain_loop_across_a_resume_on_another_mesh(tmp_path):
    net = reference.save_random_model(tmp_path / "start", reference.DEEPSEEK)
    start = copy.deepcopy(net.state_dict())
    settings = from_folder(tmp_path) | MUON | {"checkpoint.enable": True}
    settings["moe.bias_update_rate"] = 1e-3
    trained(4, settings | layout(tp=2, ep=2, etp=2) | {"training.steps": 2})
    trained(3, settings | {"checkpoint.last_save_in_hf": True})

    loop = PlainMuon(net).beside_adamw
    expected = reference.train(net, settings["training.dataset"], optimizer=loop)
    np.testing.assert_allclose(curve(settings, ["loss", "grad_norm"]), expected, rtol=1e-4)
    assert_same_updates(reference.load(tmp_path / "run/hf").state_dict(), net, start)


def counted(settings):
    """Also how many matrices all ranks orthogonalised, and the most that one did."""
    matrices.ELEMENTS_PER_RANK, calls = 3000, torch.zeros(2)  # several buckets

    def count(matrix):
        calls.add_(1)
        return Muon.orthogonalize(matrix)

    def plant(trainer, _):
        next(part for part in trainer.optimizer.parts if type(part) is Muon).orthogonalize = count

    trace = record(settings, plant)
    dist.all_reduce(calls[:1])
    dist.all_reduce(calls[1:], dist.ReduceOp.MAX)
    return trace | {"calls": piece(calls)}


MESHES = {
    4: [layout(pp=2, replicate=2), layout(tp=2, replicate=2), layout(cp=2, ep=4)],
    8: [layout(pp=2, replicate=2, tp=2, etp=2), layout(tp=2, ep=2, etp=2), layout(tp=4, ep=8)],
}


@pytest.mark.parametrize("ranks", [4, pytest.param(8, marks=pytest.mark.slow)])
@pytest.mark.slow
def test_each_matrix_has_one_owner_on_any_mesh(ranks, tmp_path):
    settings = tiny(tmp_path, DEEPSEEK) | MUON | sizes(num_hidden_layers=2)
    settings |= {"training.steps": 2}
    expected = merged(on_ranks(1, counted, settings))
    total, _ = expected.pop("calls")
    assert total == 2 * (2 * 5 + 3 + 3 + 8 * 3)  # attention, dense, shared and routed, twice
    cases = {str(mesh): (settings | mesh,) for mesh in MESHES[ranks]}
    for mesh, found in run_cases(ranks, counted, cases).items():
        calls, most = found.pop("calls")
        assert calls == total and most <= total / 2, mesh
        assert_same(found, expected)


@pytest.mark.slow
def test_low_precision_momentum_is_near_float32s_on_any_mesh(tmp_path):
    settings = tiny(tmp_path) | MUON | sizes(num_hidden_layers=1) | {"optimizer.eps": 1.0}
    tolerances = {"float32": 2e-4, "bfloat16": 2e-2, "float8": 2e-1}
    cases = {dtype: (settings | {"optimizer.state_dtype": dtype},) for dtype in tolerances}
    alone = run_cases(1, record, cases)
    sharded = run_cases(2, record, {k: (case | layout(tp=2),) for k, (case,) in cases.items()})
    name = "update/model.layers.0.mlp.down_proj.weight"
    for dtype, tolerance in tolerances.items():
        assert_same(alone[dtype], alone["float32"], tolerance)
        assert_same(
            sharded[dtype], alone[dtype], tolerance / 10 if dtype != "float32" else tolerance
        )
        assert (dtype == "float32") == torch.equal(alone[dtype][name], alone["float32"][name])


def test_an_idle_expert_moves_by_its_momentum_and_decay_alone():
    experts = torch.nn.Parameter(torch.ones(2, 4, 6))
    muon = Muon([("experts", experts)], OptimizerConfig(lr=0.1, weight_decay=0.5))
    first = torch.randn(4, 6, generator=torch.Generator().manual_seed(0))
    for grad in (first, 0 * first):
        experts.grad = torch.stack([grad, 0 * grad])
        muon.step()
    step = 0.1 * 0.2 * 6**0.5 * by_svd(first)
    assert_close(experts[0], (0.95 - step) * 0.95 - step)
    assert_close(experts[1], torch.full((4, 6), 0.95**2))


@pytest.mark.parametrize(
    ("family", "left_to_adamw"),
    [
        ("gpt_oss", {"gate.weight", "experts.gate_up_proj_bias", "experts.down_proj_bias"}),
        ("qwen3_5_moe", {"gate.weight", "recurrence.conv1d", "output_gate.weight"}),
        ("gemma3", set()),
    ],
)
def test_routers_convolutions_and_biases_take_adamw(family, left_to_adamw):
    config = from_settings(MUON | {"model.name": family})
    model = build_model(config.model)
    assigned, found = assign_groups(model, config.optimizer), set()
    for name, parameter in model.named_parameters():
        if ".layers." not in name or parameter.ndim == 1:
            assert assigned[name].optimizer == "AdamW", name
        elif assigned[name].optimizer != "Muon":
            found.add(".".join(name.split(".")[-2:]))
    assert found == left_to_adamw


def state_bytes(settings):
    states = make_trainer(settings).optimizer.state.values()
    return sum(local(tensor).nbytes for state in states for tensor in state.values())


@pytest.mark.slow
def test_plan_counts_the_momentum(tmp_path):
    settings = tiny(tmp_path, DEEPSEEK) | layout(ep=2)
    cases = {
        "adamw": settings,
        "muon": settings | MUON,
        "float8": settings | MUON | {"optimizer.state_dtype": "float8"},
    }
    live, _ = on_ranks(2, each, state_bytes, {name: (case,) for name, case in cases.items()})
    configs = {name: (from_settings(case), 2) for name, case in cases.items()}
    (planned,) = on_ranks(1, each, memory_of, configs)
    assert {name: memory.optimizer for name, memory in planned.items()} == live
    assert live["float8"] < live["muon"] < 0.6 * live["adamw"]


def test_settings_that_could_not_take_effect_are_refused(tmp_path):
    groups = "optimizer.groups"
    cases = {
        "optimizer.momentum does nothing for AdamW": {"optimizer.momentum": 0.95},
        "names Muon, which takes only": {groups: [{"match": "*embed*", "name": "Muon"}]},
        "sets momentum, which AdamW lacks": MUON
        | {groups: [{"match": "lm_head*", "options": {"momentum": 0.5}}]},
        "sets betas, which Muon lacks": MUON
        | {groups: [{"match": "*q_proj*", "options": {"betas": [0.5, 0.5]}}]},
    }
    starts = {pattern: (make_trainer, tiny(tmp_path) | case) for pattern, case in cases.items()}
    for pattern, message in messages(1, starts).items():
        assert re.search(pattern, message), message
