"""The model on this rank: its shape, its shards, its starting weights and its optimizer."""

import logging
from collections.abc import Collection
from dataclasses import dataclass
from functools import partial

import torch

from minitrain.checkpoint import ResumePoint
from minitrain.checkpoint.overlay import (
    Base,
    Overlay,
    describe_base,
    is_merged,
    overlay_of,
    require_base,
    through_overlay,
)
from minitrain.config import Config
from minitrain.errors import ConfigError, listed
from minitrain.guards.layout import check_layout
from minitrain.hf.load import Pretrained
from minitrain.hf.stored import EMBEDDING, HEAD
from minitrain.models import Decoder, build_model
from minitrain.models.choose import apply_converters, stored_converters
from minitrain.models.converter import Converter
from minitrain.models.info import ModelInfo
from minitrain.models.init import allocate, initialize
from minitrain.nn import CausalAttention, gpu
from minitrain.optim.groups import Assignment, assign_groups, build_optimizer, freeze
from minitrain.parallel import Mesh, ShardedModel, parallelize
from minitrain.parallel.compile import compiled_components
from minitrain.patterns import require_matches
from minitrain.runtime.world import Channel
from minitrain.training.build.cpu import add_cpu_kernels
from minitrain.training.build.seams import Seams

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class BuiltModel:
    """A sharded model on the meta device, and what its values will come from."""

    sharded: ShardedModel
    groups: dict[str, Assignment]
    pretrained: Pretrained | None
    trains_routing_bias: bool


def full_model(
    config: Config, dtype: torch.dtype, start: ResumePoint | None = None, seams: Seams | None = None
) -> Decoder:
    """On the meta device, converted and frozen as the config says."""
    seams, settings = seams or Seams.of(config), config.model
    if overlay := seams.one(Overlay):  # type: ignore[type-abstract]
        settings = overlay.prepare(settings, start)
    model = build_model(settings)
    named = [plugin.name for plugin in config.training.plugins]
    stored_converters(model.source_config, model.source, named, "to training.plugins the name")
    apply_converters(model, seams.all(Converter))
    for name, parameter in model.named_parameters():
        if name in model.base_names:  # never updated, so it needs no float32 copy
            parameter.data = parameter.data.to(dtype)
    freeze(model, config.training.freeze)
    return model


def shard_model(
    config: Config, mesh: Mesh, dtype: torch.dtype, seams: Seams, start: ResumePoint | None = None
) -> BuiltModel:
    """Names, and stored weights, are checked against the full model before it is sharded."""
    model, new = full_model(config, dtype, start, seams), config.model.new_parameters
    groups, pretrained = assign_groups(model, config.optimizer), None
    source, overlay = model.source, overlay_of(model)
    began_as = source or (start.manifest.source if start else None)
    info = ModelInfo.of(model, config.training.seq_len, began_as)
    require_matches("model.new_parameters", new, info.tensors)
    if start:
        start.check_model(info, new, config.training.seq_len)
    if overlay:
        overlay.check_start(info, start)
    if start and start.weights_only:
        start.check_settings(info, config.model.overrides)
    if source and (not start or start.manifest.base):
        pretrained = Pretrained(source, model, new)
    elif start and (base := start.manifest.base):
        raise ConfigError(
            f'{start.folder} lacks its frozen base. Set model.from_pretrained = "{base["name"]}".'
        )
    if overlay and pretrained and pretrained.has_grown and {EMBEDDING, HEAD} & info.base_names:
        logger.warning(
            f"The vocabulary has grown, but {overlay.title} leaves the new tokens' embeddings "
            f'frozen. To train them, set {overlay.modules_key} = ["embed_tokens", "lm_head"].'
        )
    _check_triton(config, model, mesh.device)
    compiled = compiled_components(config, info.n_parameters)
    if compiled and (lack := gpu.triton_lacks(mesh.device)):
        logger.warning("Nothing is compiled: on a GPU that needs Triton, but %s.", lack)
        compiled = ()
    trains_bias = any(any(True for _ in r.buffers()) for r in model.trained_routers().values())
    sharded = shard(model, info, mesh, config, dtype, compiled)
    return BuiltModel(sharded, groups, pretrained, trains_bias)


def shard(
    model: Decoder,
    info: ModelInfo,
    mesh: Mesh,
    config: Config,
    dtype: torch.dtype,
    compiled: Collection[str] = (),
) -> ShardedModel:
    check_layout(model, mesh.dims, config)
    add_cpu_kernels(model, mesh.device)
    for converter in model.converters:
        converter.check(model, mesh)
    return parallelize(model, info, mesh, config, dtype, compiled)


def _check_triton(config: Config, model: Decoder, device: torch.device) -> None:
    """A GPU's masked attention is a compiled kernel, whatever `compile.enable` says."""
    for name, module in model.named_modules():
        if isinstance(module, CausalAttention) and module.needs_flex(config.training.seq_len):
            gpu.require_triton(device, f"{name}, with its window or sinks,")
    if config.data.document_masks:
        gpu.require_triton(device, "data.document_masks")
    if config.compile.enable:
        gpu.require_triton(device, "compile.enable", "use --compile.no-enable")


def find_base(
    config: Config, built: BuiltModel, channel: Channel, start: ResumePoint | None
) -> Base | None:
    """The frozen base that checkpoints leave out. The ranks share its reading."""
    if not (built.sharded.info.base_names and built.pretrained):
        return None
    with channel.sync_errors():
        digest = built.pretrained.digest(channel.group.rank(), channel.group.size())
    base = describe_base(str(built.sharded.info.source), channel.gather(digest))
    if start and start.manifest.base:
        require_base(start.folder, start.manifest.base, base)
    return base


def fill_model(
    built: BuiltModel, device: torch.device, seed: int, start: ResumePoint | None
) -> None:
    """Give it memory, and every value that no checkpoint will."""
    model, new = built.sharded.model, None
    allocate(model, device, seed)
    if built.pretrained:
        built.pretrained.load_into(model)
        new = built.pretrained.lacking
    if start:
        new = start.lacking(built.sharded.info)
    overlay = overlay_of(model)
    if afresh := [name for name in new or () if not is_merged(built.sharded.info, name)]:
        logger.info("These start afresh: %s.", listed(afresh))
    unset = {name: x for name, x in model.tensors().items() if new is None or name in new}
    through_overlay(model, partial(initialize, model, seed))(unset)
    if overlay:
        overlay.load(model.tensors())


def make_optimizer(built: BuiltModel, config: Config, dtype: torch.dtype) -> torch.optim.Optimizer:
    named, compiled = (
        dict(built.sharded.model.named_parameters()),
        "optimizer" in built.sharded.compiled,
    )
    seed = config.training.seed
    return build_optimizer(named, built.groups, config.optimizer, seed, compiled, dtype)
