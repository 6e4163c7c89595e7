"""Draw tokens from a whole model in one process."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from minitrain.models.decoder import Decoder
from minitrain.nn import CausalAttention


@torch.no_grad()
def sample(
    model: Decoder, prompt: list[int], vocab_size: int, temperature: float, top_p: float, seed: int
) -> Iterator[int]:
    """An endless stream of ids below `vocab_size`."""
    device = model.lm_head.weight.device
    generator = torch.Generator().manual_seed(seed)
    cores = [module for module in model.modules() if isinstance(module, CausalAttention)]
    caches: list[list[Tensor]] = [[] for _ in cores]
    for core, cache in zip(cores, caches):
        core.forward = partial(_attend_with_cache, cache, core.forward, core.scale)  # type: ignore[method-assign]
    limit = model.config.max_position_embeddings
    ids, cached = prompt[-limit:], 0
    try:
        while True:
            positions = torch.arange(cached, len(ids), device=device)
            output = model(torch.tensor([ids[cached:]], device=device), positions=positions[None])
            cached = len(ids)
            ids.append(pick(output.value[0, -1, :vocab_size].cpu(), temperature, top_p, generator))
            yield ids[-1]
            if len(ids) > limit:  # the model has never seen so far: go on from the later half
                ids, cached = ids[-(limit // 2 or 1) :], 0
                for cache in caches:
                    cache.clear()
    finally:
        for core in cores:
            del core.forward


def pick(logits: Tensor, temperature: float, top_p: float, generator: torch.Generator) -> int:
    if temperature == 0:
        return int(logits.argmax())
    probs, ids = (logits.double() / temperature).softmax(-1).sort(descending=True)
    probs[probs.cumsum(0) - probs >= top_p] = 0
    return int(ids[torch.multinomial(probs, 1, generator=generator)])


def _attend_with_cache(
    cache: list[Tensor],
    attend: Callable,
    scale: float,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    _mask: None,
) -> Tensor:
    if not cache:
        cache += [k, v]
        return attend(q, k, v)
    cache[:] = [torch.cat(pair, dim=1) for pair in zip(cache, (k, v))]
    q, k, v = (x.transpose(1, 2) for x in (q, *cache))
    return F.scaled_dot_product_attention(q, k, v, scale=scale, enable_gqa=True).transpose(1, 2)
