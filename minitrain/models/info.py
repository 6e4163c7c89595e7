"""What every rank knows of the full model, taken before it is sharded."""

import json
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from minitrain.models.config import DecoderConfig
from minitrain.models.converter import Converter
from minitrain.models.decoder import Addition, Decoder, active_parameters, count_parameters
from minitrain.models.spec import ModelSpec
from minitrain.nn.layers import declared
from minitrain.nn.mixer import mixers_of
from minitrain.runtime.config_json import CUSTOM_CONVERTERS, CUSTOM_NAME


@dataclass(frozen=True)
class ModelInfo:
    spec: ModelSpec
    config: DecoderConfig
    hf_config: dict[str, Any]
    parameters: dict[str, Tensor]
    """On the meta device, in the order of use."""
    tensors: dict[str, Tensor]
    """The parameters and the stored buffers."""
    experts: dict[int, int]
    """The number of experts in each MoE layer."""
    n_parameters: int
    n_active_parameters: int
    flops_per_token: int
    source: str | None
    """`model.from_pretrained`."""
    converters: list[Converter]
    added: dict[str, Addition]
    base_names: set[str]
    linear_weights: frozenset[str]
    shares_prompts: bool
    """Whether a mask can let several answers see one prompt. A recurrence takes none."""

    @classmethod
    def of(cls, model: Decoder, seq_len: int, source: str | None = None) -> "ModelInfo":
        def stand_ins(tensors: dict[str, Any]) -> dict[str, Tensor]:
            return {name: t.detach().requires_grad_(t.requires_grad) for name, t in tensors.items()}

        longest = max(model.config.max_position_embeddings, seq_len)
        return cls(
            spec=model.spec,
            config=model.config,
            hf_config=hf_config(model) | {"max_position_embeddings": longest},
            parameters=stand_ins(dict(model.named_parameters())),
            tensors=stand_ins(model.tensors()),
            experts={layer: router.n_experts for layer, router in model.routers().items()},
            n_parameters=count_parameters(model),
            n_active_parameters=active_parameters(model),
            flops_per_token=sum(model.layer_flops(seq_len)),
            source=source,
            converters=model.converters,
            added=model.added,
            base_names=model.base_names,
            linear_weights=frozenset(
                f"{path}.weight" for path, m in model.named_modules() if isinstance(m, nn.Linear)
            ),
            shares_prompts=all(declared(m, "shares_prompts") for m in mixers_of(model).values()),
        )


def hf_config(model: Decoder) -> dict[str, Any]:
    """The model's config.json."""
    table: dict[str, Any] = {"model_type": model.spec.hf_model_type}
    table |= {"architectures": [model.spec.hf_architecture]} | model.config.to_hf()
    if model.custom_name:
        table[CUSTOM_NAME] = model.custom_name
    adding = {addition.converter for addition in model.added.values()}
    for place, converter in enumerate(model.converters):
        table |= converter.hf_config()
        if converter.plugin and (converter.changes_outputs or place in adding):
            table.setdefault(CUSTOM_CONVERTERS, []).append(converter.plugin)
    return json.loads(json.dumps(table))  # as it will be read back
