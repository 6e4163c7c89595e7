"""Each example on a mesh, against a plain loop over a transformers model."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from examples.lion import Lion
from examples.token_weights import SpacesCountLess, WeightedLoss
from minitrain.config import from_settings
from tests import reference
from tests.harness import (
    assert_same_updates,
    curve,
    from_folder,
    layout,
    merged,
    on_ranks,
    rows,
    snapshot,
    traced,
    trained,
)


@pytest.mark.slow
def test_lion_resumes_on_another_mesh(tmp_path):
    net = reference.save_random_model(tmp_path / "start", reference.DEEPSEEK)
    settings = from_folder(tmp_path) | {
        "optimizer.name": "examples.lion:Lion",
        "optimizer.eps": 1e-8,
        "moe.bias_update_rate": 1e-3,
    }
    settings |= {"checkpoint.enable": True, "checkpoint.last_save_in_hf": True}
    trained(4, settings | layout(tp=2, ep=2) | {"training.steps": 2})
    trained(2, settings | layout(pp=2))

    def lion(groups):
        return Lion(groups, lr=1e-2, betas=(0.9, 0.95), weight_decay=0.1)

    expected = reference.train(net, settings["training.dataset"], optimizer=lion)
    np.testing.assert_allclose(curve(settings, ["loss", "grad_norm"]), expected, rtol=1e-4)
    found = reference.load(tmp_path / "run/hf").state_dict()
    # Rounding may tip the sign of a gradient that is all but zero.
    wrong = sum(int(((found[k] - v).abs() > 1e-5).sum()) for k, v in net.state_dict().items())
    assert wrong <= 3


def train_with_weights(settings):
    trainer = SpacesCountLess(from_settings(settings))
    trainer.objective = WeightedLoss()
    trainer.train()
    return snapshot(trainer)


@pytest.mark.slow
def test_a_weight_for_each_token(tmp_path):
    net = reference.save_random_model(tmp_path / "start", reference.LLAMA)
    start, plain = copy.deepcopy(net.state_dict()), []
    settings = from_folder(tmp_path) | layout(tp=2, cp=2) | {"training.local_batch_size": 4}
    found = merged(on_ranks(4, train_with_weights, settings))

    def weighted(logits, labels):
        losses = F.cross_entropy(logits.mT, labels, reduction="none")
        weights = 1 - 0.9 * (labels == 32)
        plain.append(losses.mean().item())
        return (losses * weights).sum() / weights.sum()

    expected = reference.train(net, settings["training.dataset"], loss_of=weighted)
    np.testing.assert_allclose(curve(settings, ["loss", "grad_norm"]), expected, rtol=1e-5)
    np.testing.assert_allclose([row["plain_loss"] for row in rows(settings)], plain, rtol=1e-5)
    assert_same_updates(found, net, start)


class WithExperts(nn.Module):
    """Every expert on every token, and then the best two."""

    def __init__(self, mlp, values):
        super().__init__()
        self.mlp = mlp
        self.router, self.up, self.down, self.gate = (nn.Parameter(x.clone()) for x in values)

    def forward(self, x):
        hidden = torch.einsum("bsd,ewd->bsew", x, self.up).clamp(min=0) ** 2
        probs = (x @ self.router.T).softmax(-1)
        probs = probs * (probs >= probs.topk(2).values[..., 1:])
        routed = torch.einsum("bsew,edw,bse->bsd", hidden, self.down, probs / probs.sum(-1, True))
        return self.mlp(x) + self.gate * routed


@pytest.mark.slow
def test_squared_relu_experts_start_from_a_pretrained_llama(tmp_path):
    net = reference.save_random_model(tmp_path / "start", reference.LLAMA)
    settings = from_folder(tmp_path) | layout(tp=2, ep=2, etp=2)
    settings |= {"model.name": "examples.squared_relu:SPEC"}
    found = traced(4, settings | {"model.new_parameters": ["*.moe.*", "*.moe_gate"]})

    new, ends = {}, ["moe.gate.weight", "moe.experts.up_proj", "moe.experts.down_proj", "moe_gate"]
    for number, layer in enumerate(net.model.layers):
        names = [f"model.layers.{number}.{end}" for end in ends]
        layer.mlp = WithExperts(layer.mlp, [found[f"start/{name}"] for name in names])
        new |= dict(zip(names, layer.mlp.parameters()))
        assert not found[f"start/{names[-1]}"].any()
    expected = reference.train(net, settings["training.dataset"])
    got = [[found[f"step {n}/{key}"] for key in ("loss", "grad_norm")] for n in (1, 2, 3)]
    np.testing.assert_allclose(got, expected, rtol=1e-5)
    for name, parameter in new.items():
        update = parameter - found[f"start/{name}"]
        assert (found[f"update/{name}"] - update).norm() <= 1e-3 * update.norm(), name
