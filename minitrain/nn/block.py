"""The pre-norm transformer block."""

from collections.abc import Callable

from torch import Tensor, nn

from minitrain.nn.context import Context
from minitrain.nn.moe import MoE, Routing


class Block(nn.Module):
    attention_name = "self_attn"

    def __init__(
        self,
        attention: nn.Module,
        mlp: nn.Module,
        dim: int,
        eps: float,
        norm: Callable[[int, float], nn.Module] = nn.RMSNorm,
    ) -> None:
        super().__init__()
        # Declared in the order of use, which is how a NaN is traced to its source.
        self.input_layernorm = norm(dim, eps)
        self.add_module(self.attention_name, attention)
        self.post_attention_layernorm = norm(dim, eps)
        self.mlp = mlp

    def forward(self, x: Tensor, context: Context) -> tuple[Tensor, Routing | None]:
        """`x` is [B, S, D]. An MoE layer also reports its routing."""
        x = x + getattr(self, self.attention_name)(self.input_layernorm(x), context)
        normed = self.post_attention_layernorm(x)
        if isinstance(self.mlp, MoE):
            update, routing = self.mlp(normed, context.is_token)
            return x + update, routing
        return x + self.mlp(normed), None
