"""Families with unusual blocks, under the methods that reach into a model."""

import numpy as np
import pytest
import torch

from minitrain.methods.lora import nf4
from tests import reference, rollouts
from tests.families import FAMILIES, GEMMA4_MOE
from tests.harness import (
    assert_same,
    curve,
    each,
    from_folder,
    layout,
    make_trainer,
    record,
    run_cases,
    traced,
    train,
    uneven_documents,
)
from tests.methods.dpo import test_dpo
from tests.methods.grpo.test_grpo import rewards_of
from tests.parallel.test_layouts import BY_OP, FULL

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error:FSDP2-wrapped")]
TABLES = {name: FAMILIES[name] for name in ("gemma4", "glm4_moe", "mixtral", "olmo3", "smollm3")}
# With every part at once.
TABLES["gemma4"] = GEMMA4_MOE | {"num_kv_shared_layers": 2, "hidden_size_per_layer_input": 6}


def started(folder, name):
    reference.save_random_model(folder / name / "start", TABLES[name])
    return from_folder(folder / name) | {"training.steps": 2}


def test_exact_runs_with_lora_and_muon_are_bitwise_identical_in_a_pipeline(tmp_path):
    exact = {"training.exact": True, "training.local_batch_size": 2}
    exact |= {"training.mixed_precision_param": "bfloat16"}
    bases = {name: started(tmp_path, name) | exact for name in TABLES}
    cases = {name: settings | {"lora.rank": 2} for name, settings in bases.items()}
    cases["muon"] = bases["gemma4"] | {"optimizer.name": "Muon"}
    alone, staged = (
        run_cases(ranks, record, {k: [x | mesh, uneven_documents] for k, x in cases.items()})
        for ranks, mesh in ((1, {}), (2, layout(pp=2) | FULL))
    )
    for case, expected in alone.items():
        assert expected["step 2/grad_norm"] > 0
        assert not [k for k in expected if not torch.equal(staged[case][k], expected[k])], case


@pytest.mark.parametrize("name", ["gemma4", "olmo3"])
def test_tp_over_too_few_heads_by_op(name, tmp_path):
    settings = started(tmp_path, name)
    expected = traced(1, settings, uneven_documents)
    assert_same(traced(4, settings | layout(tp=4) | BY_OP, uneven_documents), expected)


def test_dpo_with_a_shared_prompt_trains_as_transformers_does(tmp_path):
    cases, expected = {}, {}
    for name, table in TABLES.items():
        net = reference.save_random_model(tmp_path / name / "start", table, tokenizer=True)
        expected[name], _ = test_dpo.plain_loop(net)
        cases[name] = [test_dpo.settings_of(tmp_path / name, "run")]
    each(train, cases)
    for name, (settings,) in cases.items():
        found = curve(settings, test_dpo.KEYS)
        np.testing.assert_allclose(found, expected[name], rtol=1e-4, atol=2e-5, err_msg=name)


@pytest.mark.parametrize("name", TABLES)
def test_nf4_trains_the_model_with_its_blocks_rounded(name, tmp_path):
    settings = started(tmp_path, name) | {"lora.rank": 2, "lora.quantize": "nf4"}
    train(settings)
    net = reference.load(tmp_path / name / "start")
    for key, p in net.model.layers.named_parameters():
        if p.ndim > 1 and not key.endswith(("mlp.gate.weight", "router.proj.weight")):
            p.data = nf4.dequantize(nf4.quantize(p.data, 1), p.shape[-1], p.data)
    ((loss, _),) = reference.train(net, settings["training.dataset"], steps=1)
    (first, norm), _ = curve(settings, ["loss", "grad_norm"])
    assert first == pytest.approx(loss, rel=1e-5) and norm > 0


@pytest.mark.parametrize("name", TABLES)
def test_grpo_samples_and_learns_as_transformers_would(name, tmp_path):
    ids = {"vocab_size": len(rollouts.LETTERS) + 1, "eos_token_id": rollouts.END}
    net = rollouts.save_model(tmp_path / "start", TABLES[name] | ids)
    trainer = make_trainer(settings := rollouts.grpo(tmp_path, scale_rewards="none"))
    _, result = rollouts.gradients(trainer)
    trainer.close()
    rewards, terms = rewards_of(sampled := rollouts.logged(settings, 1), 1), []
    for rollout, advantage in zip(sampled, (rewards - rewards.mean(1, keepdim=True)).flatten()):
        terms.append(advantage * (log_probs := rollouts.drawn(net, rollout)))
        np.testing.assert_allclose(rollout["log_probs"], log_probs.detach(), atol=1e-4)
    torch.cat(terms).mean().backward()
    norm = torch.nn.utils.clip_grad_norm_(net.parameters(), 1.0)
    assert result.grad_norm == pytest.approx(norm.item(), rel=1e-4)
