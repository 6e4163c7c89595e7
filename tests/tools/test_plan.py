"""`plan` against real ranks, and its search against the trainer."""

import dataclasses
import gc
import itertools
import re
import shlex
import weakref
from collections import Counter
from contextlib import suppress
from unittest.mock import patch

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from minitrain import ConfigError, Trainer
from minitrain.config import from_settings, load_config, to_toml, with_settings
from minitrain.methods.exact.reducer import ExactReducer
from minitrain.parallel import ParallelDims
from minitrain.tools import plan
from minitrain.tools.plan.memory import exact_memory, fullest_rank, layout_of, memory_of
from minitrain.tools.plan.parts import ModelParts
from minitrain.tools.plan.search import USABLE_MEMORY, Search
from minitrain.tools.plan.speed import DEVICES, step_seconds
from minitrain.tools.plan.trace import fake_mesh
from minitrain.tools.plan.traffic import AXES, AxisGroup, traffic_of
from tests.harness import (
    DEEPSEEK,
    LLAMA,
    ROOT,
    each,
    errors_of,
    flags,
    layout,
    logged,
    make_trainer,
    on_ranks,
    sizes,
    tiny,
)

ASYNC = {"checkpoint.enable": True, "checkpoint.async_mode": "async"}


class Meter(TorchDispatchMode):
    """The peak of all tensors in the process, and the bytes that collectives send, by group."""

    def __init__(self):
        super().__init__()
        self.storages, self.peak, self.sent = weakref.WeakSet(), 0, Counter()
        gc.collect()
        self.note(gc.get_objects())

    def note(self, values):
        for value in values:
            if issubclass(type(value), torch.Tensor):
                value = getattr(value, "_local_tensor", value)
                if type(value) in (torch.Tensor, torch.nn.Parameter) and value.is_cpu:
                    self.storages.add(value.untyped_storage())
        self.peak = max(self.peak, sum(storage.nbytes() for storage in self.storages))

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        if not op.is_view:
            self.note(tree_leaves(result))
        if "c10d" in op.namespace:
            self.count(op._opname, dict(zip((a.name for a in op._schema.arguments), args)))
        return result

    def count(self, name, given):
        if "group_name" in given:
            group = dist.distributed_c10d._resolve_process_group(given["group_name"])
        elif "process_group" in given:
            group = dist.ProcessGroup.unbox(given["process_group"])
        else:
            return
        n, own = group.size(), group.rank()
        (x,) = given.get("tensors") or given.get("input_tensors") or [given["input"]]
        splits = given.get("input_split_sizes")
        # How many times its input a rank has to send. All-reduce is reduce-scatter and all-gather.
        times = {
            "all_gather_into_tensor": n - 1,
            "allgather_": n - 1,
            "reduce_scatter_tensor": 1 - 1 / n,
            "all_reduce": 2 - 2 / n,
            "allreduce_": 2 - 2 / n,
            "broadcast_": (n - 1) * (given.get("root_rank") == own),
            "send": 1,
            "recv_": 0,
        }
        for all_to_all in ("all_to_all_single", "alltoall_base_"):
            times[all_to_all] = 1 - (splits[own] / max(sum(splits), 1) if splits else 1 / n)
        self.sent[group.group_name] += times[name] * x.nbytes


def measured(settings):
    """Of the second step, when all that is made on first use is there."""
    trainer = make_trainer(settings)
    trainer.train_step()
    with Meter() as meter:
        trainer.train_step()
    trainer.close()
    axes = {group.group_name: axis for axis, group in trainer.mesh.groups.items()}
    sent = Counter()
    for name, size in meter.sent.items():
        sent[axes.get(name, "world").replace("dispatch", "ep")] += size
    return meter.peak, sent


def planned(settings, ranks):
    parts = ModelParts(config := from_settings(settings))
    found = layout_of(parts, config, ranks)
    return [
        (exact_memory(parts, found, rank).total, traffic_of(parts, found, rank))
        for rank in range(found.dims.pp)
    ]


def batch(rows, local):
    return {"training.global_batch_size": rows, "training.local_batch_size": local}


def recompute(mode, option="2"):
    return {"activation_checkpoint.mode": mode, "activation_checkpoint.selective_ac_option": option}


BFLOAT16 = {"training.mixed_precision_param": "bfloat16"}
INTERLEAVED = {"parallelism.pipeline_parallel_schedule": "Interleaved1F1B"}
NEVER = {"parallelism.fsdp_reshard_after_forward": "never"}
ONCE = {"parallelism.fsdp_once_per_step": True}
EXACT = {"training.exact": True}
TIED = sizes(tie_word_embeddings=True)
GEMMA4 = {"model.name": "gemma4"} | sizes(num_key_value_heads=1)
# With long sequences activations make most of the peak, and with short ones the weights do.
LAYOUTS = {
    "fsdp": (2, LLAMA, 16, batch(2, 1)),
    "fsdp, tied": (3, LLAMA, 32, batch(8, 2) | TIED | NEVER | BFLOAT16),
    "fsdp, once a step": (2, LLAMA, 32, batch(8, 1) | ONCE | BFLOAT16),
    "ep, once a step": (2, DEEPSEEK, 64, batch(8, 1) | layout(ep=2) | ONCE),
    "exact, once a step": (2, LLAMA, 32, batch(6, 1) | TIED | EXACT | ONCE),
    "hsdp": (4, LLAMA, 64, batch(16, 2) | layout(replicate=2) | recompute("selective") | BFLOAT16),
    "tp": (4, LLAMA, 128, batch(8, 2) | layout(tp=2) | recompute("full")),
    "tp, copied key-value heads": (4, LLAMA, 32, batch(4, 2) | layout(tp=4)),
    "cp": (4, LLAMA, 128, batch(2, 2) | layout(cp=4)),
    "tp, cp": (4, DEEPSEEK, 128, batch(4, 2) | layout(tp=2, cp=2) | recompute("selective", "op")),
    "ep": (4, DEEPSEEK, 64, batch(8, 1) | layout(ep=2) | recompute("full") | BFLOAT16),
    "etp": (4, DEEPSEEK, 128, batch(4, 2) | layout(tp=2, ep=2, etp=2)),
    "pp": (4, LLAMA, 64, batch(12, 1) | layout(pp=2) | TIED),
    "pp, interleaved": (
        4, DEEPSEEK, 64,
        batch(12, 1) | layout(pp=2, ep=2) | INTERLEAVED | recompute("full") | BFLOAT16,
    ),
    "pp, passed tensors": (4, GEMMA4, 64, batch(6, 1) | layout(pp=2, tp=2) | recompute("full")),
    "exact": (4, DEEPSEEK, 32, batch(14, 2) | layout(replicate=2, ep=2) | EXACT),
    "exact, tied": (2, LLAMA, 32, batch(4, 1) | TIED | EXACT | BFLOAT16),
    # With one group of experts, so few tokens still spread evenly over the EP ranks.
    "exact, pp": (
        4, DEEPSEEK, 128,
        batch(8, 1) | layout(pp=2, ep=2) | EXACT | recompute("full") | sizes(n_group=1),
    ),
}  # fmt: skip


def settings_of(name, folder):
    ranks, model, tokens, extra = LAYOUTS[name]
    np.save(folder / "tokens.npy", np.random.default_rng(0).integers(512, size=8192))
    wider = sizes(vocab_size=512, hidden_size=64, intermediate_size=192)
    if model is DEEPSEEK:
        wider |= sizes(moe_intermediate_size=48, initializer_range=0.02)
    return ranks, tiny(folder, model) | wider | {"training.seq_len": tokens} | extra


@pytest.mark.parametrize(
    "name",
    [name if name == "fsdp" else pytest.param(name, marks=pytest.mark.slow) for name in LAYOUTS],
)
def test_memory_and_traffic_are_those_of_real_ranks(name, tmp_path):
    ranks, settings = settings_of(name, tmp_path)
    real, (stages,) = on_ranks(ranks, measured, settings), on_ranks(1, planned, settings, ranks)
    gaps = {}
    for stage, (total, traffic) in enumerate(stages):
        peaks, sent = zip(*real[stage * ranks // len(stages) :][: ranks // len(stages)])
        gaps[stage, "memory"] = total / max(peaks) - 1
        for axis, size in traffic.items():
            # Routing decides which EP ranks send the most, so there plan gives their mean.
            counted = np.mean([x[axis] for x in sent]) if axis == "ep" else sent[0][axis]
            gaps[stage, axis] = size / counted - 1
        # The loss, the norms and the experts' loads.
        gaps[stage, "others"] = sum(sent[0][x] for x in sent[0].keys() - traffic) / sent[0].total()
    print(name, max(peak for peak, _ in real), {key: f"{gap:+.1%}" for key, gap in gaps.items()})
    for (_, what), gap in gaps.items():
        assert abs(gap) < {"memory": 0.15, "others": 0.02}.get(what, 0.05), gaps


def printed(*arguments):
    ((_, output),) = on_ranks(1, logged, plan.main, [*map(str, arguments)])
    return output


def needed(path, world_size):
    parts = ModelParts(config := load_config([f"--config={path}"]))
    return fullest_rank(parts, layout_of(parts, config, world_size))[1].total


@pytest.mark.slow
def test_every_large_recipe_fits_on_the_gpus_that_it_names():
    cases = {}
    for path in (ROOT / "train_configs").glob("*.toml"):
        if 'dataset = "c4"' in (text := path.read_text()):
            counts = re.search(r"for (.*) GPUs of 80 GB", text)[1].replace(",", "")
            cases |= {(path.stem, n): (path, int(n)) for n in re.findall(r"\d+", counts)}
    assert len(cases) >= 6
    (totals,) = on_ranks(1, each, needed, cases)
    assert max(totals.values()) <= USABLE_MEMORY * 80e9, totals


def groups_of(dims, rank):
    with fake_mesh(dims, ExactReducer(), rank) as mesh:
        groups = mesh.groups | {"ep": mesh.groups["dispatch"]}
        return {axis: dist.get_process_group_ranks(groups[axis]) for axis in AXES}


@pytest.mark.parametrize(
    "dims", [ParallelDims(2, 2, 2, 2, 2, 2, 2), ParallelDims(1, 2, 2, 2, 3, 6), ParallelDims(tp=6)]
)
def test_an_axis_crosses_hosts_where_one_of_the_meshs_groups_does(dims):
    cases = {rank: (dims, rank) for rank in range(dims.world_size)}
    (real,) = on_ranks(1, each, groups_of, cases)
    for axis, per_host in itertools.product(AXES, (1, 2, 4, 6, 8, 16)):
        crosses = any(len({r // per_host for r in groups[axis]}) > 1 for groups in real.values())
        group = AxisGroup.of(axis, dims)
        assert group.ranks == len(real[0][axis])
        assert (group.on_one_host(dims.world_size, per_host) < group.ranks) == crosses


def test_plan_prints_traffic_and_remarks_on_tp_across_hosts():
    arguments = "--config=debug", "--parallelism.tensor_parallel_degree=4", "--world-size=8"
    output = printed(*arguments, "--ranks-per-host=2")
    assert "With parallelism.tensor_parallel_degree = 4, groups cross hosts of 2" in output
    assert re.search(r"traffic +tp [\d.]+ MiB, fsdp", output) and output.count("cross") == 1


def test_plan_says_what_it_leaves_out_of_a_gpus_float32_attention():
    arguments = "--config=debug", "--training.mixed_precision_param=float32"
    assert "key-value heads" in printed(*arguments)
    assert "key-value heads" not in printed(*arguments, "--job.device=cpu")


def test_a_float32_run_is_timed_at_float32s_peak():
    arguments = "--config=debug", "--training.mixed_precision_param=float32", "--device=H100"
    assert printed(*arguments) == printed(*arguments, "--device-tflops=67")


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ("--search --device H100 --world-size 1000000007", "limit of 262,144 ranks"),
        ("--world-size 262145", "limit of 262,144 ranks"),
        ("--parallelism.expert_parallel_degree 1000000007", "degree = 1000000007 would need"),
        ("--parallelism.pipeline_parallel_degree 2048", "limit of 128"),
        ("--training.seq_len 1e30", "training.seq_len = "),
        ("--training.global_batch_size 1e300", "limit of 16,777,216"),
        ("--training.local_batch_size 1e300", "limit of 16,777,216"),
        (
            "--search --device H100 --world-size 6 --parallelism.context_parallel_degree 64",
            "does not divide the model's",
        ),
    ],
)
def test_absurd_numbers_are_refused(arguments, said):
    with pytest.raises(ConfigError, match=said):
        plan.main(["--config=debug", *arguments.split()])


@pytest.mark.parametrize(
    "flag", ["--top=101", "--device-memory=0.1B", "--network-bandwidth=99999999TB"]
)
def test_a_flag_past_its_limit_is_refused(flag, capsys):
    with pytest.raises(SystemExit):
        plan.main(["--search", "--world-size=2", "--device=H100", flag])
    assert f"error: {flag.partition('=')[0]}" in capsys.readouterr().err


@pytest.mark.slow
def test_the_largest_worlds_get_an_answer():
    given = "--config=debug", "--training.global_batch_size=-1"
    assert "shard=262144" in printed(*given, "--world-size=262144")
    assert "=262139\n" in printed(*given, "--world-size=262139", "--search", "--device=H100")


def on_four_ranks(settings, most_shards=2048):
    with patch("minitrain.tools.plan.memory.MOST_SHARDS", most_shards):
        return memory_of(from_settings(settings), 4)


@pytest.mark.slow
def test_past_the_most_shards_the_shapes_give_nearly_the_same_bytes(tmp_path):
    settings = tiny(tmp_path, DEEPSEEK) | layout(ep=2) | ASYNC
    (found,) = on_ranks(1, each, on_four_ranks, {most: (settings, most) for most in (2, 4)})
    assert found[2] != found[4]  # the shapes leave out buffers and counts of steps
    for name, size in vars(found[4]).items():
        assert getattr(found[2], name) == pytest.approx(size, rel=0.05), name


def bytes_copied(settings):
    trainer, copies = make_trainer(settings), []
    saver = trainer.checkpoints.saver
    saver._write = lambda pieces, *_: copies.extend(x.nbytes for _, x in pieces.values())
    trainer.train_step()
    trainer.save(wait=False)
    trainer.close()
    return sum(copies)


@pytest.mark.slow
def test_the_async_saves_copy_is_counted_where_it_lies(tmp_path):
    settings = tiny(tmp_path) | layout(replicate=2) | batch(4, 1)
    copied, *_ = on_ranks(4, bytes_copied, settings | ASYNC)
    cases = {"plain": {}, "cpu": ASYNC, "gpu": ASYNC | {"job.device": "cuda"}}
    (found,) = on_ranks(
        1, each, on_four_ranks, {name: (settings | x,) for name, x in cases.items()}
    )
    assert found["cpu"].save_copy == found["gpu"].save_copy == copied
    assert found["cpu"].total == found["plain"].total + copied > found["gpu"].total
    output = printed("--config=debug", "--world-size=4", *flags(ASYNC))
    assert re.search(r"MiB of pinned host memory .* on a host of 4", output)


def flops_of_a_tp_rank(settings):
    parts = ModelParts(from_settings(settings)).of_one_sequence(ParallelDims(tp=4))
    return sum(part.flops * times for part, times in parts.items())


def test_a_tp_rank_that_holds_all_key_value_heads_computes_only_its_own(tmp_path):
    cases = {n: (tiny(tmp_path) | sizes(num_key_value_heads=n),) for n in (1, 2, 4)}
    (flops,) = on_ranks(1, each, flops_of_a_tp_rank, cases)
    assert flops[1] == flops[2] == flops[4]


@pytest.mark.parametrize(
    "arguments",
    ["--search --device H100", "--search --world-size 8", "--top 3", "--host-bandwidth 9GB"],
)
def test_a_flag_that_would_do_nothing_is_refused(arguments, capsys):
    with pytest.raises(SystemExit):
        plan.main(arguments.split())
    assert f"{arguments.split()[0]} needs" in capsys.readouterr().err


def first_step(arguments):
    trainer = Trainer(load_config(arguments))
    result = trainer.train_step()
    trainer.close()
    return trainer.dims.describe(), result.tokens, result.loss


@pytest.mark.parametrize("pinned", [[], ["--parallelism.pipeline_parallel_degree=2"]])
@pytest.mark.slow
def test_the_flags_that_the_search_gives_train_the_same_batch(pinned, tmp_path):
    settings = tiny(tmp_path, DEEPSEEK) | sizes(num_hidden_layers=8) | batch(-1, 6)
    # The config's own mesh takes 12 sequences, and each of these has to be undone.
    settings |= layout(shard=2, pp=2) | {"parallelism.pipeline_parallel_stage_layers": [7, 1]}
    (path := tmp_path / "own.toml").write_text(to_toml(from_settings(settings)))
    given = [f"--config={path}", *pinned]
    # So slow a device that the bubble matters, and not the latency.
    device = "--device=h100", "--device-tflops=0.0001"
    output = printed(*given, *device, "--search", "--world-size=4", "--top=3")
    found = dict(re.findall(r"^\d\. (.*?)\n.*?flags +(.*?)\n", output, re.DOTALL | re.MULTILINE))
    assert len(found) == 3 and all(("pp=2" in mesh) == bool(pinned) for mesh in found), output
    cases = {mesh: ([*given, *shlex.split(flags)],) for mesh, flags in found.items()}
    cases["own"] = (given,)
    for number, (arguments,) in enumerate(cases.values()):
        arguments.append(f"--job.dump_folder={tmp_path / str(number)}")
    results, *_ = on_ranks(4, each, first_step, cases)
    _, _, loss = results.pop("own")
    assert results == {mesh: (mesh, 12 * 16, pytest.approx(loss, rel=1e-5)) for mesh in found}


def searched_degrees(settings):
    search = Search(ModelParts(from_settings(settings)), 8, DEVICES["H100"], ())
    return [(one.dims, one.config.training.local_batch_size) for one in search.best(4)]


@pytest.mark.slow
def test_the_search_leaves_an_exact_runs_recipe_alone(tmp_path):
    settings = tiny(tmp_path) | batch(48, 3) | layout(cp=2) | EXACT
    (found,) = on_ranks(1, searched_degrees, settings)
    assert len(found) > 1 and {(dims.tp, dims.cp, size) for dims, size in found} == {(1, 2, 3)}


def searched_and_enumerated(memory):
    config = load_config(["--config=llama3_8b", "--training.global_batch_size=16"])
    parts, times = ModelParts(config), {}
    hardware = dataclasses.replace(DEVICES["A100"], memory=memory, ranks_per_host=2)
    for tp, cp, replicate, local, policy, mode in itertools.product(
        (1, 2), (1, 2, 4, 8), (1, 2, 4, 8), (1, 2, 4, 8, 16), ({}, NEVER, ONCE),
        (*map(recompute, ("none", "selective", "full")), recompute("selective", "op")),
    ):  # fmt: skip
        settings = layout(tp=tp, cp=cp, replicate=replicate) | batch(16, local) | mode | policy
        with suppress(ConfigError):
            one = layout_of(parts, with_settings(config, settings), 8)
            if fullest_rank(parts, one)[1].total <= USABLE_MEMORY * memory:
                times.setdefault((tp, cp), []).append(step_seconds(parts, one, hardware))
    best = Search(parts, 8, hardware, layout(pp=1)).best(4)
    return [step_seconds(parts, one, hardware) for one in best], sorted(map(min, times.values()))


@pytest.mark.slow
def test_the_search_finds_what_trying_everything_does():
    ((found, expected),) = on_ranks(1, searched_and_enumerated, 45 * 10**9)
    assert len(found) == 4 and found == pytest.approx(expected[:4])


def searched_on_a_slow_network(memory):
    config = load_config(["--config=llama3_8b", "--training.global_batch_size=64"])
    hardware = dataclasses.replace(
        DEVICES["H100"], memory=memory, network_bandwidth=1e9, ranks_per_host=1
    )
    pinned = [*layout(pp=1, tp=1, cp=1, replicate=1), "training.local_batch_size"]
    search = Search(ModelParts(config), 8, hardware, pinned)
    return search.changes(*search.best(1))


@pytest.mark.slow
def test_the_search_gathers_once_a_step_where_that_fits():
    cases = {"roomy": (141 * 10**9,), "tight": (60 * 10**9,)}
    (found,) = on_ranks(1, each, searched_on_a_slow_network, cases)
    assert ONCE.items() <= found["roomy"].items() and not ONCE.keys() & found["tight"].keys()


@pytest.mark.slow
def test_the_search_says_when_nothing_fits():
    arguments = ["--config=llama3_70b", "--search", "--world-size=2", "--device=H100"]
    (message,) = errors_of(1, plan.main, arguments, kind=ConfigError)
    assert "No layout of 512 sequences fits on 2 rank(s)" in message
