"""`training.exact`: its sums and hash, users' own parts, resumes and refusals."""

import math
import os

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from minitrain.guards.weights_hash import WeightsHash
from minitrain.shards import local
from minitrain.training import HeadRequest
from minitrain.training.sums import Totals, numbers
from tests.harness import (
    LLAMA,
    assert_same,
    layout,
    logged,
    make_trainer,
    messages,
    on_ranks,
    record,
    rows,
    run_cases,
    sizes,
    snapshot,
    traced,
    train,
    trained,
)
from tests.methods.exact.test_exact import BFLOAT16, ODD, RECIPES, assert_same_bits, exact, outcome
from tests.parallel.test_layouts import BY_OP, FULL

TIED, MOE = RECIPES["tied"], RECIPES["moe"]


def sum_by_hand(settings):
    """Plain autograd on each microbatch, added one by one."""
    trainer = make_trainer(settings | {"training.exact": False})
    batch, total = trainer.next_batch(), {}
    for ids, labels in zip(batch["input_ids"].split(2), batch["labels"].split(2)):
        trainer.engine.passes.is_running = True
        output = trainer.model({"input_ids": ids, "labels": labels}, head=HeadRequest(fused=True))
        (output.predictions.cross_entropy / batch["labels"].numel()).backward()
        for name, parameter in trainer.model.named_parameters():
            total[name] = total.get(name, 0) + parameter.grad.to_local()
            parameter.grad = None
    return total


def test_a_gradient_is_the_microbatches_sum_in_their_order(tmp_path):
    settings = exact(tmp_path, LLAMA | ODD) | {"training.global_batch_size": 14}
    found = traced(3, settings | {"training.steps": 1})
    [expected] = on_ranks(1, sum_by_hand, settings)
    assert_same_bits({name: found[f"step 1/{name}"] for name in expected}, expected)
    norm = math.sqrt(math.fsum(x**2 for g in expected.values() for x in g.flatten().tolist()))
    assert float(found["step 1/grad_norm"]) == pytest.approx(norm, rel=1e-7)


def in_two_calls(settings):
    """Each step adds the gradients of two batches."""
    trainer = make_trainer(settings)
    for _ in range(2):
        trainer.forward_backward(trainer.next_batch())
        trainer.forward_backward(trainer.next_batch())
        trainer.reduce_gradients()
        trainer.update()
    trainer.close()
    return snapshot(trainer)


USERS = {
    "dropout": LLAMA | ODD | {"model.name": "tests.plugins:DROPOUT"},
    "subclasses": MOE
    | {"model.name": "tests.seams.custom:SUBCLASSED", "training.mixed_precision_param": "float32"},
    "lora": MOE | {"lora.rank": 2, "lora.targets": ["gate_up_proj", "down_proj", "o_proj"]},
    "frozen": TIED | {"training.freeze": ["model.embed_tokens.*", "model.layers.0.*"]},
    "norms": TIED | {"optimizer.name": "tests.seams.test_optimizers:TrustRatio"},
    "matrices": MOE | {"optimizer.name": "tests.seams.test_optimizers:Whitened"},
    "torch": TIED | {"optimizer.name": "torch.optim:NAdam"},
    "ramp": MOE | {"training.batch_ramp": [{"until_step": 1, "global_batch_size": 4}]},
}


@pytest.mark.slow
def test_it_holds_for_users_own_parts(tmp_path):
    def cases(run, mesh):
        found = {}
        for name, model in USERS.items():
            experts = layout(ep=2) if mesh and "v_head_dim" in model["model.overrides"] else {}
            settings = exact(tmp_path, model, run + name) | {"training.global_batch_size": 5}
            if name in ("norms", "matrices"):
                del settings["optimizer.eps"]
            found[name] = [settings | mesh | experts]
        return found

    expected = run_cases(1, in_two_calls, cases("one", {}))
    for name, found in run_cases(4, in_two_calls, cases("four", layout(pp=2) | FULL)).items():
        print(name)
        assert_same_bits(found, expected[name])


@pytest.mark.slow
def test_dpo_across_a_resume(tmp_path):
    from tests import reference
    from tests.methods.dpo import test_dpo

    reference.save_random_model(tmp_path / "start", test_dpo.MODEL, tokenizer=True)
    one, moved = (test_dpo.settings_of(tmp_path, run) | {"training.exact": True} for run in "ab")
    expected = trained(1, one)
    trained(3, moved | {"training.steps": 2})
    assert_same_bits(trained(2, moved | layout(pp=2)), expected)
    assert outcome(moved)[-1] == outcome(one)[-1]


@pytest.mark.slow
def test_compiled_blocks_with_and_without_ep_and_recomputation(tmp_path):
    settings = exact(tmp_path, MOE | sizes(first_k_dense_replace=0))
    settings |= {"compile.enable": True, "optimizer.state_dtype": "float8"}
    expected = traced(1, settings)
    assert_same_bits(traced(2, settings | layout(ep=2) | BY_OP), expected)
    assert_same_bits(traced(2, settings | layout(pp=2)), expected)


def resume_in_several_ways(settings):
    said = {}
    for name, change in {
        "first": {},
        "same": {"parallelism.fsdp_reshard_after_forward": "never"} | FULL,
        "microbatch": {"training.local_batch_size": 3},
        "dtype and threads": {"training.local_batch_size": 3} | BFLOAT16,
        "off": {"training.exact": False},
    }.items():
        os.environ["OMP_NUM_THREADS"] = "2" if "threads" in name else ""
        steps = {"training.steps": len(said) + 1, "checkpoint.enable": True}
        _, log = logged(train, settings | change | steps)
        said[name] = "".join(line for line in log.splitlines() if "bits will differ" in line)
    return said


@pytest.mark.slow
def test_a_resume_says_when_the_recipe_has_changed(tmp_path):
    settings = exact(tmp_path, TIED) | {"training.global_batch_size": 3}
    [said] = on_ranks(1, resume_in_several_ways, settings)
    assert said["first"] == said["same"] == ""
    assert "after step 2: training.local_batch_size was 2 and is now 3." in said["microbatch"]
    assert "float32 and is now bfloat16" in said["dtype and threads"]
    assert "(OMP_NUM_THREADS) was 1 and is now 2" in said["dtype and threads"]
    assert "training.exact is now off" in said["off"]
    assert ["weights_hash" in row for row in rows(settings)] == [True] * 4 + [False]


def test_a_batch_that_follows_the_mesh_gets_a_warning(tmp_path, caplog):
    for size in (4, -1):
        settings = exact(tmp_path, TIED, str(size)) | {"training.global_batch_size": size}
        make_trainer(settings).close()
        assert ("Set it to get bitwise identical results" in caplog.text) == (size < 0)


def own_backward(settings):
    trainer = make_trainer(settings)
    batch = trainer.next_batch()
    trainer.model(batch["input_ids"]).value.sum().backward()


def on_unlike_ranks(settings):
    os.environ["OMP_NUM_THREADS"] = str(1 + int(os.environ["RANK"]))
    make_trainer(settings)


def test_what_cannot_be_exact_is_refused(tmp_path):
    settings = exact(tmp_path, TIED) | {"training.global_batch_size": 2}
    shared = exact(tmp_path, MOE) | {"model.name": "tests.plugins:SHARED_BY_EXPERTS"}
    fused = {"optimizer.name": "torch.optim:AdamW", "optimizer.options": {"fused": True}}
    cases = {
        "minitrain.training.Objective": [own_backward, settings],
        "calls _fused_adamw_ on a shard": [train, settings | fused],
        "All experts share model.layers.1.mlp.experts.gain": [make_trainer, shared | layout(ep=2)],
        "rank 1 has threads per rank (OMP_NUM_THREADS) 2, not 1": [on_unlike_ranks, settings],
    }
    for words, message in messages(2, cases).items():
        assert message.startswith(("ConfigError", "ReductionError")) and words in message


def test_experts_that_cannot_run_one_by_one_are_refused_without_ep_too(tmp_path):
    settings = exact(tmp_path, MOE) | {"model.name": "tests.plugins:NUMBERED_EXPERTS"}
    [message] = messages(1, {"": [make_trainer, settings]}).values()
    assert message.startswith("ConfigError: training.exact gives model.layers.1.mlp.experts")


@pytest.mark.slow
def test_experts_that_run_twice_get_both_gradients(tmp_path):
    settings = exact(tmp_path, MOE) | {"model.name": "tests.plugins:EXPERTS_TWICE"}
    settings |= {"training.mixed_precision_param": "float32", "training.steps": 1}
    usual = settings | {"training.exact": False}
    one = run_cases(1, record, {"exact": [settings], "usual": [usual]})
    assert_same(one["exact"], one["usual"])
    meshes = {"ep": [settings | layout(ep=2)], "pp": [settings | layout(pp=2, ep=2) | FULL]}
    for found in run_cases(4, record, meshes).values():
        assert_same_bits(found, one["exact"])


def starve_the_later_experts(trainer, _batch):
    for router in trainer.model.routers().values():
        router.e_score_correction_bias[router.n_experts // 2 :] = -10


@pytest.mark.slow
def test_a_rank_whose_experts_get_no_token_keeps_the_bits(tmp_path):
    settings = exact(tmp_path, MOE) | {"training.steps": 1}
    expected = traced(1, settings, starve_the_later_experts)
    assert not expected["step 1/load 1"].chunk(2)[1].any()
    assert_same_bits(traced(2, settings | layout(ep=2) | BY_OP, starve_the_later_experts), expected)


def test_a_way_around_the_dispatch_is_refused(tmp_path):
    def case(name, changes):
        return [train, exact(tmp_path, MOE) | {"model.name": f"tests.plugins:{name}"} | changes]

    usual = {"training.exact": False}
    cases = {
        "exact EP": case("EXPERTS_DIRECTLY", layout(ep=2)),
        "ETP": case("EXPERTS_DIRECTLY", layout(tp=2, etp=2) | usual),
        "its own": case("OWN_DISPATCH", layout(ep=2) | usual),
    }
    found = messages(2, cases)
    assert all("ConfigError" in text and "dispatch" in text for text in found.values()), found


class Directed(torch.optim.Optimizer):
    def __init__(self, params, lr, weight_decay, direction):
        super().__init__(params, {"lr": lr})
        self.direction = {
            "rsqrt": lambda grad: grad * (grad.bfloat16().abs() + 1).rsqrt(),
            "alpha": lambda grad: grad.bfloat16().add(grad.abs().bfloat16(), alpha=0.37),
            "in place": lambda grad: grad.bfloat16().sub_(grad.abs().bfloat16(), alpha=0.37),
            "noise": torch.randn_like,
        }[direction]

    @torch.no_grad()
    def step(self):
        for p in (p for group in self.param_groups for p in group["params"]):
            p.sub_(self.direction(p.grad), alpha=0.1)


def directed(folder, direction, run="run"):
    settings = exact(folder, TIED, run + direction) | {"optimizer.name": f"{__name__}:Directed"}
    del settings["optimizer.eps"]
    settings |= {"training.steps": 1, "training.global_batch_size": 2}
    return settings | {"optimizer.options": {"direction": direction}}


@pytest.mark.slow
def test_an_optimizer_s_bfloat16_arithmetic_keeps_its_bits(tmp_path):
    def cases(run):
        return {name: [directed(tmp_path, name, run)] for name in ("rsqrt", "alpha", "in place")}

    expected = run_cases(1, train, cases("one"))
    for name, found in run_cases(2, train, cases("two")).items():
        assert_same_bits(found, expected[name])


def test_an_optimizer_s_noise_on_a_shard_is_refused(tmp_path):
    [message] = messages(1, {"": [train, directed(tmp_path, "noise")]}).values()
    assert message.startswith("ConfigError: The optimizer calls randn_like on a shard")


def hashes_after_edits(settings):
    trainer = make_trainer(settings)
    digest, tensors = WeightsHash(trainer.model, trainer.mesh), trainer.model.tensors()
    found = [digest()]
    with torch.no_grad():
        for tensor in map(local, tensors.values()):
            for bit in (1, -(2**31)):
                tensor.view(torch.int32).view(-1)[-1] ^= bit
                found.append(digest())
        head = local(tensors["lm_head.weight"])
        for dim in (0, 1):  # the same values in other places
            head.copy_(head.flip(dim))
            found.append(digest())
    return found


def test_the_hash_sees_each_tensor_s_bits_and_their_places(tmp_path):
    [found] = on_ranks(1, hashes_after_edits, exact(tmp_path, MOE))
    assert len(set(found)) == len(found) > 50


@given(st.lists(st.floats(-(2.0**100), 2.0**100, width=32), min_size=1), st.randoms())
def test_a_term_s_sum_is_right_and_ignores_the_order(values, random):
    def total(values):
        ranks = Totals(), Totals()
        for value in values:
            random.choice(ranks).add([("x", torch.tensor(value))])
        return numbers(sum(sums.digits(["x"], torch.device("cpu")) for sums in ranks))

    assert total(values) == total(random.sample(values, len(values)))
    assert total(values) == pytest.approx([math.fsum(values)], rel=1e-14, abs=1e-40)
