"""Describe a checkpoint, and check each of its files against its checksum."""

import argparse
from collections import defaultdict
from pathlib import Path

from minitrain.checkpoint.reader import Reader
from minitrain.checkpoint.state import Declared, count_bytes, kind_of, show
from minitrain.errors import in_bytes
from minitrain.parallel import ParallelDims
from minitrain.training.summary import as_table


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="minitrain inspect", description=__doc__)
    parser.add_argument("checkpoint", type=Path, help="a step-N folder, or a run's for its newest")
    parser.add_argument("--tensors", action="store_true", help="list every tensor")
    options = parser.parse_args(arguments)
    reader = Reader(options.checkpoint)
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
    if options.tensors:
        print(as_table([(name, show(entry)) for name, entry in manifest.tensors.items()]))
    reader.verify()
    print("Every file matches its checksum.")
