"""Groups, freezing and optimizers of a user's own, against plain loops."""

import copy
import re

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

from minitrain.checkpoint import Manifest
from minitrain.config import from_settings
from minitrain.optim import MomentOptimizer, map_matrices, matrices
from minitrain.shards import local
from minitrain.tools.plan.memory import memory_of
from tests import reference
from tests.harness import (
    DEEPSEEK,
    LLAMA,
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
    traced,
    train,
    trained,
)


class Several(list):
    def step(self):
        for optimizer in self:
            optimizer.step()


@pytest.mark.slow
def test_groups_and_frozen_parameters_across_a_resume(tmp_path):
    net = reference.save_random_model(tmp_path / "start", reference.LLAMA)
    start = copy.deepcopy(net.state_dict())
    settings = from_folder(tmp_path) | {"checkpoint.enable": True}
    settings["training.freeze"] = ["*embed*", "model.layers.0.*", "*.2.mlp.up_proj.weight"]
    settings["optimizer.groups"] = [
        {"match": "lm_head.*", "lr": 0.03, "weight_decay": 0.0},
        {"match": "*.3.*", "name": "torch.optim:SGD", "lr": 0.1, "options": {"momentum": 0.8}},
        {"match": "*norm*", "weight_decay": 0.3},
    ]
    trained(4, settings | layout(pp=2, tp=2) | {"training.steps": 2})
    found = trained(3, settings)

    for module in (net.model.embed_tokens, net.model.layers[0], net.model.layers[2].mlp.up_proj):
        module.requires_grad_(False)

    def optimizer(_):
        adamw, sgd = [], []
        for name, p in net.named_parameters():
            group = {"params": [p], "weight_decay": 0.1 if p.ndim > 1 else 0}
            if name == "lm_head.weight":
                group |= {"lr": 0.03, "weight_decay": 0}
            elif "norm" in name and ".3." not in name:
                group["weight_decay"] = 0.3
            (sgd if ".3." in name else adamw).append(group)
        return Several([reference.adamw(adamw), torch.optim.SGD(sgd, lr=0.1, momentum=0.8)])

    expected = reference.train(net, settings["training.dataset"], optimizer=optimizer)
    np.testing.assert_allclose(curve(settings, ["loss", "grad_norm"]), expected, rtol=1e-5)
    assert_same_updates(found, net, start)
    stored = Manifest.read(tmp_path / "run/checkpoint/step-3").tensors
    for name, parameter in net.named_parameters():
        has_state = any(key.startswith(f"optimizer.{name}.") for key in stored)
        assert has_state == parameter.requires_grad == any(f"{name}/" in key for key in found)


def backward_passes(settings):
    trainer, reached = make_trainer(settings), set()
    for number, block in trainer.model.blocks():
        block.mlp.down_proj.register_forward_hook(
            lambda _module, _args, output, n=number: (
                reached.add(n) if output.requires_grad else None
            )
        )
    trainer.train_step()
    trainer.close()
    return reached


def test_backward_stops_below_the_first_trained_layer(tmp_path):
    settings = tiny(tmp_path) | {"training.freeze": ["*embed*", "model.layers.[012].*"]}
    cases = {"tp": (settings | layout(tp=2),), "pp": (settings | layout(pp=2),)}
    first, second = on_ranks(2, each, backward_passes, cases)
    assert first == {"tp": {3}, "pp": set()} and second == {"tp": {3}, "pp": {3}}


def test_a_frozen_routers_bias_stays(tmp_path):
    found = traced(1, tiny(tmp_path, DEEPSEEK) | {"training.freeze": ["*.1.mlp.gate.weight"]})
    assert not found["update/model.layers.1.mlp.gate.e_score_correction_bias"].any()
    assert found["update/model.layers.2.mlp.gate.e_score_correction_bias"].any()


class Whitened(torch.optim.Optimizer):
    """A matrix method: no shard of a gradient gives its part of the update."""

    def __init__(self, params, lr, weight_decay):
        super().__init__(params, {"lr": lr})
        self.calls = 0

    def whiten(self, matrix):
        self.calls += 1
        return (matrix @ matrix.T @ matrix + matrix.flip(0, 1)) / (matrix.norm() + 0.1)

    @torch.no_grad()
    def step(self):
        parameters = [p for group in self.param_groups for p in group["params"]]
        map_matrices(self.whiten, [p.grad for p in parameters if p.ndim > 1])
        for parameter in parameters:
            local(parameter).sub_(self.param_groups[0]["lr"] * local(parameter.grad))


class WhitenedByShard(Whitened):
    @torch.no_grad()
    def step(self):
        for parameter in (p for group in self.param_groups for p in group["params"] if p.ndim == 2):
            local(parameter).sub_(0.01 * self.whiten(local(parameter.grad)))


def named(name):
    return {"optimizer.name": f"{__name__}:{name}", "optimizer.eps": 1e-8}


def whitened(settings):
    matrices.ELEMENTS_PER_RANK = 2000  # several buckets
    trainers = []
    trace = record(settings, lambda trainer, _: trainers.append(trainer))
    dist.all_reduce(calls := torch.tensor(trainers[0].optimizer.calls))
    return trace | {"calls": piece(calls)}


@pytest.mark.slow
def test_a_matrix_method_gets_whole_matrices(tmp_path):
    settings = tiny(tmp_path, DEEPSEEK) | named("Whitened") | sizes(num_hidden_layers=2)
    settings |= {"training.steps": 1, "training.max_norm": 1e9, "optimizer.lr": 1.0}
    expected = merged(on_ranks(1, whitened, settings))
    name, method = "model.layers.1.mlp.experts.up_proj", Whitened([torch.ones(1)], 0, 0)
    by_hand = torch.stack([-method.whiten(matrix) for matrix in expected[f"step 1/{name}"]])
    assert_close(expected[f"update/{name}"], by_hand)

    meshes = {
        "tp": layout(tp=2, etp=2),
        "copies": layout(replicate=2, ep=3) | sizes(n_routed_experts=6),
    }
    found = run_cases(6, whitened, {name: (settings | mesh,) for name, mesh in meshes.items()})
    calls = expected.pop("calls")
    assert found["tp"].pop("calls") == calls  # also those that TP does not cut, only once
    assert_same(found["tp"], expected)
    assert_same(
        found["copies"], merged(on_ranks(1, whitened, settings | sizes(n_routed_experts=6)))
    )


class TrustRatio(torch.optim.Optimizer):
    def __init__(self, params, lr, weight_decay):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for p in (p for group in self.param_groups for p in group["params"]):
            p.sub_(p.grad, alpha=0.01 * p.norm().item() / float(p.grad.square().sum()) ** 0.5)


def test_a_norm_that_python_reads_is_the_whole_tensors(tmp_path):
    settings = tiny(tmp_path) | named("TrustRatio") | sizes(num_hidden_layers=1)
    found = traced(2, settings | {"training.steps": 1})
    for name in (key.removeprefix("update/") for key in found if key.startswith("update/")):
        assert_close(found[f"update/{name}"].norm(), 0.01 * found[f"start/{name}"].norm())


class Momentum(MomentOptimizer):
    moments = ("velocity",)

    def scalars(self, group, step):
        return [group["lr"], group["betas"][0]]

    @staticmethod
    def advance(moments, grad, scalars):
        return [scalars[1] * moments[0] + grad]

    @staticmethod
    def move(weights, moments, grad, scalars):
        weights.sub_(scalars[0] * moments[0])


@pytest.mark.slow
def test_an_optimizer_on_the_codec_takes_every_state_dtype(tmp_path):
    settings = tiny(tmp_path) | layout(tp=2) | {"optimizer.weight_decay": 0.0}
    sgd = {"optimizer.name": "torch.optim:SGD", "optimizer.options.momentum": 0.9}
    cases = {"sgd": (settings | sgd | {"optimizer.eps": 1e-8},)}
    tolerances = {"float32": 1e-4, "bfloat16": 5e-3, "float8": 6e-2}
    for dtype in tolerances:
        cases[dtype] = (settings | named("Momentum") | {"optimizer.state_dtype": dtype},)
    found = run_cases(2, record, cases)
    for dtype, tolerance in tolerances.items():
        assert_same(found[dtype], found["sgd"], tolerance)


@pytest.mark.parametrize(("name", "moments"), [("torch.optim:SGD", 0), ("examples.lion:Lion", 1)])
def test_plan_counts_any_optimizers_state(name, moments, tmp_path):
    settings = tiny(tmp_path) | {"optimizer.name": name, "optimizer.eps": 1e-8}
    config = from_settings(settings | {"training.freeze": ["lm_head.*"]})
    (memory,) = on_ranks(1, memory_of, config, 2)
    assert memory.optimizer == moments * memory.gradients
    assert memory.weights - memory.gradients == 49 * 32 * 4


class KeepsItsRank(torch.optim.SGD):
    def step(self):
        self.state[self.param_groups[0]["params"][0]]["seen"] = torch.tensor(dist.get_rank())


def test_settings_that_could_not_take_effect_are_refused(tmp_path):
    def start(model=LLAMA, **settings):
        return make_trainer, tiny(tmp_path, model) | {
            k.replace("__", "."): v for k, v in settings.items()
        }

    lion = {"optimizer__name": "examples.lion:Lion"}
    saving = tiny(tmp_path, run="saved") | {"checkpoint.enable": True}
    trained(1, saving | {"training.steps": 1})
    cases = {
        r'as "\*lm_head\*" does': start(training__freeze=["lm_head"]),
        "leaves no parameter to train": start(training__freeze=["*"]),
        "in optimizer.groups matches no": start(optimizer__groups=[{"match": "*.gate.*"}]),
        "first match wins": start(optimizer__groups=[{"match": "*"}, {"match": "*norm*"}]),
        "sets nesterov, which AdamW lacks": start(
            optimizer__groups=[{"match": "*", "options": {"nesterov": True}}]
        ),
        "optimizer.options sets amsgrad": start(optimizer__options={"amsgrad": True}),
        "optimizer.eps does nothing for examples.lion:Lion": start(**lion),
        "state_dtype does nothing": start(
            **lion, optimizer__eps=1e-8, optimizer__state_dtype="float8"
        ),
        'not work on sharded tensors. Use "Muon"': start(optimizer__name="torch.optim:Muon"),
        r"groups\[0\].options.betas = 0.9 must be a list": start(
            optimizer__groups=[{"match": "*", "options": {"betas": 0.9}}]
        ),
        "not a torch.optim.Optimizer class": start(optimizer__name="torch.nn:Linear"),
        "holds the state of AdamW for model.embed_tokens.weight, which now has Whitened": (
            make_trainer,
            saving | named("Whitened"),
        ),
        "embed_tokens.weight.seen differs between rank 1": (
            train,
            tiny(tmp_path) | named("KeepsItsRank") | {"checkpoint.enable": True},
        ),
    }
    for pattern, message in messages(2, cases).items():
        assert re.search(pattern, message), message
