"""What a script does to a `Trainer` takes effect, is saved, or is refused."""

import dataclasses
import os
import re
from functools import partial

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from minitrain import Trainer
from minitrain.config import from_settings, with_settings
from minitrain.nn import CausalAttention
from tests import reference
from tests.harness import (
    assert_same_updates,
    curve,
    from_folder,
    layout,
    logged,
    make_trainer,
    merged,
    merged_with_log,
    messages,
    on_ranks,
    piece,
    rows,
    snapshot,
    tiny,
    traced,
    trained,
)
from tests.training.test_trainer import scalars


def rmsprop(parameters):
    return torch.optim.RMSprop(parameters, lr=1e-3, eps=1e-2, momentum=0.5, foreach=False)


class Scheduled:
    def __init__(self, groups):
        self.optimizer = rmsprop([p for group in groups for p in group["params"]])
        self.scheduler = torch.optim.lr_scheduler.StepLR(self.optimizer, 1, gamma=0.5)

    def step(self):
        self.optimizer.step()
        self.scheduler.step()


class Averaging(Trainer):
    """With its own optimizer, scheduler, step and state."""

    def __init__(self, config):
        super().__init__(config)
        self.optimizer = rmsprop(self.model.parameters())
        self.scheduler = torch.optim.lr_scheduler.StepLR(self.optimizer, 1, gamma=0.5)
        self.add_state("scheduler", self.scheduler)
        self.totals, self.losses = {}, []

    def train_step(self):
        result = super().train_step()
        self.scheduler.step()
        for name, parameter in self.model.named_parameters():
            self.totals[name] = self.totals.get(name, 0) + parameter.detach()
        self.losses.append(result.loss)
        self.log({"first_loss": self.losses[0]})

    def state_dict(self):
        return self.totals | {"losses": self.losses}

    def load_state_dict(self, state):
        self.losses = state.pop("losses")
        self.totals = state


def average(settings):
    (trainer := Averaging(from_settings(settings))).train()
    return snapshot(trainer) | {f"total/{name}": piece(t) for name, t in trainer.totals.items()}


@pytest.mark.slow
def test_a_subclass_with_its_own_optimizer_and_state_resumes_on_another_mesh(tmp_path):
    net = reference.save_random_model(tmp_path / "start", reference.LLAMA)
    start = {name: tensor.clone() for name, tensor in net.state_dict().items()}
    settings = from_folder(tmp_path) | {"checkpoint.enable": True, "metrics.log_freq": 100}
    settings |= {"lr_scheduler.warmup_steps": 3, "checkpoint.async_mode": "async"}
    first, second = (
        merged(on_ranks(2, average, settings | mesh | {"training.steps": steps}))
        for steps, mesh in [(2, layout(tp=2)), (3, layout(pp=2))]
    )
    reference.train(net, settings["training.dataset"], optimizer=Scheduled)
    assert_same_updates(second, net, start)
    for name in start:
        assert_close(second[f"total/{name}"], first[f"total/{name}"] + second[name])
    assert [row["first_loss"] for row in rows(settings)] == [rows(settings)[0]["loss"]] * 3
    assert curve(settings, ["lr"]).flatten().tolist() == [1e-3, 5e-4, 2.5e-4]

    forgotten = {"": (train_a_step, settings)}
    assert "Set trainer.optimizer before the first step" in messages(1, forgotten)[""]


def train_a_step(settings, edit=None):
    trainer = make_trainer(settings)
    try:
        if edit:
            edit(trainer)
        trainer.train_step()
    finally:
        trainer.close()


def move_the_position(settings):
    trainer = make_trainer(settings)
    size = trainer.plan.global_batch_size
    trainer.train_step()
    trainer.progress.position += size
    batch = trainer.next_batch()
    assert batch["samples"] == trainer.data.batch(2 * size, size)["samples"]
    trainer.forward_backward(batch)
    trainer.reduce_gradients()
    trainer.update()
    trainer.close()
    return trainer.progress.position / size


def test_a_script_can_skip_a_batch_by_its_position(tmp_path):
    assert on_ranks(1, move_the_position, tiny(tmp_path)) == [3]


def set_rates_and_state(settings):
    trainer = make_trainer(settings)
    head, (matrices, vectors) = trainer.model.lm_head.weight, trainer.optimizer.param_groups
    if trainer.progress.step == 0:
        matrices["peak_lr"], vectors["lr"] = 0.04, 0.0
        trainer.optimizer.state[head]["start"] = head.detach().clone()
        trainer.add_state("counter", nn.BatchNorm1d(2))
    trainer.train()
    return snapshot(trainer)


@pytest.mark.slow
def test_rates_and_state_set_by_hand_stay(tmp_path):
    settings = tiny(tmp_path) | {"checkpoint.enable": True, "lr_scheduler.warmup_steps": 4}
    _, log = merged_with_log(1, set_rates_and_state, settings | {"training.steps": 2})
    found, later_log = merged_with_log(2, set_rates_and_state, settings | {"training.steps": 4})
    assert log.count("rate of optimizer group 1 to 0") == 1
    assert "added state counter, which add_state() has not claimed" in later_log
    assert curve(settings, ["lr"]).flatten() == pytest.approx([0.01, 0.02, 0.03, 0.04])
    assert (found["model.norm.weight"] == 1).all()
    start = traced(1, tiny(tmp_path, run="other") | {"training.steps": 1})["start/lm_head.weight"]
    assert torch.equal(found["lm_head.weight/start"], start)


def own_loop(settings):
    torch.set_num_threads(3)
    before = torch.get_num_threads(), os.sched_getscheduler(0)
    os.environ["LOCAL_WORLD_SIZE"] = "2"
    trainer, seen = make_trainer(settings), []
    assert (torch.get_num_threads(), os.sched_getscheduler(0)) == before
    torch.set_num_threads(1)
    trainer.add_writer(lambda step, scalars: seen.append((step, scalars["mine"])))
    trainer.config = with_settings(trainer.config, {"lr_scheduler.warmup_steps": 4})
    for _ in range(2):
        result = trainer.train_step()
        trainer.log({"mine": torch.tensor(2.0) * result.step})
    trainer.close()
    return seen, result.loss


def test_a_loop_of_ones_own_logs_to_the_same_files(tmp_path):
    settings = tiny(tmp_path) | {"metrics.enable_tensorboard": True}
    (((seen, loss), log),) = on_ranks(1, logged, own_loop, settings)
    assert rows(settings)[-1]["lr"] == 0.005
    assert seen == [(1, 2), (2, 4)] and "| mine 4" in log
    assert curve(settings, ["step", "mine", "loss"])[-1].tolist() == [2, 4, loss]
    board = scalars(tmp_path / "run/tb")
    assert [event.value for event in board["mine"]] == [2, 4]
    assert board["loss_metrics/global_avg_loss"][-1].value == pytest.approx(loss)


def edit(what, trainer):
    layers = trainer.model.model.layers
    if what == "parameter" and "3" in layers:
        layers["3"].mlp.adapter = nn.Linear(2, 2)
    elif what == "mixer":
        layers["0"].self_attn.attend = CausalAttention(1.0)
    elif what == "model":
        trainer.model = nn.Sequential(trainer.model)
    elif what == "config":
        trainer.config = with_settings(trainer.config, {"optimizer.lr": 0.5})
    elif what == "partial optimizer":
        trainer.optimizer = torch.optim.SGD(layers.parameters())
    elif what == "outside parameter":
        trainer.optimizer.add_param_group({"params": [nn.Parameter(torch.ones(7))]})
    elif what == "unsavable":
        trainer.optimizer.param_groups[0]["note"] = dataclasses
        trainer.save()


def test_an_edit_that_cannot_take_effect_is_refused_on_all_ranks(tmp_path):
    def case(what, **degrees):
        return train_a_step, tiny(tmp_path) | layout(**degrees), partial(edit, what)

    cases = {
        "layers.3.mlp.adapter.weight and .* after start-up": case("parameter", pp=2),
        "layers.0.self_attn.attend was added or replaced": case("mixer", cp=2),
        "trainer.model cannot be replaced": case("model"),
        "optimizer.lr cannot change": case("config"),
        "The optimizer lacks model.embed_tokens.weight": case("partial optimizer"),
        r"shape \[7\] that is not in trainer.model": case("outside parameter"),
        "note is a module, which a checkpoint cannot hold": case("unsavable"),
    }
    for pattern, message in messages(2, cases).items():
        assert re.search(pattern, message), message


@pytest.mark.slow
def test_new_parameters_must_be_named(tmp_path):
    reference.save_random_model(tmp_path / "start", reference.LLAMA)
    saved = trained(1, tiny(tmp_path, run="saved") | {"checkpoint.enable": True})
    gated = {"model.name": "tests.seams.custom:WITH_A_GATE"}
    step = {"checkpoint.initial_load_path": str(tmp_path / "saved/checkpoint/step-3")}
    cases = {
        "mlp.gate is missing.*model.new_parameters": (make_trainer, from_folder(tmp_path) | gated),
        "mlp.gate was absent.*model.new_parameters": (make_trainer, tiny(tmp_path) | gated | step),
        "matches no parameter": (make_trainer, tiny(tmp_path) | {"model.new_parameters": ["*.x"]}),
    }
    for pattern, message in messages(1, cases).items():
        assert re.search(pattern, message, re.S), message
    # A wide pattern does not throw stored weights away.
    found = traced(2, tiny(tmp_path) | gated | step | {"model.new_parameters": ["*gate*"]})
    assert (found["start/model.layers.2.mlp.gate"] == 0.5).all()
    name = "model.layers.2.mlp.gate_proj.weight"
    assert torch.equal(found[f"start/{name}"], saved[name])
