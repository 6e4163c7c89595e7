"""Start-up: the model on this rank, its data and its starting weights."""

import logging
from collections.abc import Collection
from dataclasses import dataclass

import torch

from minitrain.checkpoint import Start
from minitrain.config import Config
from minitrain.data import TrainingData, load_data, load_tokenizer
from minitrain.errors import DataError, listed
from minitrain.hf.load import Pretrained
from minitrain.models import Decoder, build_model
from minitrain.models.decoder import Stage
from minitrain.models.info import ModelInfo
from minitrain.models.init import allocate, initialize
from minitrain.optim.groups import Assignment, assign_groups, build_optimizer, freeze
from minitrain.parallel import Mesh, parallelize
from minitrain.parallel.compile import compiled_components
from minitrain.patterns import require_matches
from minitrain.runtime.world import Channel

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ShardedModel:
    """This rank's part of the model, on the meta device, and what was noted of the whole."""

    model: Decoder
    info: ModelInfo
    stages: list[Stage]
    groups: dict[str, Assignment]
    compiled: Collection[str]
    pretrained: Pretrained | None


def shard_model(
    config: Config, mesh: Mesh, dtype: torch.dtype, start: Start | None = None
) -> ShardedModel:
    """Names, and stored weights, are checked against the whole model before it is cut up."""
    model, new, pretrained = (
        build_model(config.model, config.objective),
        config.model.new_parameters,
        None,
    )
    freeze(model, config.training.freeze)
    groups = assign_groups(model, config.optimizer)
    info = ModelInfo.of(model, config.training.seq_len)
    require_matches("model.new_parameters", new, info.tensors)
    if start:
        start.check_model(info, new, config.training.seq_len)
    elif config.model.from_pretrained:
        pretrained = Pretrained(config.model.from_pretrained, model, new)
    compiled = compiled_components(config, info.n_parameters)
    stages = parallelize(model, mesh, config, dtype, compiled)
    return ShardedModel(model, info, stages, groups, compiled, pretrained)


def open_data(
    config: Config, channel: Channel, vocab_size: int, sequences: int, start: Start | None
) -> TrainingData:
    resumed = start.manifest if start and not start.weights_only else None
    done = (resumed.data, resumed.progress.step, resumed.progress.position) if resumed else ()
    with channel.together():
        data = load_data(config, load_tokenizer(config), vocab_size, sequences, *done)
        if start:
            start.check_data(data.record, config.checkpoint.allow_data_change)
    first = channel.from_first(data.record["fingerprint"])
    with channel.together():
        if first != data.record["fingerprint"]:
            rank = channel.group.rank()
            raise DataError(
                f"Rank {rank} reads other data than rank 0. Do the hosts' files differ?"
            )
    return data


def fill_model(sharded: ShardedModel, device: torch.device, seed: int, start: Start | None) -> None:
    """Give it memory, and every value that no checkpoint will."""
    model, new = sharded.model, None
    allocate(model, device, seed)
    if sharded.pretrained:
        sharded.pretrained.load_into(model)
        new = sharded.pretrained.lacking
    elif start:
        new = start.lacking(sharded.info)
    if new:
        logger.info("These start afresh: %s.", listed(new))
    initialize(model, seed, only=new)


def make_optimizer(
    sharded: ShardedModel, config: Config, dtype: torch.dtype
) -> torch.optim.Optimizer:
    named, compiled = dict(sharded.model.named_parameters()), "optimizer" in sharded.compiled
    seed = config.training.seed
    return build_optimizer(named, sharded.groups, config.optimizer, seed, compiled, dtype)
