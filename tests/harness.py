"""Start real ranks cheaply, and record what they compute."""

import io
import json
import multiprocessing
import os
import pickle
import socket
import subprocess
import sys
import tempfile
import time
import traceback
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist

from minitrain import MinitrainError, Trainer
from minitrain.config import from_settings
from minitrain.cpu import tune_process
from minitrain.parallel.dims import KEYS
from minitrain.shards import local, shard_extent

ROOT = Path(__file__).resolve().parent.parent

# Ranks are forked from a server that has done the slow imports once.
FORK = multiprocessing.get_context("forkserver")
FORK.set_forkserver_preload(["tests.preload"])

SIZES = {"vocab_size": 97, "hidden_size": 32, "intermediate_size": 45, "num_hidden_layers": 4}
LLAMA = {
    "model.name": "llama3",
    "model.overrides": SIZES | {"num_attention_heads": 4, "num_key_value_heads": 2},
}
DEEPSEEK = {
    "model.name": "deepseek_v3",
    "model.overrides": SIZES
    | {"q_lora_rank": 12, "kv_lora_rank": 8, "qk_nope_head_dim": 8, "qk_rope_head_dim": 4}
    | {"v_head_dim": 8, "moe_intermediate_size": 16, "n_group": 2, "topk_group": 1},
}


def layout(**degrees):
    return {f"parallelism.{KEYS[axis]}": degree for axis, degree in degrees.items()}


def sizes(**overrides):
    return {f"model.overrides.{key}": value for key, value in overrides.items()}


def tiny(folder, model=LLAMA, run="run"):
    """Settings for three float32 steps on 20 samples of random tokens."""
    tokens = Path(folder, "tokens.npy")
    if not tokens.exists():
        np.save(tokens, np.random.default_rng(0).integers(61, size=20 * 16 + 1))
    return model | {
        "model.overrides.initializer_range": 0.1,
        "job.dump_folder": str(Path(folder, run)),
        "job.device": "cpu",
        "training.dataset": str(tokens),
        "training.steps": 3,
        "training.seq_len": 16,
        "training.global_batch_size": 6,
        "training.mixed_precision_param": "float32",
        "optimizer.lr": 1e-2,
        "optimizer.eps": 1e-2,  # a small one would hide a constant factor on a gradient
        "lr_scheduler.warmup_steps": 0,
        "lr_scheduler.decay_ratio": 0.0,
        **({} if model.get("model.name") == "llama3" else {"moe.aux_loss_weight": 0.5}),
        "metrics.log_freq": 1,
        "metrics.enable_tensorboard": False,
    }


def from_folder(folder, run="run"):
    """`tiny`, on the weights in `folder`/start, as `reference.train` trains them."""
    settings = tiny(folder, {"model.from_pretrained": str(folder / "start")}, run)
    return settings | {"data.shuffle": False, "moe.aux_loss_weight": 0}


def assert_same_updates(found, net, start, tolerance=1e-3):
    """`found` holds trained weights under the names that `net` has for them."""
    for name, tensor in net.state_dict().items():
        assert (found[name] - tensor).norm() <= tolerance * (tensor - start[name]).norm(), name


def make_trainer(settings):
    return Trainer(from_settings(settings))


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class Died(Exception):
    """A rank ended without a result, or with an exit code other than 0."""


def outcomes(ranks, function, *arguments, timeout=900):
    """What `function` returns or raises on each rank, or `Died`."""
    environment = os.environ | {"WORLD_SIZE": str(ranks), "LOCAL_WORLD_SIZE": str(ranks)}
    # As under torchrun, the store outlives every rank.
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    environment |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(store.port)}
    environment["TORCHELASTIC_USE_AGENT_STORE"] = "True"
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder, str(rank)) for rank in range(ranks)]
        job = (environment, os.getcwd(), function, arguments)
        processes = [FORK.Process(target=_rank, args=(path, *job)) for path in paths]
        for process in processes:
            process.start()
        deadline = time.monotonic() + timeout
        for process in processes:
            process.join(max(deadline - time.monotonic(), 0))
        hung = [process for process in processes if process.is_alive()]
        for process in hung:
            process.kill()
        assert not hung, f"{len(hung)} rank(s) still running after {timeout} s"
        return [
            pickle.loads(path.read_bytes())
            if process.exitcode == 0 and path.exists()
            else Died(f"rank {path.name} ended with {process.exitcode}")
            for path, process in zip(paths, processes)
        ]


def _rank(path, environment, cwd, function, arguments):
    os.environ.update(environment, RANK=path.name, LOCAL_RANK=path.name)
    os.chdir(cwd)
    tune_process()
    torch.set_num_threads(1)
    try:
        result = function(*arguments)
    except Exception as error:
        traceback.print_exc()
        result = error
    path.write_bytes(pickle.dumps(result))


def on_ranks(ranks, function, *arguments, **options):
    results = outcomes(ranks, function, *arguments, **options)
    for result in results:
        if isinstance(result, Exception):
            raise result
    return results


def errors_of(ranks, function, *arguments, kind=Exception):
    """The message that each rank raises."""
    results = outcomes(ranks, function, *arguments, timeout=90)
    assert all(isinstance(r, kind) and not isinstance(r, Died) for r in results), results
    return [str(result) for result in results]


def logged(function, *arguments):
    """What `function` returns, and what it prints."""
    with redirect_stdout(log := io.StringIO()), redirect_stderr(log):
        return function(*arguments), log.getvalue()


class Piece(NamedTuple):
    """A rank's part of a tensor. Putting them together here is far cheaper than `full_tensor`."""

    shape: tuple
    offset: tuple
    values: torch.Tensor


def piece(tensor):
    extent, values = shard_extent(tensor), local(tensor.detach()).cpu()
    values = values.float() if values.dtype == torch.float8_e4m3fn else values.clone()
    return Piece(extent.shape, extent.offset, values)


def snapshot(trainer):
    """This rank's weights, buffers and optimizer state."""
    tensors = dict(trainer.model.tensors())
    for name, parameter in trainer.model.named_parameters():
        tensors |= {f"{name}/{k}": v for k, v in trainer.optimizer.state.get(parameter, {}).items()}
    return {name: piece(tensor) for name, tensor in tensors.items()}


def record(settings, edit=None):
    """Train to the end. `edit(trainer, batch)` may change each batch, or plant something."""
    trainer = make_trainer(settings)
    trace = {f"start/{name}": piece(tensor) for name, tensor in trainer.model.tensors().items()}
    while (step := trainer.progress.step + 1) <= trainer.config.training.steps:
        batch = trainer.next_batch()
        if edit:
            edit(trainer, batch)
        trainer.forward_backward(batch)
        trainer.reduce_gradients()
        for name, parameter in trainer.model.named_parameters():
            if parameter.grad is not None:
                trace[f"step {step}/{name}"] = piece(parameter.grad)
        result = trainer.update()
        for key in ("loss", "balance_loss", "grad_norm", "tokens"):
            trace[f"step {step}/{key}"] = piece(torch.tensor(float(getattr(result, key))))
        trace |= {f"step {step}/{k}": piece(torch.tensor(v)) for k, v in result.metrics.items()}
        trace |= {f"step {step}/load {layer}": piece(load) for layer, load in result.loads.items()}
    trainer.close()
    for name, tensor in trainer.model.tensors().items():
        start = trace[f"start/{name}"]
        trace[f"update/{name}"] = start._replace(values=piece(tensor).values - start.values)
    return trace


def merged(results):
    """The ranks' dicts as one. Where several ranks hold a tensor, they must hold the same bits."""
    together, filled = {}, {}
    for result in results:
        for name, (shape, offset, values) in result.items():
            if name not in together:
                together[name] = values.new_zeros(shape)
                filled[name] = torch.zeros(shape, dtype=torch.bool)
            part = tuple(slice(start, start + n) for start, n in zip(offset, values.shape))
            differs = filled[name][part] & (together[name][part] != values)
            assert not differs.any(), f"ranks differ in {name}"
            together[name][part], filled[name][part] = values, True
    assert all(mask.all() for mask in filled.values())
    return together


def merged_with_log(ranks, function, *arguments):
    """Also what rank 0 printed."""
    results, logs = zip(*on_ranks(ranks, logged, function, *arguments))
    return merged(results), logs[0]


def each(function, cases):
    return {name: function(*arguments) for name, arguments in cases.items()}


def run_cases(ranks, function, cases):
    """The merged result of each case, from one start of the ranks."""
    results = on_ranks(ranks, each, function, cases)
    return {name: merged([result[name] for result in results]) for name in cases}


def message_of(function, *arguments):
    try:
        function(*arguments)
    except MinitrainError as error:
        return f"{type(error).__name__}: {error}"
    return "nothing was raised"


def messages(ranks, cases):
    """What each case, a function and its arguments, raises. All ranks must raise the same."""
    first, *others = on_ranks(ranks, each, message_of, cases)
    assert all(other == first for other in others), (first, others)
    return first


def traced(ranks, settings, edit=None):
    return merged(on_ranks(ranks, record, settings, edit))


def assert_same(found, expected, tolerance=2e-4):
    """Each tensor within `tolerance` of its own norm. Starting values must be equal."""
    assert found.keys() == expected.keys()
    for name, tensor in expected.items():
        gap = (found[name].double() - tensor.double()).norm()
        # An update is a small difference of large float32 weights, and holds their rounding.
        noise = 1e-7 * expected[f"start/{name[7:]}"].norm() if name.startswith("update/") else 0
        allowed = 0 if name.startswith("start/") else tolerance * tensor.double().norm() + noise
        assert gap <= allowed, (
            f"{name} is off by {gap:.2g}, against a norm of {tensor.double().norm():.2g}"
        )


def uneven_documents(trainer, batch):
    """Packed documents, some padding, and label counts that differ widely between sequences."""
    ids, columns = batch["input_ids"], torch.arange(batch["input_ids"].shape[1])
    batch["positions"] = columns - (columns * (ids % 5 == 0)).cummax(1).values
    batch["is_token"] = columns < len(columns) - ids[:, :1] % 4
    labelled = batch["is_token"] & (columns <= ids[:, 1:2] % len(columns))
    batch["labels"] = batch["labels"].masked_fill(~labelled, -100)


def train(settings):
    trainer = make_trainer(settings)
    trainer.train()
    return snapshot(trainer)


def trained(ranks, settings):
    return merged(on_ranks(ranks, train, settings))


def rows(settings):
    path = Path(settings["job.dump_folder"], "metrics.jsonl")
    return [json.loads(line) for line in path.read_text().splitlines()]


def curve(settings, keys=("step", "loss", "grad_norm", "lr", "n_tokens_seen")):
    return np.array([[row[key] for key in keys] for row in rows(settings)])


def flags(settings):
    """Settings as command-line arguments."""
    as_word = lambda value: value if isinstance(value, str) else json.dumps(value)  # noqa: E731
    return [f"--{key}={as_word(value)}" for key, value in settings.items()]


def start_command(*arguments, prefix=(), **variables):
    return subprocess.Popen(
        [*prefix, sys.executable, "-m", "minitrain", *map(str, arguments)],
        env=os.environ | {"PYTHONPATH": str(ROOT)} | {k: str(v) for k, v in variables.items()},
        cwd=ROOT,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def finish(process, timeout=900):
    """The exit status and everything printed."""
    try:
        output, _ = process.communicate(timeout=timeout)
    finally:
        process.kill()
    return process.returncode, output


def command(*arguments, **variables):
    return finish(start_command(*arguments, **variables))


def wait_until(condition, timeout=120, pause=0.02):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(pause)
