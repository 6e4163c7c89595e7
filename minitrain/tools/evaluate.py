"""Validate a checkpoint, a Hugging Face model or a PEFT adapter, and score it on tasks."""

import argparse
import dataclasses
import json
import logging
import math
import re
import sys
from typing import Any

from torch import Tensor

from minitrain.checkpoint.dcp_io import read_tensors
from minitrain.checkpoint.state import ADDED
from minitrain.checkpoint.values import unflatten
from minitrain.config import METHODS, Config, from_settings, load_config
from minitrain.config.load import code_in, settings_in
from minitrain.data.validation import ValidationData
from minitrain.errors import ConfigError
from minitrain.files import staged
from minitrain.guards.generation import GenerationGuard
from minitrain.hooks.summary import as_table
from minitrain.hooks.validation import Validation
from minitrain.ingest.load import load_validation
from minitrain.ingest.tokenizer import Tokenizer
from minitrain.loading import SavedModel, load
from minitrain.models.info import ModelInfo
from minitrain.parallel import ParallelDims
from minitrain.parallel.mesh import make_mesh
from minitrain.plugins import import_folder, refuse_stored
from minitrain.runtime import hub
from minitrain.runtime.logs import set_up_logging
from minitrain.runtime.world import World
from minitrain.tools.arguments import (
    WEIGHTS,
    add_weights_options,
    location,
    path,
    place,
    require_replaceable,
)
from minitrain.tools.train import start_ranks
from minitrain.train import run_rank
from minitrain.training import Objective, Reducer
from minitrain.training.batch import BatchPlan
from minitrain.training.build.model import shard
from minitrain.training.engine import Engine
from minitrain.training.objective import build_objective

logger = logging.getLogger("minitrain.tools.evaluate")  # on a rank, __name__ is __main__

# These say where the part begins that validation.fraction holds out.
TRAINING_DATA = ("training.dataset", "training.steps", "training.epochs", "data.sources")
DATA = ("validation.", "evaluation.tasks", "data.", *TRAINING_DATA)
OF_METHODS = tuple(key for method in METHODS for key in method.evaluated)
SCORING = (
    "training.seq_len", "training.global_batch_size", "training.local_batch_size",
    "training.mixed_precision_param", "objective.name", "objective.options", "training.seed",
    *OF_METHODS,
)  # fmt: skip
MODEL_AND_MESH = (
    "model.name", "model.revision", "model.hf_assets_path", "model.tokenizer_revision",
    "job.device", "parallelism.", "comm.",
)  # fmt: skip
OPTIONS = "objective.options"
IN_TRAINING = (
    "validation.freq",
    "validation.prompts",
    "validation.chat",
    "validation.max_new_tokens",
)
_REPORT = re.compile(rb'\{\n "model": ".*",\n "metrics": \{')  # how an --output begins


def main(arguments: list[str]) -> None:
    options, flags = _parse(arguments)
    start_ranks(
        "minitrain.tools.evaluate", arguments, _config(options, flags, _weights(options, flags))
    )


def evaluate(arguments: list[str]) -> dict[str, Any]:
    """This rank's part. Nothing is written but --output and the token cache."""
    set_up_logging()
    options, flags = _parse(arguments)
    weights = _weights(options, flags)
    world = World(config := _config(options, flags, weights))
    # A run that is still going may finish a checkpoint while the ranks start.
    first = world.control.broadcast(weights.place)
    with world.control.sync_errors():
        if first != weights.place:
            weights = _weights(argparse.Namespace(**vars(options) | {"path": first}), flags)
    with world.watch.phase("evaluation"):
        scalars, details = dict[str, float](), dict[str, Any]()
        engine, data, tokenizer = _load(config, weights, world)
        if config.validation.enable:
            with world.storage.sync_errors():
                _restore(objective := build_objective(config), config, weights)
            objective.setup(engine, data, None)  # type: ignore[arg-type]
            scalars = Validation(engine, data, tokenizer).run(objective)
            details = objective.report()
        questions = _score_tasks(engine, tokenizer, scalars) if config.evaluation.tasks else {}
    metrics = {f"val_{name}": _finite(value) for name, value in scalars.items()}
    report = {"model": weights.place, "metrics": metrics, "questions": questions, **details}
    with world.control.sync_errors():
        if world.rank == 0:
            print(as_table([(f"val_{name}", f"{value:.4f}") for name, value in scalars.items()]))
            if options.output:
                with staged(options.output.resolve()) as file:
                    file.write_text(json.dumps(report, indent=1, default=str))
    return report


def _parse(arguments: list[str]) -> tuple[argparse.Namespace, dict[str, Any]]:
    parser = argparse.ArgumentParser(
        prog="minitrain evaluate",
        usage="%(prog)s PATH [--task DATASET ...] [--config FILE] [--section.key value ...]",
        description=__doc__,
        epilog=f"From the run, --config or a flag: {' '.join(DATA + SCORING)}. "
        f"From a flag alone: {' '.join(MODEL_AND_MESH)}",
        allow_abbrev=False,
    )
    parser.add_argument("path", type=location, help=WEIGHTS)
    parser.add_argument(
        "--task", action="append", type=place, help="a file or a hub dataset of questions"
    )
    parser.add_argument(
        "--config", type=place, help="take the data and the tasks from here, not from the run"
    )
    add_weights_options(parser, with_model=False)
    parser.add_argument("--output", type=path, help="a JSON file with each choice or completion")
    if arguments and arguments[0].startswith("--") and arguments[0] != "--help":
        parser.error("PATH comes first")  # or a key's value would be taken for it
    options, rest = parser.parse_known_args(arguments)
    if options.output:
        require_replaceable("--output", options.output, lambda head: bool(_REPORT.match(head)))
    flags = settings_in(rest)
    if options.task and "evaluation.tasks" in flags:
        parser.error("--task and --evaluation.tasks are both given. Keep one of them")
    if options.task:
        flags["evaluation.tasks"] = [{"dataset": dataset} for dataset in options.task]
    return options, flags


def _weights(options: argparse.Namespace, flags: dict[str, Any]) -> SavedModel:
    name = hub.pinned(options.path, flags.get("model.revision"))
    weights = load(
        name, model=flags.get("model.name"), plugins=options.plugin, base=options.base, lazy=True
    )
    weights.spec_flag = "--model.name"
    weights.refuse_spare_base()
    # Of the model in --config, only its word for the one that the weights name counts.
    if options.config and settings_in(options.config).get("model.name") == weights.trained_as:
        weights.spec = weights.spec or weights.trained_as
    return weights


def _config(options: argparse.Namespace, flags: dict[str, Any], weights: SavedModel) -> Config:
    """The run's settings, then those of --config, then the flags."""
    # Where this command writes is not for a folder to say.
    run = {key: value for key, value in weights.run.items() if key != "data.cache_folder"}
    settings = weights.settings | _only(run, SCORING)
    if not run:
        context = weights.meta_model().config.max_position_embeddings
        settings["training.seq_len"] = min(context, 2048)
        settings["training.mixed_precision_param"] = "float32"
    if options.config:
        load_config(["--config", options.config])  # a misspelt key is refused, as in training
    own = settings_in(options.config) if options.config else {}
    settings |= _only(own if options.config else run, DATA + SCORING)
    flags = {key: value for key, value in flags.items() if key != "model.revision"}
    if "validation.dataset" in flags:  # it replaces whatever the run held out
        settings = {k: v for k, v in settings.items() if not k.startswith("validation.")}
    name = (settings | flags).get("objective.name", "")
    if ":" not in name and name != run.get("objective.name"):  # the run's settings were another's
        of_text = OPTIONS, "data.packing", "data.text_column", "validation.text_column"
        others = (*(["objective."] if name == "next_token" else of_text), *OF_METHODS)
        settings = _without_runs(settings, others, own)
    held = from_settings(settings | flags | {"validation.enable": False}).validation
    settings["validation.enable"] = bool(held.dataset or held.fraction)

    idle = flags.keys() - _only(flags, DATA + SCORING + MODEL_AND_MESH).keys()
    idle |= flags.keys() & {*IN_TRAINING, *(() if held.fraction else TRAINING_DATA)}
    if idle:
        raise ConfigError(f"--{min(idle)} has no effect here. See `minitrain evaluate --help`.")
    config = from_settings(settings | flags)
    if not config.validation.enable:  # tasks need no objective, so the run's is not imported
        config = dataclasses.replace(config, objective=type(config.objective)())
    if not (config.validation.enable or config.evaluation.tasks):
        raise ConfigError("There is nothing to evaluate on. Give --task or --validation.dataset.")
    if config.validation.enable and "objective.name" not in own | flags:
        refuse_stored(weights.name, "objective.name", config.objective.name, "--objective.name")
    for key, code in code_in(config) if config.validation.enable else ():
        if key not in own | flags:
            refuse_stored(weights.name, key, code, f"--{key}")
    return config


def _without_runs(settings: dict[str, Any], prefix: tuple[str, ...], own: dict) -> dict[str, Any]:
    return {key: x for key, x in settings.items() if key in own or not key.startswith(prefix)}


def _only(settings: dict[str, Any], keys: tuple[str, ...]) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if key.startswith(keys)}


def _load(
    config: Config, weights: SavedModel, world: World
) -> tuple[Engine, ValidationData, Tokenizer | None]:
    """The model on its mesh, with no optimizer and no dump folder."""
    mesh = make_mesh(world, dims := ParallelDims.of(config.parallelism, world.size))
    dtype = world.compute_dtype(config.training.mixed_precision_param)
    with world.control.sync_errors():
        plan, model = BatchPlan.of(config, dims.dp), weights.meta_model()
        read = weights.reader(model)
        known = weights.find_tokenizer(config.model.hf_assets_path, config.model.tokenizer_revision)
        tokenizer, vocab_size = known or Tokenizer.of_bytes(), model.config.vocab_size
        saved = weights.checkpoint and weights.checkpoint.manifest
        done = (saved.data, saved.progress.step, saved.progress.position) if saved else ()
        data = load_validation(config, tokenizer, vocab_size, plan.global_batch_size, *done)
        if not known and not all(samples.corpus.manifest.get("ids") for samples in data.sources):
            raise ConfigError("The model has no tokenizer for text. Set model.hf_assets_path.")
        info = ModelInfo.of(model, config.training.seq_len)
        sharded = shard(model, info, mesh, config, dtype)
    commits = world.control.broadcast(hub.commits)
    with world.storage.sync_errors():
        hub.require_commits(commits)
        weights.fill(model, read, world.device, verify=world.rank == 0)
    precision, length = str(dtype).removeprefix("torch."), config.training.seq_len
    logger.info("Weights: %s, in %s, with training.seq_len = %d", weights, precision, length)
    engine = Engine(config, sharded, world, plan, Reducer())
    engine.guards.append(GenerationGuard(engine))
    return engine, dataclasses.replace(data, tokenizer=known), known


def _restore(objective: Objective, config: Config, weights: SavedModel) -> None:
    """Its state, such as a reference model's scores, must be the run's, and not made anew."""
    stateful: Any = objective
    if not hasattr(stateful, "state_dict"):
        return
    name, key, tensors = config.objective.name, ADDED + "objective", dict[str, Tensor]()
    if (saved := weights.checkpoint) and key in saved.manifest.values:
        state = unflatten(saved.manifest.values[key], saved.manifest.tensors, tensors, None)
        if name == weights.run.get("objective.name") or set(state) == set(stateful.state_dict()):
            read_tensors(tensors, saved.folder)
            return stateful.load_state_dict(state)
    raise ConfigError(
        f'objective.name = "{name}" validates against state that its run saved, such as a '
        f"reference, which {weights.name} lacks. Give a checkpoint of a run with that objective, "
        "or score only tasks, with --validation.no-enable."
    )


def _score_tasks(engine: Engine, tokenizer: Tokenizer | None, scalars: dict[str, float]) -> dict:
    """Adds the accuracies to `scalars`, and returns each question's results."""
    module, questions = import_folder("tasks", "hook", "evaluation.tasks"), {}
    evaluator = module.Tasks(engine, tokenizer)
    for name, task in evaluator.tasks.items():
        scalars |= module.accuracies(name, task, likelihoods := evaluator.likelihoods(task))
        questions[name] = [
            {"record": q.place, "answer": q.answer, "log_likelihoods": [*map(_finite, row)]}
            for q, row in zip(task.questions, likelihoods)
        ]
    return questions


def _finite(value: float) -> float | None:
    return value if math.isfinite(value) else None  # no NaN in JSON


if __name__ == "__main__":
    run_rank(lambda _: evaluate(sys.argv[1:]), [])
