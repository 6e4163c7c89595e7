"""Write saved weights, or the mean of checkpoints, as a Hugging Face folder, shard by shard."""

import argparse

from minitrain.checkpoint.average import check_alike
from minitrain.checkpoint.dcp_io import explained
from minitrain.checkpoint.overlay import overlay_of
from minitrain.errors import CheckpointError, in_bytes, listed
from minitrain.files import staged
from minitrain.hf.export import SHARD_BYTES, Export
from minitrain.hf.origin import Origin
from minitrain.hf.upload import uploading
from minitrain.loading import load
from minitrain.models.info import ModelInfo
from minitrain.runtime.remote import RemotePath, folder_at
from minitrain.tools.arguments import (
    WEIGHTS,
    add_weights_options,
    location,
    size_in_bytes,
)

DTYPES = ("float32", "bfloat16", "float16")


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="minitrain export", description=__doc__)
    parser.add_argument("path", type=location, nargs="+", help=WEIGHTS)
    parser.add_argument("out", type=location, help="a new or empty folder, or its URL")
    parser.add_argument(
        "--dtype",
        choices=DTYPES,
        help="default: the run's export_dtype, or else float32",
    )
    parser.add_argument(
        "--shard-size", type=size_in_bytes, default=SHARD_BYTES, help="such as 2GiB"
    )
    parser.add_argument("--adapter", action="store_true", help="write a LoRA adapter for PEFT")
    add_weights_options(parser)
    options = parser.parse_args(arguments)
    if options.adapter and (options.path[1:] or options.dtype or options.shard_size != SHARD_BYTES):
        parser.error("--adapter takes one checkpoint, and is written in float32, as one file")
    out = folder_at(options.out).resolve()
    if out.exists() and (not out.is_dir() or any(out.glob("*"))):
        raise CheckpointError(f"{options.out} is not empty. Remove it, or name a new folder.")

    every = [
        load(name, model=options.model, plugins=options.plugin, base=options.base, lazy=True)
        for name in options.path
    ]
    if len(every) > 1 and (other := next((x for x in every if not x.checkpoint), None)):
        raise CheckpointError(f"{other.name} is no checkpoint, and only those can be averaged.")
    every.sort(key=lambda weights: weights.origin.step or 0 if weights.origin else 0)
    for weights in every:
        weights.verify()
    last, model = every[-1], every[-1].meta_model()
    info = ModelInfo.of(model, last.run.get("training.seq_len", 1), last.source)
    tokenizer = last.find_tokenizer()
    adapter = overlay_of(model)
    if options.adapter and not adapter:
        raise CheckpointError(f"{last.name} holds no LoRA adapter. Leave out --adapter.")
    if len(every) > 1:
        check_alike([weights.checkpoint for weights in every if weights.checkpoint], info)
    stored = last.run.get("checkpoint.export_dtype")
    dtype = options.dtype or (stored if stored in DTYPES else "float32")
    staging = uploading(out) if isinstance(out, RemotePath) else staged(out)
    with explained("Writing", out), staging as folder:
        folder.mkdir(parents=True)
        if options.adapter and adapter:
            adapter.write(info, last.adapter_reader(model), folder, last.base, tokenizer)
            form = "the adapter, in float32"
        else:
            export = Export(info, dtype, options.shard_size)
            export.write_weights([weights.reader(model) for weights in every], folder)
            export.write_the_rest(folder, tokenizer)
            form = f"{dtype}, {in_bytes(export.size)}"
        if last.origin:
            Origin(last.origin.run_id, last.origin.step).write(folder)
    what = f"the mean of {listed(weights.name for weights in every)}" if len(every) > 1 else last
    print(f"Exported {what} to {options.out} ({form})")
