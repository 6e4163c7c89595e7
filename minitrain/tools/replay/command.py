"""Repeat the steps of an exact run on this machine's ranks (NGPU), and find the first whose
weights differ from the run's. The run's folder is only read.

Takes overrides, as `minitrain train` does. Exits with 1 unless steps were compared and all agree.
"""

import argparse
import os
import pickle
import sys
import tempfile
from operator import attrgetter
from pathlib import Path
from typing import Any

import torch

from minitrain.checkpoint.state import kind_of
from minitrain.checkpoint.store import Store
from minitrain.config import Config, to_toml, with_settings
from minitrain.config.load import code_in, settings_in
from minitrain.errors import CheckpointError, ConfigError, listed
from minitrain.methods.exact.fingerprint import THREADS
from minitrain.parallel import ParallelDims
from minitrain.plugins import refuse_stored
from minitrain.runtime.device import device_type
from minitrain.runtime.launch import count_from, launch
from minitrain.runtime.remote import Folder, folder_at
from minitrain.tools.arguments import count, location
from minitrain.tools.replay.history import History
from minitrain.tools.replay.segments import Segment, choose_steps, plan_segments
from minitrain.tools.replay.steps import JOB, OUTCOME, Job, Outcome

MOST_SHOWN = 10
# A replay writes, logs and evaluates nothing, and it chooses its own checkpoint.
_UNUSED = (
    "config", "job.dump_folder", "training.exact", "checkpoint.", "metrics.", "profiling.",
    "evaluation.", "validation.enable",
)  # fmt: skip
_PLACES = ("checkpoint.folder", "checkpoint.initial_load_path")
# These change no result, or are checked through the numerics' or the data's fingerprint.
_HARMLESS = (
    "parallelism.", "activation_checkpoint.", "job.", "comm.", "checkpoint.folder",
    "training.dataset", "data.cache_folder",
)  # fmt: skip


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="minitrain replay", description=__doc__, allow_abbrev=False
    )
    parser.add_argument(
        "run", type=location, metavar="RUN", help="a dump folder or a URL, before any override"
    )
    parser.add_argument(
        "--first",
        type=count,
        metavar="STEP",
        help="go on from the last checkpoint before it; default: as early as possible",
    )
    parser.add_argument("--last", type=count, metavar="STEP", help="default: the last one recorded")
    parser.add_argument(
        "--import",
        action="append",
        default=[],
        dest="trusted",
        metavar="package.module:NAME",
        help="a model, objective, optimizer or plug-in that may be imported; can be repeated",
    )
    options, words = parser.parse_known_args(arguments)
    overrides = settings_in(words)
    if unused := [key for key in overrides if key.startswith(_UNUSED) and key not in _PLACES]:
        raise ConfigError(f"A replay has no use for {listed(unused)}. Leave that out.")
    if (hosts := count_from("NNODES", 1)) > 1:
        raise ConfigError(f"A replay runs on one host, but NNODES={hosts}. Unset it.")

    history = History(folder_at(options.run), overrides)
    begin, end = choose_steps(history, options.first, options.last)
    segments = plan_segments(history, begin, end)
    _refuse_stored_code(history, segments, options.trusted)
    ranks = [_count_ranks(segment.config) for segment in segments]
    start, agreed = history.starts[begin], list[int]()
    with tempfile.TemporaryDirectory(prefix="minitrain-replay-") as scratch:
        for segment, size in zip(segments, ranks):
            folder = Path(scratch, str(segment.end))
            saves = segment.end < end and segment.end not in history.folders
            outcome = _run_segment(history, segment, start, size, folder, saves)
            agreed += outcome.agreed
            if outcome.differs_at is not None:
                print("\n" + "\n".join(_findings(history, outcome, begin, agreed)))
                sys.exit(1)
            start = history.folders.get(segment.end, Store(folder / "checkpoint").path(segment.end))
    if not agreed or agreed[-1] < (options.first or 0):
        raise CheckpointError(f"Nothing was compared: step {end} has no hash, nor a checkpoint.")
    steps = f"Steps {begin + 1} to {agreed[-1]}"
    print(f"\n{steps} repeat bit for bit, compared at {len(agreed)} of them.")


def _refuse_stored_code(history: History, segments: list[Segment], trusted: list[str]) -> None:
    for config in (segment.config for segment in segments):
        keys = ("model.name", "objective.name", "optimizer.name")
        names = [(key, attrgetter(key)(config)) for key in keys]
        names += [("optimizer.groups", group.name or "") for group in config.optimizer.groups]
        names += [("training.plugins", plugin.name) for plugin in config.training.plugins]
        for key, name in [*names, *code_in(config)]:
            if key not in history.overrides and name not in trusted:
                refuse_stored(history.run, key, name, "--import")


def _count_ranks(config: Config) -> int:
    fewest = ParallelDims.smallest(config.parallelism)
    default = unit = fewest.world_size
    is_free = config.parallelism.data_parallel_shard_degree < 0
    if is_free and device_type(config.job.device, 1) == "cuda":
        default = max(torch.cuda.device_count() // unit, 1) * unit
    if (ranks := count_from("NGPU", default)) % unit:
        raise ConfigError(
            f"NGPU={ranks} cannot hold {fewest.describe()}, and the results depend on the TP, "
            f"CP and ETP degrees. Unset NGPU, or use a multiple of {unit}."
        )
    return ParallelDims.of(config.parallelism, ranks).world_size


def _run_segment(
    history: History, segment: Segment, start: Folder | None, ranks: int, folder: Path, saves: bool
) -> Outcome:
    settings: dict[str, Any] = {"job.dump_folder": str(folder), "checkpoint.folder": "checkpoint"}
    if start:
        settings["checkpoint"] = {"initial_load_path": str(start), "initial_load_model_only": False}
    cache = segment.config.data.cache_folder
    if cache and Path(cache).expanduser().resolve().is_relative_to(str(history.run.resolve())):
        settings["data.cache_folder"] = str(folder.with_name("cache"))
    config = with_settings(segment.config, settings)
    hashes = dict(history.hashes)
    if segment.begin in history.configs:  # a resume may have changed the dtype of LoRA's base
        hashes.pop(segment.begin, None)
    folder.mkdir()
    (folder / JOB).write_bytes(pickle.dumps(Job(segment, hashes, history.folders, saves)))
    (file := folder.with_suffix(".toml")).write_text(to_toml(config), encoding="utf-8")

    threads = str(segment.numerics.get(THREADS) or os.environ.get("OMP_NUM_THREADS") or 1)
    os.environ["OMP_NUM_THREADS"] = threads
    print(
        f"Replaying steps {segment.begin + 1} to {segment.end} from "
        f"{start or 'the starting weights'}, on {ranks} rank(s) with OMP_NUM_THREADS={threads}",
        flush=True,
    )
    if failure := launch("minitrain.tools.replay", ["--config", str(file)], ranks):
        sys.exit(failure)
    return pickle.loads((folder / OUTCOME).read_bytes())


def _findings(history: History, outcome: Outcome, begin: int, agreed: list[int]) -> list[str]:
    step, good = outcome.differs_at or 0, max(agreed, default=begin)
    logged = history.hashes.get(step, outcome.hash)
    hashes = f"weights_hash is {outcome.hash} here, and {logged} in the run"
    if step <= good:
        lines = [f"The weights to go on from are not those logged at step {step}: {hashes}."]
    else:
        how = hashes if logged != outcome.hash else "the run's checkpoint has other values"
        lines = [f"Step {step} is the first that differs: {how}."]
    if step > good + 1:
        lines.append(
            f"The run recorded nothing between steps {good} and {step}, so the difference arose "
            f"in one of steps {good + 1} to {step}."
        )
    if gaps := outcome.tensors:
        names = sorted(gaps, key=lambda name: (kind_of(name) != "weights", -gaps[name], name))
        lines.append(f"{len(names)} tensor(s) differ from {history.folders[step]}, by up to:")
        lines += [f"  {gaps[name]:.1e}  {name}" for name in names[:MOST_SHOWN]]
    elif gaps is not None:
        lines.append(f"{history.folders[step]} agrees with the replay: only the log differs.")
    elif step > good:
        lines.append(f"No tensor can be named without a checkpoint of step {step}.")
    caveats = list(outcome.caveats)
    if changed := [key for key in history.overrides if not key.startswith(_HARMLESS)]:
        caveats.append(f"you have overridden {listed(changed)}")
    is_confirmed = agreed or begin in history.folders or (begin in history.hashes and step > begin)
    if not is_confirmed and (sources := history.sources_of(begin + 1)):
        caveats.append(f"{listed(sources, 'or')} may have changed after the run began from it")
    if caveats:
        return [*lines, f"This need not be a fault, since {'; '.join(caveats)}."]
    return [
        *lines,
        "The numerics are the run's. If the code is too, and no script changed the steps, then one "
        "of the two machines computed wrongly. Replay again to rule this one out.",
    ]
