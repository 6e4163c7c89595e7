"""What a rank needs to generate: a full copy of the model, and a KV cache."""

import math

from minitrain.checkpoint.overlay import packed_tensors
from minitrain.tools.plan.parts import Layout, ModelParts


def copy_bytes(parts: ModelParts, layout: Layout) -> int:
    """0 where the weights themselves serve: unsharded, and in the compute dtype."""
    dims, size = layout.dims, parts.dtype.itemsize
    held = {**parts.info.parameters, **packed_tensors(parts.info)}.values()
    copied = (x for x in held if dims.world_size > dims.replicate or x.itemsize > size)
    return sum(x.numel() * min(x.itemsize, size) for x in copied)


def cache_bytes(parts: ModelParts, layout: Layout) -> int:
    """As if each layer kept the keys and values of every token."""
    config, rollout = parts.model.config, layout.config.rollout
    groups = math.ceil(layout.batch.global_batch_size / layout.dims.world_size)
    groups = min(
        groups, 1 if parts.exact else max(rollout.batch_size // rollout.num_generations, 1)
    )
    # A layer's attention costs twice its query heads' size for each key.
    sizes = (
        config.attention_cost(n, 1) * config.kv_heads_in(n) // config.num_attention_heads
        for n in range(config.num_hidden_layers)
    )
    per_token = sum(sizes)
    return groups * parts.width * per_token * parts.dtype.itemsize
