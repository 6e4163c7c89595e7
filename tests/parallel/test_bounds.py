"""A rank's memory and work follow its own part, and not the global batch."""

from concurrent.futures import wait
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.profiler import profile

from minitrain import DataError, Trainer
from minitrain.config import from_settings
from minitrain.data.samples import Samples
from minitrain.training import NextToken
from tests.harness import (
    curve,
    errors_of,
    layout,
    make_trainer,
    on_ranks,
    rows,
    sizes,
    tiny,
    trained,
)

INTERLEAVED = {"parallelism.pipeline_parallel_schedule": "Interleaved1F1B"}


def validating(settings):
    held_out = Path(settings["training.dataset"]).with_name("held_out.npy")
    np.save(held_out, np.load(settings["training.dataset"])[::-1])
    return settings | {"validation.enable": True, "validation.dataset": str(held_out)}


def peak_of(function):
    """The most bytes that the allocator had handed out beyond those at the start."""
    with profile(profile_memory=True) as record:
        function()
    events = record.profiler.kineto_results.events()
    changes = sorted((e.start_ns(), e.nbytes()) for e in events if e.name() == "[memory]")
    return np.cumsum([size for _, size in changes]).max()


def pipeline_peaks(settings):
    found = []
    for count in (4, 40):
        own = {"training.global_batch_size": count, "job.dump_folder": f"{settings['to']}{count}"}
        trainer = make_trainer({k: v for k, v in settings.items() if k != "to"} | own)
        found.append([peak_of(trainer.train_step), peak_of(trainer.validate)])
        trainer.close()
    return found


@pytest.mark.parametrize(
    "schedule", [pytest.param({}, marks=pytest.mark.slow), INTERLEAVED], ids=["1F1B", "interleaved"]
)
@pytest.mark.slow
def test_ten_times_the_microbatches_leave_a_pipelines_peak(schedule, tmp_path):
    np.save(tmp_path / "tokens.npy", np.arange(40 * 256 + 1) % 61)
    settings = validating(tiny(tmp_path)) | layout(pp=2) | schedule | sizes(hidden_size=64)
    settings |= {"training.seq_len": 256, "training.local_batch_size": 1, "validation.steps": 1}
    settings |= {"activation_checkpoint.mode": "full", "to": str(tmp_path / "run")}
    for few, many in on_ranks(2, pipeline_peaks, settings):
        print("training and validation:", np.divide(many, few))
        assert (np.divide(many, few) < 1.1).all(), (few, many)


def reads_and_talk(settings):
    trainer, read, on_control = make_trainer(settings), [], []
    for source in trainer.data.sources:
        source.sequence = lambda n, get=source.sequence: read.append(n) or get(n)
    all_reduce = dist.all_reduce

    def noting(tensor, *args, group=None, **kwargs):
        on_control.append(trainer.world.control.group in (group, *args))
        return all_reduce(tensor, *args, **kwargs, **{"group": group} if group else {})

    dist.all_reduce = noting
    tokens = trainer.train_step().tokens
    wait(trainer.source._ahead.values())
    counts = [tokens, any(on_control), len(read)]
    trainer.validate()
    return [*counts, len(read) - counts[-1], len(trainer.next_batch()["labels"])]


def test_a_rank_reads_only_its_local_sequences(tmp_path):
    found = on_ranks(3, reads_and_talk, validating(tiny(tmp_path)))
    # Training reads one batch ahead.
    # Validation has 6, 6, 6 and 2 sequences. A rank with none reads one, for its shape.
    assert found == [[6 * 16, False, 2 + 2, 7, 6]] * 3


class Rolled(NextToken):
    def prepare(self, batch):
        return batch | {"labels": batch["labels"].roll(1, 0)}


class Rolling(Trainer):
    def next_batch(self):
        batch = super().next_batch()
        return batch | {"labels": batch["labels"].roll(1, 0)}


def train_rolling(settings):
    Rolling(from_settings(settings)).train()


@pytest.mark.slow
def test_a_script_that_looks_across_sequences_gets_them_all(tmp_path):
    one, two, three = (tiny(tmp_path, run=name) for name in "abc")
    objective = {"objective.name": f"{__name__}:Rolled"}
    trained(1, one | objective)
    trained(2, two | objective)
    on_ranks(2, train_rolling, three)
    for other in (two, three):
        np.testing.assert_allclose(curve(other), curve(one), rtol=1e-5)


def read_badly(settings, method):
    def sequence(_self, _index):
        raise DataError("The file has gone.")

    trainer = make_trainer(settings)
    trainer.close()
    if trainer.world.rank == 1:
        for source in trainer.data.sources:
            source.sequence = sequence.__get__(source, Samples)
    getattr(trainer, method)()


@pytest.mark.parametrize("method", ["train_step", "validate"])
def test_one_ranks_bad_read_is_raised_on_all(method, tmp_path):
    found = errors_of(2, read_badly, validating(tiny(tmp_path)), method, kind=DataError)
    assert found == ["The file has gone."] * 2


def compiling_before_and_after_the_first_receive(settings):
    trainer, irecv = make_trainer(settings), dist.irecv
    counters = torch._dynamo.utils.counters

    def compiled():
        return counters["stats"]["unique_graphs"], sum(counters["inductor"].values())

    def noting(*args, **kwargs):
        seen.append(compiled())
        return irecv(*args, **kwargs)

    dist.irecv, growth = noting, []
    for run in (trainer.train_step, trainer.validate):
        torch.compiler.reset()  # validation would reuse the step's programs
        seen, before = [], compiled()
        run()
        growth.append((compiled() > before, bool(seen) and seen[0] != compiled()))
    trainer.train()
    return growth


@pytest.mark.slow
def test_stages_compile_before_they_wait_for_each_other(tmp_path):
    settings = validating(tiny(tmp_path)) | {"training.global_batch_size": 4}
    compiled = settings | layout(pp=2) | {"compile.enable": True}
    found = on_ranks(2, compiling_before_and_after_the_first_receive, compiled)
    assert found == [[(True, False), (True, False)]] * 2
    last = rows(compiled)[-1]
    trained(1, settings := settings | {"job.dump_folder": str(tmp_path / "one")})
    for key in ("loss", "grad_norm", "val_loss"):
        assert last[key] == pytest.approx(rows(settings)[-1][key], rel=1e-5)
