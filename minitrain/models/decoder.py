"""The decoder that every model shares: embedding, the model's own blocks, norm and output head."""

import copy
import dataclasses
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from minitrain import torch_private
from minitrain.data.batch import documents_of
from minitrain.data.sharing import LAST_QUERY
from minitrain.errors import ConfigError
from minitrain.models.config import DecoderConfig
from minitrain.models.converter import Converter
from minitrain.models.passing import Passing
from minitrain.models.spec import ModelSpec
from minitrain.nn import Context, Embedding, MoE, OutputHead, Router, Routing
from minitrain.nn.cache import KVCache
from minitrain.nn.context import SequenceShard
from minitrain.nn.layers import widen_embeddings
from minitrain.nn.masks import Mask, SharedPromptMask, document_mask
from minitrain.nn.predictions import HeadRequest, Predictions


class Stage(NamedTuple):
    """A run of layers. The first stage also embeds, and the last ends in the output head."""

    layers: Sequence[int]
    first: bool = True
    last: bool = True


class Output(NamedTuple):
    hidden: Tensor
    """[B, S/cp/tp, D]: the stage's result. The last stage's has passed the final norm."""
    routing: dict[int, Routing]
    """The reports of the MoE layers, by layer number."""
    losses: dict[str, Tensor]
    """The sums of any other auxiliary losses, by name."""
    predictions: Predictions | None = None
    """From the last stage, if the head was given a request."""
    value: Tensor | None = None
    """[B, S, V]: the logits, from the last stage, if it was not."""
    passed: Mapping[str, Tensor] = {}
    """What blocks have passed on for those after this stage."""


class Addition(NamedTuple):
    """The same for all tensors that one converter has added to one part."""

    part: str
    converter: int
    """Its place in `Decoder.converters`."""
    takes_defaults: bool = False


class Body(nn.Module):
    """Holds what Hugging Face names `model.*`."""

    embed_tokens: nn.Module
    layers: nn.ModuleDict
    """A dict, so that layers keep their names when a pipeline rank drops the others."""
    norm: nn.Module


class Decoder(nn.Module):
    """Built on the meta device: it gets memory and values only once it has been sharded."""

    lm_head: OutputHead

    def __init__(self, spec: ModelSpec, config: DecoderConfig) -> None:
        super().__init__()
        self.spec, self.sequence_shard = spec, SequenceShard()
        self.custom_name: str | None = None
        """The `model.name` of a spec that is not built in."""
        self.source: str | None = None
        """The pretrained model that it was configured from."""
        self.source_config: Mapping[str, Any] = {}
        """The text model's table in that one's config.json."""
        self.converters: list[Converter] = []
        self.build(config)

    def build(self, config: DecoderConfig) -> None:
        """Build all parts anew, and apply the converters that it has."""
        self.config, spec = config, self.spec
        self.after_head: list[Callable[[Decoder, Output, Context], None]] = []
        """In training, each may add to the output's `losses` and `routing`."""
        self.extra_predictions = 0
        """How many times they run the embedding and the head."""
        self.extra_parts: list[str] = []
        """The added parts, for them to run. They are on the last pipeline stage."""
        self.extra_blocks: dict[int, int] = {}
        """The number of each that is a block, with that of the layer which it is like."""
        self.added: dict[str, Addition] = {}
        self.base_names: set[str] = set()
        """Parameters that stay as loaded: kept in the compute dtype, and not in checkpoints."""

        dim, vocab_size = config.hidden_size, config.vocab_size
        layers = range(config.num_hidden_layers)
        embedding = spec.embedding or (lambda _: Embedding(vocab_size, dim))
        self._builders: dict[str, Callable[[], nn.Module]] = {
            "model.embed_tokens": partial(embedding, config),
            **{f"model.layers.{number}": partial(spec.block, config, number) for number in layers},
            "model.norm": partial(spec.build_norm, config),
            "lm_head": partial(spec.head or (lambda _: OutputHead(dim, vocab_size)), config),
        }
        converters, self.converters, self.model = self.converters, [], Body()
        with torch.device("meta"):
            for name, build in self._builders.items():
                self._attach(name, build())
        arguments = inspect.signature(self.model.embed_tokens.forward).parameters
        self._embeds_positions = "positions" in arguments
        self.tie_weights()
        self.passing = Passing(self.blocks())
        for converter in converters:
            self.convert(converter)
        self._as_built = self._versions()

    def _attach(self, name: str, part: nn.Module) -> None:
        *path, last = name.split(".")
        parent: nn.Module = self
        for key in path:
            if not hasattr(parent, key):
                parent.add_module(key, nn.ModuleDict())
            parent = parent.get_submodule(key)
        parent.add_module(last, part)
        widen_embeddings(part)

    def _versions(self) -> dict[str, tuple[int, int]]:
        return {name: (id(t), torch_private.version_of(t)) for name, t in self.tensors().items()}

    def convert(self, converter: Converter) -> None:
        self._as_built = self._versions()
        converter.convert(self)
        if changed := sorted(
            {name for name, _ in self._versions().items() ^ self._as_built.items()}
        ):
            raise ConfigError(
                f"{type(converter).__name__}.convert() adds or changes {changed[0]}, whose initial "
                "values would be lost on the meta device. Do that in convert_part()."
            )
        for name in filter(self._builders.__contains__, dict(self.named_modules())):
            self._convert_part(name, converter, len(self.converters))
        if converter.tp_roles:
            roles = {**self.spec.tp_roles, **converter.tp_roles}
            self.spec = dataclasses.replace(self.spec, tp_roles=roles)
        if converter.plugin:  # it may have changed what blocks pass on
            self.passing = Passing(self.blocks())
        self.converters.append(converter)
        self.tie_weights()

    def _convert_part(self, name: str, converter: Converter, place: int) -> None:
        before = set((part := self.get_submodule(name)).state_dict())
        with torch.device("meta"):
            converter.convert_part(name, part)
        widen_embeddings(part)
        new = (f"{name}.{key}" for key in part.state_dict() if key not in before)
        self.added |= dict.fromkeys(new, Addition(name, place))

    def add_part(self, name: str, build: Callable[[], nn.Module], defaults: bool = False) -> None:
        """For a converter. With `defaults`, a `torch.empty` parameter is filled as a block's is."""
        if any(f"{name}.".startswith(f"{other}.") for other in self._builders):
            raise ConfigError(f"The model has {name}'s part already. Change it in convert_part().")
        with torch.device("meta"):
            self._attach(name, part := build())
        self._builders[name] = build
        self.extra_parts.append(name)
        keys = (f"{name}.{key}" for key in part.state_dict())
        self.added |= dict.fromkeys(keys, Addition(name, len(self.converters), defaults))
        for place, converter in enumerate(self.converters):
            self._convert_part(name, converter, place)
        self._as_built |= {k: x for k, x in self._versions().items() if k.startswith(f"{name}.")}

    def add_block(self, like: int) -> int:
        """Add a block of that layer's kind, numbered on from the model's own."""
        number = len(self.model.layers)
        self.extra_blocks[number] = like
        self.add_part(f"model.layers.{number}", partial(self.spec.block, self.config, like), True)
        self.passing = Passing(self.blocks())
        return number

    def kv_heads_in(self, number: int) -> int:
        return self.config.kv_heads_in(self.extra_blocks.get(number, number))

    def part_builders(self) -> dict[str, Callable[[], nn.Module]]:
        """What builds a fresh copy of each part, converted."""

        def build(name: str) -> nn.Module:
            part = self._builders[name]()
            for converter in self.converters:
                converter.convert_part(name, part)
            return part

        return {name: partial(build, name) for name in self._builders}

    def plain_copy(self, config: DecoderConfig) -> "Decoder":
        """A full model with the user's own code in it, and none of the built-in converters."""
        model = Decoder(self.spec, config)
        for converter in self.converters:
            if converter.plugin:
                model.convert(copy.copy(converter))
        return model

    def rebuilt(self) -> "Decoder":
        """A new one on the meta device, as this one was before it was sharded."""
        model = Decoder(self.spec, self.config)
        model.custom_name, model.source = self.custom_name, self.source
        model.source_config = self.source_config
        for converter in self.converters:
            model.convert(converter)
        return model

    @property
    def is_custom(self) -> bool:
        """Whether a user's own code may decide what it computes."""
        return bool(self.custom_name) or any(
            x.plugin and x.changes_outputs for x in self.converters
        )

    @property
    def ends_with_embedding(self) -> bool:
        """Whether the last pipeline stage needs the embedding too."""
        return self.config.tie_word_embeddings or self.extra_predictions > 0

    def tie_weights(self) -> None:
        if self.config.tie_word_embeddings and self.lm_head is not None:
            self.lm_head.weight = self.model.embed_tokens.weight  # type: ignore[assignment]

    def forward(
        self,
        batch: Tensor | Mapping[str, Any],
        stage: Stage | None = None,
        hidden: Tensor | None = None,
        head: HeadRequest | None = None,
        cache: KVCache | None = None,
        passed: Mapping[str, Tensor] | None = None,
    ) -> Output:
        """`batch` is a batch or just its token ids: on any mesh, full sequences [B, S]. A pipeline
        stage after the first starts from `hidden` and `passed`. With a `cache`, the batch holds
        only the new tokens."""
        batch = {"input_ids": batch} if isinstance(batch, Tensor) else batch
        stage, ids = stage or self._only_stage(), batch["input_ids"]
        in_order = torch.arange(ids.shape[1], device=ids.device)[None]
        positions = cache.positions(ids) if cache else batch.get("positions", in_order)
        x = self.embed(ids, positions) if hidden is None else hidden  # [B, S/cp/tp, D]
        context = self.context(positions, batch)
        routing, passed = {}, passed or {}
        with cache.in_use(ids.shape[1]) if cache else nullcontext():
            for number in stage.layers:
                x, report, passed = self.run_block(number, x, context, passed)
                if report is not None:
                    routing[number] = report
        if not stage.last:
            return Output(x, routing, {}, passed=passed)

        x = self.model.norm(x)
        if head is None:
            return Output(x, routing, {}, value=self.lm_head(x))
        output = Output(x, routing, {}, self.predict(x, batch, head), passed=passed)
        for extend in self.after_head if self.training else ():
            extend(self, output, context)
        return output

    def run_block(
        self, number: int, x: Tensor, context: Context, passed: Mapping[str, Tensor]
    ) -> tuple[Tensor, Routing | None, Mapping[str, Tensor]]:
        return self.passing.run(number, self.model.layers[str(number)], x, context, passed)

    def embed(self, ids: Tensor, positions: Tensor) -> Tensor:
        by_cp = self.sequence_shard.by_cp
        where = {"positions": by_cp(positions)} if self._embeds_positions else {}
        return self.model.embed_tokens(by_cp(ids), **where)

    def predict(self, hidden: Tensor, batch: Mapping[str, Any], head: HeadRequest) -> Predictions:
        keys = {"labels", *(key for extra in head.extras.values() for key in extra.inputs)}
        return self.lm_head(hidden, {k: self.sequence_shard.by_cp(batch[k]) for k in keys}, head)

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        modes = {module: module.training for module in self.modules()}
        self.eval()
        try:
            yield
        finally:
            for module, mode in modes.items():
                module.training = mode

    def context(self, positions: Tensor, batch: Mapping[str, Any]) -> Context:
        shard, documents = self.sequence_shard, documents_of(batch)
        mask: Mask | None = None
        if LAST_QUERY in batch:
            mask = SharedPromptMask(batch[LAST_QUERY], positions)
        elif documents is not None:
            mask = document_mask(documents)
        positions = shard.by_cp(positions).contiguous()
        cos, sin = self.config.rope_parameters.tables(positions, self.config.rotary_size)
        is_token = batch.get("is_token", torch.ones_like(batch["input_ids"], dtype=torch.bool))
        is_token = shard.by_tp(shard.by_cp(is_token)).contiguous()
        return Context(cos, sin, mask, is_token, positions, documents, batch, shard)

    def _only_stage(self) -> Stage:
        layers = range(self.config.num_hidden_layers)
        ends = self.model.embed_tokens, self.lm_head
        if None in ends or any(str(number) not in self.model.layers for number in layers):
            raise ConfigError(
                "With parallelism.pipeline_parallel_degree above 1, a rank holds only some layers, "
                "so its model cannot be called by itself. Use the trainer's forward_backward() or "
                "validate(), or load an export."
            )
        return Stage(layers)

    def blocks(self) -> Iterator[tuple[int, nn.Module]]:
        """This rank's blocks, each with its layer number."""
        return ((int(number), block) for number, block in self.model.layers.items())

    def added_modules(self) -> list[nn.Module]:
        """The added parts that are not blocks."""
        return [
            self.get_submodule(x) for x in self.extra_parts if not x.startswith("model.layers.")
        ]

    def routers(self) -> dict[int, Router]:
        """The routers of this rank's MoE layers, by layer number."""
        return {
            number: module
            for number, block in self.blocks()
            for module in block.modules()
            if isinstance(module, Router)
        }

    def trained_routers(self) -> dict[int, Router]:
        """Those whose bias may move. It stays if the router or the model's base is frozen."""
        return {
            number: router
            for number, router in self.routers().items()
            if not self.base_names and any(p.requires_grad for p in router.parameters())
        }

    def rebalance(self, loads: Mapping[int, Tensor], rate: float) -> None:
        """Move each router's bias by its layer's load."""
        for number, router in self.trained_routers().items():
            device = next(router.parameters()).device
            router.rebalance(loads[number].to(device, non_blocking=True), rate)

    def tensors(self) -> dict[str, Tensor]:
        """The parameters and stored buffers by name, a tied weight once."""
        stored = self.state_dict(keep_vars=True)
        named = dict(self.named_parameters()) | dict(self.named_buffers())
        return {name: tensor for name, tensor in named.items() if name in stored}

    def layer_flops(self, seq_len: int) -> list[int]:
        """Training FLOPs per token of each layer and then of the head, as torchtitan counts."""
        config, own = self.config, self.config.num_hidden_layers
        layers = [
            active_parameters(block)
            - looked_up_parameters(block)
            + config.attention_cost(self.extra_blocks.get(number, number), seq_len)
            for number, block in self.blocks()
        ]
        # The added parts run where the head does.
        head = (1 + self.extra_predictions) * self.lm_head.weight.numel() + sum(layers[own:])
        head += sum(map(count_parameters, self.added_modules()))
        return [6 * count for count in (*layers[:own], head)]


def layer_of(name: str) -> str:
    """`model.layers.3` for any parameter of that block, and `lm_head` for `lm_head.weight`."""
    return ".".join(name.split(".")[:-1][:3])


def count_parameters(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def looked_up_parameters(module: nn.Module) -> int:
    """Those of its embeddings, which take no multiplications."""
    return sum(count_parameters(m) for m in module.modules() if isinstance(m, nn.Embedding))


def active_parameters(module: nn.Module) -> int:
    """The parameters that one token meets."""
    idle = sum(
        count_parameters(moe.experts) * (moe.gate.n_experts - moe.gate.top_k) // moe.gate.n_experts
        for moe in module.modules()
        if isinstance(moe, MoE)
    )
    return count_parameters(module) - idle
