"""Split the steps to replay into segments, each with one config and one set of numerics."""

import dataclasses
import logging
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from minitrain.checkpoint import Manifest
from minitrain.checkpoint.state import ADDED, GROUPS
from minitrain.config import METHODS, Config, with_settings
from minitrain.config.schema import (
    CheckpointConfig,
    EvaluationConfig,
    JobConfig,
    MetricsConfig,
    ProfilingConfig,
)
from minitrain.errors import ConfigError, listed
from minitrain.methods.exact.fingerprint import (
    THREADS,
    NumericsFingerprint,
    on_fewest_ranks,
)
from minitrain.runtime.remote import Folder
from minitrain.tools.replay.history import History

logger = logging.getLogger(__name__)


@dataclass
class Segment:
    begin: int
    """The steps that are done before it."""
    end: int
    config: Config
    numerics: NumericsFingerprint
    """As much of it as the run has recorded."""
    fingerprint: str | None
    """Of the data."""
    caveats: list[str]
    """What, other than a fault, could make the results differ."""


def choose_steps(history: History, first: int | None, last: int | None) -> tuple[int, int]:
    """The step to go on from, and the last one that has something to be compared with."""
    exact = [step for step, manifest in history.manifests.items() if manifest.recipe]
    recorded = sorted(step for step in {*history.hashes, *exact} if step)
    wanted = [step for step in recorded if (first or 1) <= step <= (last or step)]
    if not wanted:
        known = f"steps {recorded[0]} to {recorded[-1]}" if recorded else "no step yet"
        raise ConfigError(
            f"There is nothing to compare: {history.run} has no weights_hash or checkpoint from "
            f"step {first or 1} to {last or 'its end'}. It has them for {known}."
        )
    end, starts = wanted[-1], sorted(history.starts)
    if last and end < last:
        logger.warning(f"The run has no record of steps {end + 1} to {last}. They are left out.")
    usable = [
        begin
        for begin in starts
        if begin < (first or end)
        and all(history.config_of(step).training.exact for step in _ends(history, begin, end))
    ]
    if not usable:
        raise ConfigError(
            f"{history.run} has no checkpoint before step {first or end} from which it was trained "
            f"with training.exact up to step {end}. It can be taken up after these steps: "
            f"{listed(starts) or 'none'}. Choose other steps with --first and --last."
        )
    return usable[-1] if first else usable[0], end


def plan_segments(history: History, begin: int, end: int) -> list[Segment]:
    segments: list[Segment] = []
    for done, until in pairwise([begin, *_ends(history, begin, end)]):
        segment = _segment(history, done, until)
        if segments and segments[-1] == dataclasses.replace(
            segment, begin=segments[-1].begin, end=done
        ):
            segments[-1].end = until
        else:
            segments.append(segment)
    return segments


def _ends(history: History, begin: int, end: int) -> list[int]:
    """The steps after which the run may have changed its config or its numerics, and `end`."""
    return [*sorted(int(n) for n in {*history.configs, *history.folders} if begin < n < end), end]


def _segment(history: History, begin: int, end: int) -> Segment:
    config, witness = history.config_of(end), history.witness(end)
    if witness:
        numerics, caveats = witness.recipe or {}, _signs_of_a_script(witness, config, history.run)
    else:
        nearest = sorted(history.manifests.items(), key=lambda item: abs(item[0] - end))
        numerics = next((manifest.recipe for _, manifest in nearest if manifest.recipe), {})
        caveats = ["no checkpoint records the device, torch, threads and data of these steps"]
    own = with_settings(_for_this_machine(config, numerics), history.overrides)
    if not witness:  # the config's own keys may have changed since
        numerics = {key: numerics[key] for key in ("torch", "device", THREADS) if key in numerics}
    return Segment(
        begin, end, own, numerics, witness.data["fingerprint"] if witness else None, caveats
    )


def _for_this_machine(config: Config, numerics: NumericsFingerprint) -> Config:
    """The same training, with no mesh beyond the numerics' and nothing that writes or evaluates."""
    saving = config.checkpoint
    bare = dataclasses.replace(
        on_fewest_ranks(config),
        job=JobConfig(
            device="cpu" if THREADS in numerics or config.job.device == "cpu" else "auto"
        ),
        checkpoint=CheckpointConfig(
            initial_load_path=saving.initial_load_path, allow_data_change=saving.allow_data_change
        ),
        data=dataclasses.replace(config.data, cache_folder=None),  # a folder has no say in that
        evaluation=EvaluationConfig(),
        metrics=MetricsConfig(enable_tensorboard=False),
        profiling=ProfilingConfig(),
    )
    settings: dict[str, Any] = {"validation.enable": False}  # its fraction is still held out
    if numerics and config.training.mixed_precision_param == "auto":
        settings["training.mixed_precision_param"] = numerics["training.mixed_precision_param"]
    if numerics and config.compile.enable is None:
        settings["compile.enable"] = bool(numerics["compile.components"])
    return with_settings(bare, settings)


def _signs_of_a_script(manifest: Manifest, config: Config, run: Folder) -> list[str]:
    if manifest.optimizer_assigned:
        raise ConfigError(
            f"{run} was trained by a script with its own optimizer, which a config cannot rebuild. "
            "Run that script in another job.dump_folder, and compare the weights_hash it logs."
        )
    names = [key.removeprefix(ADDED) for key in manifest.values if key.startswith(ADDED)]
    if config.objective.name != "next_token":  # which may keep state itself
        names = [name for name in names if name != "objective"]
    if config.training.plugins:  # and so may these
        names = [name for name in names if not name.startswith(("hook ", "batch_source"))]
    built_in = {type(part).__name__ for method in METHODS for part in method.seams(config)}
    names = [name for name in names if name not in {f"hook {kind} 0" for kind in built_in}]
    caveats = [f"a script with state of its own ({listed(names)}) made the run"] if names else []
    if GROUPS in manifest.values:
        caveats.append("a script, or the optimizer, changed the settings of the optimizer's groups")
    return caveats
