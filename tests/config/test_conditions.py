"""Every key takes effect, turns its table on, or is reported."""

import dataclasses
import sys
from operator import attrgetter

import pytest
import torch

from minitrain import Config, ConfigError
from minitrain.config import from_settings, load_config, schema, to_toml, with_settings
from minitrain.config.conditions import TurnsOn, When, idle_keys, rules_of
from minitrain.config.load import KEYS
from minitrain.config.values import convert
from minitrain.methods.phases.plugin import RAMP_ENDS
from tests import reference
from tests.harness import DEEPSEEK, from_folder, logged, make_trainer, message_of, on_ranks, tiny

RULES = [(name, rule) for name, _, rule in rules_of(Config())]
CANDIDATES = (3, 0.5, True, False, "3", ["x"], [3], ["loss"], {"x": 1}, "best_fit", "cosine")
CANDIDATES += ("Interleaved1F1B", "async", "bfloat16", "nf4", "batch", "grpo", "x")
CANDIDATES += ([{"until_step": 1000, "global_batch_size": 1}],)
# What keeps a key from applying, where the defaults do not.
AGAINST = {
    "training.dataset": {"data.sources": [{"dataset": "a"}]},
    "data.revision": {"data.sources": [{"dataset": "a"}]},
    "training.batch_ramp": {"training.global_batch_size": 2},
    "lora.rank": {"lora.from_pretrained": "a"},
    "lr_scheduler.decay_type": {"lr_scheduler.decay_ratio": 0},
    "lr_scheduler.min_lr_factor": {"lr_scheduler.decay_ratio": 0},
    "parallelism.fsdp_once_per_step": {"parallelism.fsdp_reshard_after_forward": "always"},
    "compile.components": {"compile.enable": False},
    "metrics.save_tb_folder": {"metrics.enable_tensorboard": False},
}


def other_value(name):
    for value in CANDIDATES:
        try:
            if convert(value, KEYS[name], name) != attrgetter(name)(Config()):
                return value
        except ConfigError:
            continue
    raise AssertionError(name)


@pytest.mark.parametrize("name", sorted({n for n, r in RULES if isinstance(r, When) and r.holds}))
def test_a_key_that_cannot_apply_is_named(name):
    try:
        config = from_settings({name: other_value(name)} | AGAINST.get(name, {}))
    except ConfigError as error:
        assert f"{name} = " in str(error) and "does nothing" in str(error)
    else:
        assert [idle.name for idle in idle_keys(config, found={})] == [name]


@pytest.mark.parametrize(("name", "rule"), [pair for pair in RULES if isinstance(pair[1], TurnsOn)])
def test_a_key_turns_its_table_on_unless_that_is_written_off(name, rule):
    setting, switch = {name: other_value(name)}, attrgetter(rule.switch)
    assert switch(from_settings(setting)) is True
    assert switch(with_settings(Config(), setting)) is True
    assert switch(from_settings(setting | {rule.switch: False})) is False


def test_a_written_default_turns_its_table_on_but_a_stored_one_does_not(tmp_path):
    assert from_settings({"checkpoint.interval": 500}).checkpoint.enable
    (tmp_path / "config.toml").write_text(to_toml(Config()))
    assert load_config(["--config", str(tmp_path / "config.toml")]) == Config()
    assert from_settings(dataclasses.asdict(Config())) == Config()


def keys_read(settings):
    """By the package in a whole run, apart from the code that copies or checks configs."""
    read = set()

    def noting(section):
        def getattribute(self, name):
            caller = sys._getframe(1).f_globals["__name__"]
            if caller.startswith("minitrain.") and not caller.startswith("minitrain.config"):
                read.add(f"{section}.{name}")
            return object.__getattribute__(self, name)

        return getattribute

    for section, table in vars(Config()).items():
        type(table).__getattribute__ = noting(section)
    make_trainer(settings).train()
    return read


def test_a_key_with_no_condition_is_read_in_a_plain_run(tmp_path):
    [read] = on_ranks(1, keys_read, tiny(tmp_path) | {"training.dataset": "builtin"} | BYTES)
    read |= {"checkpoint.last_save_in_hf"} if "checkpoint.exports" in read else set()
    # These wait for a bad step, a dropped record and a GPU.
    waiting = {"training.max_skipped_steps", "data.max_dropped_fraction", "debug.deterministic"}
    assert set(KEYS) - read - {name for name, _ in RULES} <= waiting


BYTES = {"model.overrides.vocab_size": 256, "data.max_tokens": 1000}


@pytest.mark.parametrize("key", [k for k, kind in KEYS.items() if "not a URL" in str(kind)])
def test_a_url_is_no_path(key):
    with pytest.raises(ConfigError, match=f"{key} = .* not a URL"):
        from_settings({key: "s3://runs/one"})


def verdicts(cases):
    return [logged(message_of, lambda s=s: make_trainer(s).close()) for s in cases]


def test_keys_that_only_start_up_can_judge(tmp_path):
    reference.save_random_model(tmp_path / "start", reference.LLAMA)
    loaded, ramp = from_folder(tmp_path), [{"until_step": 3, "global_batch_size": 2}]
    frozen = {"training.freeze": ["lm_head.*"], "optimizer.groups": [{"match": "lm_head.*"}]}
    refused = {
        schema.SAME_SIZES: loaded | {"model.flavor": "8B"},
        RAMP_ENDS: loaded | {"training.batch_ramp": ramp},
        schema.GROUPS_ARE_TRAINED: loaded | frozen,
        schema.TAKES_LR: loaded
        | {"optimizer.name": "tests.config.test_conditions:Still", "optimizer.eps": 1e-8},
    }
    warned = {
        schema.SAME_FAMILY: loaded | {"model.name": "qwen3"},
        schema.HAS_EXPERTS: loaded,
        schema.HAS_ROUTING_BIAS: tiny(tmp_path, DEEPSEEK)
        | {"training.freeze": ["*.gate.*"], "moe.bias_update_rate": 0.1},
    }
    assert {*refused, *warned} >= {r for _, r in RULES if isinstance(r, When) and not r.holds}
    in_legs = loaded | {"training.batch_ramp": ramp, "lr_scheduler.total_steps": 9}
    [found] = on_ranks(1, verdicts, [*refused.values(), *warned.values(), in_legs])
    for rule, (error, log) in zip([*refused, *warned], found):
        assert rule.text in (error if rule in refused else log)
        assert (error == "nothing was raised") == (rule in warned)
    assert found[-1][0] == "nothing was raised"


class Still(torch.optim.Optimizer):
    def __init__(self, params):
        super().__init__(params, {})
