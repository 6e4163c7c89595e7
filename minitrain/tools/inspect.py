"""Describe saved weights. Check each file of a checkpoint against its checksum."""

import argparse
from collections import Counter, defaultdict

from minitrain.checkpoint.reader import Reader
from minitrain.checkpoint.state import Declared, count_bytes, kind_of, show
from minitrain.errors import in_bytes
from minitrain.hooks.summary import as_table
from minitrain.loading import load
from minitrain.parallel import ParallelDims
from minitrain.tools.arguments import WEIGHTS, location


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="minitrain inspect", description=__doc__)
    parser.add_argument("path", type=location, help=WEIGHTS)
    parser.add_argument("--tensors", action="store_true", help="list every tensor")
    options = parser.parse_args(arguments)
    if (weights := load(options.path, lazy=True)).checkpoint:
        _describe_checkpoint(weights.checkpoint, options.tensors)
        return
    stored = weights.stored_tensors()
    dtypes = Counter(dtype for dtype, _ in stored.values())
    lines = [("weights", str(weights))]
    print(as_table(lines + [(dtype, f"{count} tensors") for dtype, count in dtypes.items()]))
    if options.tensors:
        print(as_table([(name, f"{dtype} {shape}") for name, (dtype, shape) in stored.items()]))


def _describe_checkpoint(reader: Reader, with_tensors: bool) -> None:
    manifest, progress = reader.manifest, reader.manifest.progress

    kinds: dict[tuple[str, str], Declared] = defaultdict(dict)
    for name, entry in manifest.tensors.items():
        kinds[kind_of(name), entry["dtype"]][name] = entry
    dims = ParallelDims(**manifest.mesh)
    on_disk = sum(file["bytes"] for file in manifest.files.values())
    lines = [
        ("checkpoint", str(reader.folder)),
        (
            "step",
            f"{progress.step} ({progress.position:,} sequences, {progress.tokens_seen:,} tokens)",
        ),
        ("model", f"{manifest.model['model_type']}, {manifest.model['num_hidden_layers']} layers"),
        (
            "base",
            "{name}, fingerprint {fingerprint}".format(**manifest.base) if manifest.base else "",
        ),
        ("mesh", f"{dims.world_size} rank(s): {dims.describe()}"),
        ("data", f"fingerprint {manifest.data['fingerprint']}"),
        *(
            (kind, f"{len(tensors)} {dtype} tensors, {in_bytes(count_bytes(tensors))}")
            for (kind, dtype), tensors in kinds.items()
        ),
        ("files", f"{len(manifest.files)}, {in_bytes(on_disk)}"),
    ]
    print(as_table(lines), flush=True)
    if with_tensors:
        print(as_table([(name, show(entry)) for name, entry in manifest.tensors.items()]))
    reader.verify()
    print("Every file matches its checksum.")
