"""QLoRA beside LoRA on a bfloat16 base: peak memory, and the time of a step of 2,048 tokens.

The base is a random model of TinyLlama's shape, read from a bfloat16 file. Each run is a process,
and they take turns, a microbatch at a time. Overrides after `--` go to both.
"""

import argparse
import json
import logging
import multiprocessing
import resource
import tempfile
import warnings
from multiprocessing.connection import Connection
from pathlib import Path

import numpy as np
import psutil
import torch
from safetensors.torch import save_file
from torch import Tensor

from benchmarks.common import seconds, spread
from minitrain import Trainer, load_config
from minitrain.config.schema import ModelConfig
from minitrain.cpu import tune_process
from minitrain.models import build_model
from minitrain.models.info import hf_config
from minitrain.tools.arguments import count

TOKENS, GIB = 2048, 2**30
SIZES = {
    "vocab_size": 32_000, "hidden_size": 2048, "intermediate_size": 5632, "num_attention_heads": 32,
    "num_key_value_heads": 4, "max_position_embeddings": TOKENS,
}  # fmt: skip


def write_inputs(folder: Path, layers: int) -> None:
    model = build_model(ModelConfig(overrides=SIZES | {"num_hidden_layers": layers}))
    tensors = model.tensors()
    draws = torch.randn(max(x.numel() for x in tensors.values())).mul_(0.02).bfloat16()
    weights = {k: draws[: x.numel()].view(x.shape) + (x.ndim == 1) for k, x in tensors.items()}
    save_file(weights, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(hf_config(model)))
    np.save(folder / "tokens.npy", np.random.default_rng(0).integers(32_000, size=64 * TOKENS + 1))
    print(f"{sum(x.numel() for x in tensors.values()):,} parameters")


def multiply_in_float32() -> torch.library.Library:
    """For a processor without bfloat16 instructions, where a step would take hours. Tensors stay
    in bfloat16, and a matmul widens a tile at a time."""

    def mm(left: Tensor, right: Tensor, addend: Tensor | None = None) -> Tensor:
        out = left.new_empty(len(left), right.shape[1]) if addend is None else addend
        step = max(3 * 2**20 // len(right), 128)
        for columns, places in zip(right.split(step, 1), out.split(step, 1)):
            wide = columns.float()
            for rows, place in zip(left.split(step), places.split(step)):
                product = torch.mm(rows.float(), wide, out=wide.new_empty(0))
                place.copy_(product if addend is None else product.add_(place))
        return out

    def bmm(left: Tensor, right: Tensor) -> Tensor:
        return torch.bmm(left.float(), right.float(), out=torch.empty(0)).type_as(left)

    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of replacing a kernel
        library.impl("mm", mm, "CPU")
        library.impl("addmm_", lambda addend, left, right: mm(left, right, addend), "CPU")
        library.impl("bmm", bmm, "CPU")
    return library


def peak_bytes() -> int:
    if torch.cuda.is_initialized():
        return torch.cuda.max_memory_allocated()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def serve(arguments: list[str], args: argparse.Namespace, pipe: Connection) -> None:
    logging.disable(logging.WARNING)
    _kept_alive = multiply_in_float32() if args.widen else None
    if not torch.cuda.is_available():
        tune_process()
    idle = 0 if torch.cuda.is_available() else psutil.Process().memory_info().rss
    trainer = Trainer(load_config(arguments))
    pipe.send((idle, peak_bytes()))

    def turn(ends_step: bool) -> None:
        trainer.forward_backward(trainer.next_batch())
        if ends_step:
            trainer.reduce_gradients()
            trainer.update()

    while (ends_step := pipe.recv()) is not None:
        pipe.send((seconds(lambda: turn(ends_step)), peak_bytes()))
    trainer.close()


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.qlora", description=__doc__)
    parser.add_argument("--layers", type=count, default=22)
    parser.add_argument("--steps", type=count, default=3)
    parser.add_argument("--microbatches", type=int, choices=[1, 2, 4, 8], default=4)
    parser.add_argument("--widen", action="store_true", help="multiply bfloat16 in float32")
    parser.add_argument("overrides", nargs="*")
    args, context = parser.parse_args(), multiprocessing.get_context("spawn")

    with tempfile.TemporaryDirectory() as scratch:
        # In a process of its own, since a child's peak starts from its parent's.
        (writer := context.Process(target=write_inputs, args=(Path(scratch), args.layers))).start()
        writer.join()
        pipes, processes = {}, []
        for name in ("off", "nf4"):
            settings = {
                "job.dump_folder": f"{scratch}/{name}",
                "model.from_pretrained": scratch,
                "lora.rank": 8,
                "lora.quantize": name,
                "training.dataset": f"{scratch}/tokens.npy",
                "training.seq_len": TOKENS // args.microbatches,
                "training.global_batch_size": 1,
                "training.mixed_precision_param": "bfloat16",
                "activation_checkpoint.mode": "full",
                "checkpoint.enable": "false",
                "compile.enable": "false",
            }
            arguments = [*(f"--{key}={x}" for key, x in settings.items()), *args.overrides]
            pipes[name], theirs = context.Pipe()
            processes.append(context.Process(target=serve, args=(arguments, args, theirs)))
            processes[-1].start()
            theirs.close()
        started = {name: pipe.recv() for name, pipe in pipes.items()}
        times, peaks = {name: list[float]() for name in pipes}, {}
        for turn in range(args.steps * args.microbatches):
            for name in [*pipes][:: -1 if turn % 2 else 1]:
                pipes[name].send((turn + 1) % args.microbatches == 0)
                took, peaks[name] = pipes[name].recv()
                times[name].append(took)
        for pipe, process in zip(pipes.values(), processes):
            pipe.send(None)
            process.join()

    for name, (idle, start) in started.items():
        print(
            f"lora.quantize = {name}: {idle / GIB:.2f} GiB before the model, a peak of "
            f"{start / GIB:.2f} at start-up and {peaks[name] / GIB:.2f} in all; "
            f"{sum(times[name]) / args.steps:.1f} s a step"
        )
    own = {name: peaks[name] - idle for name, (idle, _) in started.items()}
    print(f"peak memory: {peaks['nf4'] / peaks['off']:.3f}x", end="; ")
    print(f"less what was there before the model: {own['nf4'] / own['off']:.3f}x")
    by_turn = spread([ours / theirs for theirs, ours in zip(*times.values())])
    print(f"time: {sum(times['nf4']) / sum(times['off']):.2f}x; by turn {by_turn}")


if __name__ == "__main__":
    main()
