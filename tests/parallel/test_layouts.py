"""The promise: every layout gives one process's starting weights, gradients and updates."""

import numpy as np
import pytest
import torch
import torch.distributed as dist

from tests import reference
from tests.harness import (
    DEEPSEEK,
    LLAMA,
    assert_same,
    assert_same_updates,
    curve,
    from_folder,
    layout,
    make_trainer,
    on_ranks,
    sizes,
    tiny,
    traced,
    trained,
    uneven_documents,
)

ONE_ROW = {"training.local_batch_size": 1}
FULL = {"activation_checkpoint.mode": "full"}
SELECTIVE = {"activation_checkpoint.mode": "selective"}
BY_OP = SELECTIVE | {"activation_checkpoint.selective_ac_option": "op"}
INTERLEAVED = {"parallelism.pipeline_parallel_schedule": "Interleaved1F1B"}
MODELS = {
    "dense": LLAMA,
    "tied": LLAMA | sizes(tie_word_embeddings=True, attention_bias=True, mlp_bias=True),
    "moe": DEEPSEEK,
}
LAYOUTS = {
    "dense accumulation": (1, {"training.local_batch_size": 4}),
    "dense fsdp4": (4, ONE_ROW),
    "dense hsdp": (4, layout(replicate=2) | ONE_ROW),
    "dense replicate4": (4, layout(replicate=4) | SELECTIVE),
    "dense cp2 tp2": (4, layout(cp=2, tp=2) | BY_OP),
    "dense cp4": (4, layout(cp=4)),
    "dense pp2 hsdp": (4, layout(pp=2, replicate=2) | ONE_ROW),
    "dense pp3 head alone": (
        3,
        layout(pp=3) | {"parallelism.pipeline_parallel_stage_layers": [1, 3, 0]},
    ),
    "tied fsdp3 tp2": (6, layout(tp=2) | {"parallelism.fsdp_reshard_after_forward": "never"}),
    "tied pp3": (3, layout(pp=3)),
    "tied interleaved tp2": (4, layout(pp=2, tp=2) | INTERLEAVED | ONE_ROW),
    "tied tp4 over two kv heads": (4, layout(tp=4)),
    "moe fsdp2 tp2": (4, layout(tp=2) | FULL),
    "moe ep4": (4, layout(ep=4) | ONE_ROW),
    "moe ep2 by op": (4, layout(ep=2) | BY_OP),
    "moe etp3": (3, layout(etp=3)),
    "moe hsdp tp2 ep2 etp2": (8, layout(replicate=2, tp=2, ep=2, etp=2) | ONE_ROW | FULL),
    "moe cp2 ep2": (2, layout(cp=2, ep=2)),
    "moe pp2 ep2": (4, layout(pp=2, ep=2) | {"training.local_batch_size": 2}),
    "moe interleaved fsdp2": (4, layout(pp=2) | INTERLEAVED | ONE_ROW | FULL),
}


@pytest.fixture(scope="module")
def one_process(tmp_path_factory):
    folder = tmp_path_factory.mktemp("one")
    return {
        name: traced(1, tiny(folder, model), uneven_documents) for name, model in MODELS.items()
    }


@pytest.mark.parametrize(
    "name", [pytest.param(k, marks=[pytest.mark.slow] * (n > 4)) for k, (n, _) in LAYOUTS.items()]
)
def test_a_layout_computes_what_one_process_does(name, one_process, tmp_path):
    (ranks, settings), model = LAYOUTS[name], name.split()[0]
    found = traced(ranks, tiny(tmp_path, MODELS[model]) | settings, uneven_documents)
    assert_same(found, one_process[model])


def forbid_recompiling(trainer, batch):
    uneven_documents(trainer, batch)
    if trainer.progress.step == 1:
        torch.compiler.set_stance("fail_on_recompile")


def validated(settings):
    return make_trainer(settings).validate()


@pytest.mark.slow
def test_ranks_with_uneven_shards_each_get_their_own_cached_program(tmp_path):
    settings = tiny(tmp_path) | sizes(num_hidden_layers=1)
    np.save(tmp_path / "held_out.npy", np.load(settings["training.dataset"])[::-1])
    settings |= {"validation.enable": True, "validation.dataset": str(tmp_path / "held_out.npy")}
    [expected] = on_ranks(1, validated, settings)
    settings |= layout(tp=2) | {"compile.enable": True, "compile.components": ["model"]}
    for _ in range(2):  # the second start finds the programs on disk
        assert on_ranks(2, validated, settings) == pytest.approx([expected] * 2, rel=1e-6)


@pytest.mark.slow
def test_compiled_blocks_agree_and_do_not_recompile_as_routing_changes(one_process, tmp_path):
    settings = tiny(tmp_path, DEEPSEEK) | layout(tp=2, ep=2) | {"compile.enable": True}
    assert_same(traced(2, settings, forbid_recompiling), one_process["moe"])


@pytest.mark.parametrize("table", [reference.LLAMA, reference.DEEPSEEK], ids=["dense", "moe"])
def test_a_mesh_trains_and_exports_as_a_plain_transformers_loop(table, tmp_path):
    net = reference.save_random_model(tmp_path / "start", table)
    start = {name: tensor.clone() for name, tensor in net.state_dict().items()}
    settings = tiny(tmp_path, {"model.from_pretrained": str(tmp_path / "start")}) | ONE_ROW
    settings |= layout(tp=2, ep=2 if table is reference.DEEPSEEK else 1)
    settings |= {
        "data.shuffle": False,
        "moe.aux_loss_weight": 0,
        "moe.bias_update_rate": 1e-3,
        "checkpoint.last_save_in_hf": True,
    }
    trained(4, settings)

    expected = reference.train(net, settings["training.dataset"])
    np.testing.assert_allclose(curve(settings, ["loss", "grad_norm"]), expected, rtol=1e-5)
    assert curve(settings)[-1, -1] == 3 * 6 * 16
    assert_same_updates(reference.load(tmp_path / "run/hf").state_dict(), net, start)


def test_tp_that_neither_divides_the_kv_heads_nor_is_their_multiple(tmp_path):
    settings = tiny(tmp_path) | sizes(hidden_size=24, num_attention_heads=6, num_key_value_heads=3)
    assert_same(traced(2, settings | layout(tp=2)), traced(1, settings))


def test_replicas_count_once_in_a_checkpoint_and_an_export(tmp_path):
    table = reference.LLAMA | {"tie_word_embeddings": True, "num_key_value_heads": 1}
    net = reference.save_random_model(tmp_path / "start", table)
    start = {name: tensor.clone() for name, tensor in net.state_dict().items()}
    settings = from_folder(tmp_path) | {
        "checkpoint.enable": True,
        "checkpoint.last_save_in_hf": True,
    }
    trained(2, settings | layout(pp=2) | {"training.steps": 1})
    trained(4, settings | layout(pp=2, tp=2))
    expected = reference.train(net, settings["training.dataset"])
    np.testing.assert_allclose(curve(settings, ["loss", "grad_norm"]), expected, rtol=1e-5)
    assert_same_updates(reference.load(tmp_path / "run/hf").state_dict(), net, start)


def starve_experts(trainer, batch):
    for router in trainer.model.routers().values():
        router.e_score_correction_bias[4:] = -10


def test_a_rank_whose_experts_get_no_token(tmp_path):
    found = traced(2, tiny(tmp_path, DEEPSEEK) | layout(ep=2), starve_experts)
    assert found["step 2/load 1"][4:].sum() == 0
    assert found["step 2/load 1"].sum() == 6 * 16 * 2
    assert_same(found, traced(1, tiny(tmp_path, DEEPSEEK), starve_experts))


@pytest.mark.parametrize("mesh", [layout(tp=2, ep=2), layout(pp=2) | INTERLEAVED], ids=["tp", "pp"])
@pytest.mark.slow
def test_bfloat16_follows_float32_and_the_bias_still_moves(mesh, one_process, tmp_path):
    settings = tiny(tmp_path, DEEPSEEK) | mesh | {"training.mixed_precision_param": "bfloat16"}
    found = traced(4, settings, uneven_documents)
    for step in (1, 2, 3):
        expected = one_process["moe"][f"step {step}/loss"]
        assert 0 < abs(found[f"step {step}/loss"] / expected - 1) < 0.02
    bias = found["update/model.layers.1.mlp.gate.e_score_correction_bias"]
    assert bias.dtype == torch.float32 and bias.abs().max() >= 1e-3


def count_all_reduces(settings):
    trainer, calls, all_reduce = make_trainer(settings), [], dist.all_reduce

    def counted(tensor, op=dist.ReduceOp.SUM, group=None, **kwargs):
        calls.append(group is trainer.mesh.groups["replicate"])
        return all_reduce(tensor, op, group, **kwargs)

    dist.all_reduce = counted
    trainer.train_step()
    return sum(calls)


@pytest.mark.slow
def test_accumulation_does_not_repeat_the_replica_all_reduce(tmp_path):
    settings = tiny(tmp_path) | layout(replicate=2)
    once, accumulated = (on_ranks(2, count_all_reduces, settings | s)[0] for s in ({}, ONE_ROW))
    assert once == accumulated > 0


def test_the_seed_matters(one_process, tmp_path):
    other = traced(1, tiny(tmp_path) | {"training.seed": 1})
    name = "start/lm_head.weight"
    assert not torch.equal(other[name], one_process["dense"][name])
