"""The decoder that every model shares: embedding, the model's own blocks, norm and output head."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from minitrain.models.config import DecoderConfig
from minitrain.models.spec import ModelSpec
from minitrain.nn import Context, MoE, Router, Routing
from minitrain.nn.attention import document_mask
from minitrain.nn.lm_head import OutputHead


class Stage(NamedTuple):
    """A run of layers. The first stage also embeds, and the last ends in the output head."""

    layers: range
    first: bool = True
    last: bool = True


class Output(NamedTuple):
    value: Tensor
    """The summed loss, or the logits if there were no labels, or a stage's hidden states."""
    routing: dict[int, Routing]
    """The reports of the MoE layers, by layer number."""


class Body(nn.Module):
    """Holds what Hugging Face names `model.*`."""

    def __init__(self, spec: ModelSpec, config: DecoderConfig) -> None:
        super().__init__()
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size)
        # A dict, so that layers keep their names when a pipeline rank drops the others.
        self.layers = nn.ModuleDict(
            {str(number): spec.block(config, number) for number in range(config.num_hidden_layers)}
        )
        self.norm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)


class Decoder(nn.Module):
    """Built on the meta device: it gets memory and values only once it has been sharded."""

    def __init__(self, spec: ModelSpec, config: DecoderConfig) -> None:
        super().__init__()
        self.spec, self.config = spec, config
        with torch.device("meta"):
            self.model = Body(spec, config)
            self.lm_head = OutputHead(config.hidden_size, config.vocab_size)
        self.tie_weights()

    def tie_weights(self) -> None:
        if self.config.tie_word_embeddings:
            self.lm_head.weight = self.model.embed_tokens.weight

    def forward(
        self,
        x: Tensor,
        labels: Tensor | None = None,
        positions: Tensor | None = None,
        documents: Tensor | None = None,
        is_token: Tensor | None = None,
        stage: Stage | None = None,
    ) -> Output:
        """`x` is token ids [rows, tokens], or the hidden states of the stage before."""
        stage = stage or Stage(range(self.config.num_hidden_layers))
        if positions is None:
            positions = torch.arange(x.shape[1], device=x.device)[None]
        if stage.first:
            x = self.model.embed_tokens(x)
        context = Context(
            *self.config.rope_parameters.tables(positions, self.config.rotary_size),
            mask=None if documents is None else document_mask(documents, x.dtype),
            is_token=x.new_ones(x.shape[:2], dtype=torch.bool) if is_token is None else is_token,
        )
        routing = {}
        for number in stage.layers:
            x, report = self.model.layers[str(number)](x, context)
            if report is not None:
                routing[number] = report
        return Output(self.lm_head(self.model.norm(x), labels) if stage.last else x, routing)

    def routers(self) -> dict[int, Router]:
        """The routers of this rank's MoE layers, by layer number."""
        return {
            int(number): module
            for number, block in self.model.layers.items()
            for module in block.modules()
            if isinstance(module, Router)
        }

    def tensors(self) -> dict[str, Tensor]:
        """The parameters and stored buffers by name, a tied weight once."""
        stored = self.state_dict(keep_vars=True)
        named = dict(self.named_parameters()) | dict(self.named_buffers())
        return {name: tensor for name, tensor in named.items() if name in stored}

    def layer_flops(self, seq_len: int) -> list[int]:
        """Training FLOPs per token of each layer and then of the head, as torchtitan counts."""
        attention = self.config.attention_size * seq_len
        layers = [active_parameters(block) + attention for block in self.model.layers.values()]
        return [6 * count for count in (*layers, self.lm_head.weight.numel())]


def layer_of(name: str) -> str:
    """`model.layers.3` for any parameter of that block, and `lm_head` for `lm_head.weight`."""
    return ".".join(name.split(".")[:-1][:3])


def count_parameters(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def active_parameters(module: nn.Module) -> int:
    """The parameters that one token meets."""
    idle = sum(
        count_parameters(moe.experts) * (moe.gate.n_experts - moe.gate.top_k) // moe.gate.n_experts
        for moe in module.modules()
        if isinstance(moe, MoE)
    )
    return count_parameters(module) - idle
