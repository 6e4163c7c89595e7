"""LoRA dropout: PEFT's maths given the same masks, and the same masks on any mesh."""

import json
from functools import partial
from types import SimpleNamespace

import numpy as np
import peft
import pytest
import torch
from torch import nn
from torch.testing import assert_close

from minitrain.checkpoint.overlay import overlay_of
from minitrain.data.batch import RANDOM_BITS, Batch
from minitrain.methods.lora.dropout import Dropout
from minitrain.models import Converter
from minitrain.nn import MoE
from minitrain.nn.context import SequenceShard
from minitrain.training.batch import Microbatch
from tests import reference
from tests.families import FAMILIES
from tests.harness import (
    DEEPSEEK,
    assert_same,
    curve,
    from_folder,
    layout,
    make_trainer,
    message_of,
    record,
    run_cases,
    tiny,
    train,
    uneven_documents,
)
from tests.methods.lora.test_peft import with_peft

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")
ONE_RANK = SimpleNamespace(rank=lambda axis: 0, dims=SimpleNamespace(etp=1))
EVERYTHING = {"lora.rank": 2, "lora.targets": ["all-linear", "lm_head", "embed_tokens"]}
BY_OP = {"activation_checkpoint.mode": "selective"}
BY_OP |= {"activation_checkpoint.selective_ac_option": "op"}


def masks(rate=0.25, part="block 0", salt=1, batch="batch 1", first=0, compiled=False):
    """[sequences, tokens, units], times the gain."""
    ids = Batch(input_ids=torch.zeros(8, 128))
    bits = Microbatch(ids, ids, range(first, first + 8)).with_random_bits(0, batch).padded
    dropout, x = Dropout(rate, part, SequenceShard(), ONE_RANK), torch.ones(8, 128, 256)
    dropout.begin(nn.Module(), bits)
    linear = torch.compile(dropout.linear) if compiled else dropout.linear
    return linear(x.flatten(0, 1), torch.eye(256), dropout.keys_of(x), salt, 0).view_as(x)


def test_masks_have_the_rate_and_are_independent():
    kept = masks()
    assert kept.unique().tolist() == pytest.approx([0, 4 / 3])
    assert kept.mean().item() == pytest.approx(1, abs=0.005)
    others = [kept.roll(1, dim) for dim in range(3)]
    others += [masks(part="block 1"), masks(salt=2), masks(batch="batch 2")]
    for other in others:
        assert abs(torch.corrcoef(torch.stack([kept.flatten(), other.flatten()]))[0, 1]) < 0.01
    assert torch.equal(masks(first=3)[:5], kept[3:]) and not masks(rate=1.0).any()


def test_a_step_is_pefts_with_the_same_masks(tmp_path, monkeypatch):
    options = {"target_modules": ["v_proj", "down_proj", "lm_head"], "lora_dropout": 0.3}
    net = with_peft(tmp_path, reference.LLAMA | {"num_hidden_layers": 2}, **options).train()
    drawn, linear = [], Dropout.linear

    def noting(self, x, a, *rest):
        drawn.append(linear(self, torch.ones_like(x), torch.eye(x.shape[1]), *rest))
        return linear(self, x, a, *rest)

    monkeypatch.setattr(Dropout, "linear", noting)
    settings = from_folder(tmp_path) | {"lora.from_pretrained": str(tmp_path / "adapter")}
    settings |= {"training.steps": 2, "validation.dataset": str(tmp_path / "held.npy")}
    np.save(tmp_path / "held.npy", held := np.random.default_rng(1).integers(61, size=33))
    train(settings)
    assert len(drawn) == 2 * 6 and torch.equal(drawn[4], drawn[5])  # the head's, in backward too
    given = iter(drawn[:5] + drawn[6:11])
    for module in filter(lambda m: isinstance(m, nn.Dropout), net.modules()):
        module.forward = lambda x: x * next(given).view_as(x) if net.training else x
    expected = reference.train(net, settings["training.dataset"], steps=2)
    np.testing.assert_allclose(curve(settings, ["loss", "grad_norm"]), expected, rtol=1e-5)
    samples = torch.from_numpy(held).unfold(0, 17, 16)
    loss = reference.cross_entropy(net.eval()(samples[:, :-1]).logits, samples[:, 1:])
    last = json.loads((tmp_path / "run/metrics.jsonl").read_text().splitlines()[-1])
    assert last["val_loss"] == pytest.approx(loss.item(), rel=1e-5)
    assert peft.PeftConfig.from_pretrained(tmp_path / "run/adapter").lora_dropout == 0.3


def steps_of(settings):
    return {name: piece.values for name, piece in record(settings, uneven_documents).items()}


def experts_settings(folder, family="gpt_oss"):
    reference.save_random_model(folder / "start", FAMILIES[family])
    return from_folder(folder) | EVERYTHING | {"lora.dropout": 0.3, "training.steps": 2}


def test_microbatches_and_recomputation_change_no_mask(tmp_path):
    settings = experts_settings(tmp_path) | {"lora.targets": ["gate_up_proj", "down_proj"]}
    expected = steps_of(settings)
    without = steps_of(settings | {"lora.dropout": 0.0})
    for name in ("gate_up_proj", "down_proj"):
        key = f"step 1/model.layers.0.mlp.experts.{name}_lora_B"
        assert 0.2 < (expected[key] - without[key]).norm() / without[key].norm() < 1.5
    assert_same(steps_of(settings | BY_OP | {"training.local_batch_size": 4}), expected)


@pytest.mark.slow
def test_the_masks_are_the_same_on_any_mesh(tmp_path):
    settings = experts_settings(tmp_path)
    one_each = {"training.local_batch_size": 1}
    meshes = [
        layout(tp=4, ep=2, etp=2),
        layout(pp=2, cp=2, ep=2) | one_each | BY_OP,
        layout(pp=2, tp=2) | one_each | {"activation_checkpoint.mode": "full"},
    ]
    (expected,) = run_cases(1, record, {"": (settings, uneven_documents)}).values()
    cases = {str(mesh): (settings | mesh, uneven_documents) for mesh in meshes}
    for found in run_cases(4, record, cases).values():
        assert_same(found, expected)


def traced_steps(settings):
    """Inductor would take a minute, so it compiles only a mask."""
    assert torch.equal(masks(compiled=True), masks())
    torch.compile = partial(torch.compile, backend="aot_eager")
    return {k: x for k, x in record(settings).items() if x.values.is_floating_point()}


@pytest.mark.slow
def test_compiled_blocks_draw_the_same_masks_on_a_quantised_base(tmp_path):
    settings = experts_settings(tmp_path, "qwen3_moe") | {"lora.quantize": "nf4"} | BY_OP
    compiled = {"compile.enable": True, "compile.components": ["model"]}
    cases = {"eager": (settings,), "compiled": (settings | compiled,)}
    assert_same(*run_cases(1, traced_steps, cases).values())


def test_a_resume_keeps_its_dropout_and_a_new_run_may_change_it(tmp_path):
    with_peft(tmp_path, reference.LLAMA | {"num_hidden_layers": 1})
    settings = from_folder(tmp_path) | {"lora.from_pretrained": str(tmp_path / "adapter")}
    unbroken = settings | {"job.dump_folder": str(tmp_path / "unbroken")}
    train(unbroken)
    train(settings | {"checkpoint.enable": True, "training.steps": 1})
    # As for a run of a release that passed over this.
    path = tmp_path / "adapter/adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"lora_dropout": 0.5}))
    changed = settings | {"checkpoint.enable": True, "lora.dropout": 0.5}
    assert "was trained with lora.dropout = 0.0" in message_of(make_trainer, changed)
    train(settings | {"checkpoint.enable": True})
    assert_close(curve(settings), curve(unbroken), rtol=0, atol=0)
    following = from_folder(tmp_path, "next") | {"lora.rank": 3, "lora.alpha": 5}
    following |= {"lora.targets": ["q_proj", "v_proj"], "lora.dropout": 0.1}
    train(following | {"checkpoint.initial_load_path": str(tmp_path / "run/checkpoint/step-3")})


def test_only_a_training_step_has_random_bits(tmp_path):
    trainer, seen = make_trainer(tiny(tmp_path)), []
    trainer.model.register_forward_pre_hook(lambda _, args: seen.append(args[0].get(RANDOM_BITS)))
    trainer.engine.score(batch := trainer.next_batch())
    trainer.forward_backward(batch)
    trainer.forward_backward(batch)
    trainer.close()
    assert seen[0] is None and (seen[1] != seen[2]).all()


class OwnMoE(MoE):
    def forward(self, *args):
        return super().forward(*args)


def test_code_that_may_reorder_tokens_is_refused(tmp_path):
    settings = tiny(tmp_path, DEEPSEEK) | {"lora.rank": 2, "lora.dropout": 0.1}
    settings |= {"training.plugins": [{"name": f"{__name__}:WithOwnMoE"}]}
    assert "into model.layers.1.mlp.experts" in message_of(make_trainer, settings)


class WithOwnMoE(Converter):
    def convert_part(self, name, part):
        if isinstance(getattr(part, "mlp", None), MoE):
            part.mlp.__class__ = OwnMoE


def test_an_adapter_on_experts_keeps_the_dropout_that_peft_cannot_hold(tmp_path):
    reference.save_random_model(tmp_path / "start", FAMILIES["qwen3_moe"])
    train(from_folder(tmp_path) | {"lora.rank": 2, "lora.dropout": 0.1, "training.steps": 1})
    following = from_folder(tmp_path, "next") | {"lora.from_pretrained": f"{tmp_path}/run/adapter"}
    (trainer := make_trainer(following)).close()
    assert overlay_of(trainer.model).adapter.dropout == 0.1
