"""Scale a config down to a trial that this machine can run twice, and that still tests the same."""

import dataclasses
import fnmatch
import json
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import save_file

from minitrain.config import METHODS, Config, with_settings
from minitrain.config.load import REPLACES
from minitrain.config.methods import Trial
from minitrain.config.schema import (
    ActivationCheckpointConfig,
    CheckpointConfig,
    CompileConfig,
    DataConfig,
    DebugConfig,
    EvaluationConfig,
    MetricsConfig,
    ModelConfig,
    ParallelismConfig,
    ProfilingConfig,
    ValidationConfig,
)
from minitrain.data.corpus import MANIFEST, VERSION, Corpus, write_arrays
from minitrain.guards.probe import randomize
from minitrain.hf.load import hf_pieces
from minitrain.hf.stored import SINGLE_FILE
from minitrain.ingest.record_format import RecordFormat, find_record_format
from minitrain.ingest.tokenizer import BYTES
from minitrain.models import Decoder
from minitrain.models.choose import built_in, find_spec
from minitrain.models.config import DecoderConfig
from minitrain.models.decoder import count_parameters
from minitrain.models.info import hf_config
from minitrain.optim.groups import assign_groups
from minitrain.parallel import ParallelDims
from minitrain.parallel.dims import KEYS
from minitrain.parallel.pipeline import plan_stages
from minitrain.patterns import matches
from minitrain.training.build.model import full_model
from minitrain.training.build.seams import Seams

STEPS = 3
MOST_PARAMETERS, MOST_RANKS, MOST_TOKENS_PER_RANK = 30_000_000, 8, 32


def design_trial(config: Config, world_size: int, folder: Path) -> tuple[Config, list[str]]:
    """The trial's config, and a note for each thing that was made smaller."""
    dims = ParallelDims.of(config.parallelism, world_size)
    model = full_model(config, torch.float32)
    plan = Seams.of(config).reducer.batch_plan.of(config, dims.dp)
    dims.check_model(model)
    assign_groups(model, config.optimizer)
    plan_stages(model, config)

    settings: dict[str, Any] = {}
    notes, architecture = [], model.config
    if count_parameters(model) > MOST_PARAMETERS or world_size > MOST_RANKS:
        architecture, original = architecture.shrunk(), dims
        dims = ParallelDims(**{axis: min(degree, 2) for axis, degree in vars(dims).items()})
        # With its degrees lowered, the mesh may have too few ranks left for EP and ETP.
        dims = dataclasses.replace(
            dims, shard=max(dims.shard, dims.ep * dims.etp // (dims.cp * dims.tp))
        )
        layers = max(architecture.num_hidden_layers, 2 * dims.pp)
        architecture = dataclasses.replace(architecture, num_hidden_layers=layers)
        notes.append(f"{count_parameters(model):,} parameters on {original.describe()}")
        settings["parallelism.pipeline_parallel_stage_layers"] = []
    settings |= {f"parallelism.{key}": getattr(dims, axis) for axis, key in KEYS.items()}

    seq_len = min(config.training.seq_len, MOST_TOKENS_PER_RANK * dims.cp * dims.tp)
    sequences = max(
        min(plan.global_batch_size, 2 * dims.dp + 1), dims.dp
    )  # uneven, where there is a choice
    if (seq_len, sequences) != (config.training.seq_len, plan.global_batch_size):
        notes.append(f"{plan.global_batch_size} sequences of {config.training.seq_len} tokens")
    tokens = np.random.default_rng(0).integers(
        architecture.vocab_size, size=STEPS * sequences * seq_len + 1
    )
    np.save(dataset := folder / "tokens.npy", tokens)
    if records := find_record_format(config):
        dataset = folder / "records"

    architecture = dataclasses.replace(architecture, token_ids={})
    other = partial(_write_random_model, folder / "other", model, architecture)
    for method in METHODS:
        settings |= method.trial(config, Trial(seq_len, architecture.vocab_size, model, other))
    name = model.custom_name or next(
        x for x in built_in() if find_spec(x).flavors is model.spec.flavors
    )
    bare = dataclasses.replace(
        config,
        model=ModelConfig(name, next(iter(model.spec.flavors)), dataclasses.asdict(architecture)),
        data=DataConfig(document_masks=config.data.document_masks),
        checkpoint=CheckpointConfig(enable=True),
        validation=ValidationConfig(),
        evaluation=EvaluationConfig(),
        metrics=MetricsConfig(enable_tensorboard=False),
        profiling=ProfilingConfig(),
        debug=DebugConfig(),
    )
    settings |= {
        "job.device": "cpu",
        "job.print_config": False,
        "training.dataset": str(dataset),
        **dict.fromkeys(REPLACES),
        "training.steps": STEPS,
        "training.seq_len": seq_len,
        "training.global_batch_size": sequences,
        "training.local_batch_size": min(plan.local_batch_size, 2),
        "training.mixed_precision_param": "float32",
        "lr_scheduler.warmup_steps": 0,
        "compile.enable": bool(config.compile.enable),
    }
    if architecture.num_hidden_layers < model.config.num_hidden_layers:
        unfrozen = with_settings(bare, settings | {"training.freeze": []})
        settings |= _patterns_that_match(config, full_model(unfrozen, torch.float32))
    trial = with_settings(bare, settings)
    if records:
        room = seq_len - records.reserved(trial)
        _write_records(dataset, records, STEPS * sequences, room, architecture.vocab_size)
    return trial, notes


def _write_random_model(folder: Path, like: Decoder, architecture: DecoderConfig) -> str:
    model = like.plain_copy(architecture)
    model.custom_name = like.custom_name
    randomize(model, 1)
    pieces = (hf_pieces(model, name, x.detach()) for name, x in model.tensors().items())
    folder.mkdir()
    save_file({name: x for own in pieces for name, x in own}, folder / SINGLE_FILE)
    (folder / "config.json").write_text(json.dumps(hf_config(model)))
    return str(folder)


def _write_records(
    folder: Path, records: RecordFormat, count: int, seq_len: int, vocab_size: int
) -> None:
    """Random records of uneven lengths, as `minitrain prepare` would store them."""
    random = np.random.default_rng(0)
    lengths = random.integers(
        seq_len // 2 + 1, seq_len + 1, size=records.documents_per_record * count
    )
    tokens = random.integers(vocab_size, size=lengths.sum())
    trained = np.concatenate([np.arange(length) >= length // 2 for length in lengths])
    corpus = Corpus(
        tokens, lengths.cumsum() - lengths, trained, {"ids": True, "record_format": records.name}
    )
    folder.mkdir()
    manifest = write_arrays(folder, [corpus], vocab_size, None)
    manifest |= {"version": VERSION, "tokenizer_name": BYTES}
    (folder / MANIFEST).write_text(json.dumps(manifest))


def _patterns_that_match(config: Config, model: Decoder) -> dict[str, Any]:
    """The others name layers that the trial lacks."""
    names = [name for name, _ in model.named_parameters(remove_duplicate=False)]
    groups = [group for group in config.optimizer.groups if fnmatch.filter(names, group.match)]
    frozen = [pattern for pattern in config.training.freeze if fnmatch.filter(names, pattern)]
    if all(matches(name, frozen) for name in names):
        frozen = []
    return {"optimizer.groups": list(map(dataclasses.asdict, groups)), "training.freeze": frozen}


def on_one_process(trial: Config) -> Config:
    """The trial at its plainest: float32, one microbatch, no mesh, recomputing or compiling."""
    plain = dataclasses.replace(
        trial,
        parallelism=ParallelismConfig(),
        activation_checkpoint=ActivationCheckpointConfig(),
        compile=CompileConfig(enable=False),
    )
    settings = {
        "training.local_batch_size": trial.training.global_batch_size,
        "training.mixed_precision_param": "float32",
        "training.exact": False,
    }
    return with_settings(plain, settings)
