"""`parallelism.fsdp_once_per_step`: fewer collectives, and the same results."""

from collections import Counter
from unittest import mock

import pytest

from minitrain import ConfigError
from minitrain.config import from_settings
from minitrain.cpu import gloo
from tests.harness import (
    DEEPSEEK,
    LLAMA,
    assert_same,
    each,
    layout,
    make_trainer,
    on_ranks,
    record,
    run_cases,
    sizes,
    tiny,
    uneven_documents,
)

ONCE = {"parallelism.fsdp_once_per_step": True}
ONE_ROW = {"training.local_batch_size": 1}
TIED = LLAMA | sizes(tie_word_embeddings=True)
BFLOAT16 = {"training.mixed_precision_param": "bfloat16"}


def collectives_in_a_step(settings):
    trainer, calls = make_trainer(settings), Counter()
    trainer.train_step()

    def counting(kind):
        def call(*args, real=kind.__call__, **kwargs):
            calls[kind.__name__] += 1
            return real(*args, **kwargs)

        return mock.patch.object(kind, "__call__", call)

    with counting(gloo.AllGather), counting(gloo.ReduceScatter):
        trainer.train_step()
    trainer.close()
    return calls["AllGather"], calls["ReduceScatter"]


def test_eight_microbatches_gather_and_reduce_each_unit_once(tmp_path):
    settings = tiny(tmp_path) | ONE_ROW | {"training.global_batch_size": 16}
    full = {"activation_checkpoint.mode": "full"}
    cases = {"each": (settings,), "once": (settings | ONCE | full,)}
    units = 4 + 3  # blocks, the embedding, the head and the root
    # By default backward gathers again, but for the head and the root.
    expected = {"each": (8 * (2 * units - 2), 8 * units), "once": (units, units)}
    assert on_ranks(2, each, collectives_in_a_step, cases) == [expected] * 2


def skipping_a_module(trainer, batch):
    """In some microbatches, which differ between the ranks, a block's MLP gets no gradient."""
    uneven_documents(trainer, batch)
    if trainer.progress.step == 0:
        turns = iter([True, True, False] * 3 if trainer.world.rank else [False, True, True] * 3)
        mlp = trainer.model.model.layers["1"].mlp.down_proj
        mlp.register_forward_hook(lambda _, __, out: out.detach() if next(turns) else out)


FROZEN = {"training.freeze": ["model.embed_tokens.*", "model.layers.0.*"]}
QUICK = [
    (TIED, {"training.exact": True}, uneven_documents),
    (LLAMA, BFLOAT16 | {"training.steps": 1}, skipping_a_module),
]
MORE = [
    (TIED, {"training.global_batch_size": 5}, uneven_documents),
    (DEEPSEEK, layout(ep=2) | {"activation_checkpoint.mode": "full"}, uneven_documents),
    (DEEPSEEK, layout(tp=2) | {"objective.mtp_weight": 0.3}, uneven_documents),
    (LLAMA, layout(replicate=2) | {"lora.rank": 2}, uneven_documents),
    (LLAMA, FROZEN, uneven_documents),
]


@pytest.mark.parametrize("cases", [QUICK, pytest.param(MORE, marks=pytest.mark.slow)])
def test_the_results_are_those_of_reducing_each_microbatch(cases, tmp_path):
    small, jobs = ONE_ROW | sizes(num_hidden_layers=2) | {"training.steps": 2}, {}
    for n, (model, extra, edit) in enumerate(cases):
        settings = tiny(tmp_path, model) | small | extra
        jobs |= {(n, "each"): (settings, edit), (n, "once"): (settings | ONCE, edit)}
    found = run_cases(2, record, jobs)
    for n, (_, extra, _) in enumerate(cases):
        assert_same(found[n, "once"], found[n, "each"], 0 if "training.exact" in extra else 2e-4)


def test_it_is_refused_beside_always_resharding():
    with pytest.raises(ConfigError, match=r"fsdp_once_per_step.*always"):
        from_settings(ONCE | {"parallelism.fsdp_reshard_after_forward": "always"})
