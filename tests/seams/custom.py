"""Layers as a researcher might write them, each with a computation of its own."""

import dataclasses

import torch
import torch.nn.functional as F
from torch import nn

from minitrain.models import Role, deepseek_v3
from minitrain.nn import CausalAttention, Experts, Linear, OutputHead, Router, TokenMixer
from minitrain.nn import grouped_linear as grouped
from tests.plugins import llama


class UnitLinear(Linear):
    """Any cut of its weight would change the norm."""

    def forward(self, x):
        return F.linear(x, 5 * self.weight / self.weight.norm()).tanh()


class NormedExperts(Experts):
    def forward(self, rows, counts):
        hidden = F.gelu(grouped(rows, self.up_proj, counts)) + grouped(rows, self.gate_proj, counts)
        return grouped(F.rms_norm(hidden, hidden.shape[-1:]), self.down_proj, counts)


class SharpRouter(Router):
    def scores(self, x):
        return super().scores(3 * x) ** 2


class TalkingAttention(CausalAttention):
    def __init__(self, scale, heads):
        super().__init__(scale)
        self.blend = nn.Parameter(torch.eye(heads) + 0.25)

    def forward(self, q, k, v, mask=None):
        return torch.einsum("bshd,gh->bsgd", super().forward(q.tanh(), k, v, mask), self.blend)


class PlacedEmbedding(nn.Embedding):
    def forward(self, ids, positions):
        return 3 * super().forward(ids) + 0.1 * positions[..., None].cos()


class CappedHead(OutputHead):
    def logits(self, hidden):
        return 2 * (super().logits(hidden) / 2).tanh()


def _subclassed(config, number):
    block, dim = deepseek_v3.build_block(config, number), config.hidden_size
    attention = block.self_attn
    attention.attend = TalkingAttention(attention.attend.scale, config.num_attention_heads)
    attention.kv_b_proj.__class__ = UnitLinear
    if hasattr(block.mlp, "experts"):
        block.mlp.gate.__class__, block.mlp.experts.__class__ = SharpRouter, NormedExperts
    else:
        block.mlp.down_proj.__class__ = UnitLinear
    nn.init.constant_(block.input_layernorm.weight, 0.7)
    nn.init.normal_(attention.o_proj.weight, std=dim**-0.5 / 4)
    nn.init.orthogonal_(attention.kv_b_proj.weight)
    return block


SUBCLASSED = dataclasses.replace(
    deepseek_v3.SPEC,
    block=_subclassed,
    embedding=lambda config: PlacedEmbedding(config.vocab_size, config.hidden_size),
    norm=lambda config: nn.LayerNorm(config.hidden_size),
    head=lambda config: CappedHead(config.hidden_size, config.vocab_size, bias=True),
)


class RunningMean(TokenMixer):
    head_dims = {"gain": 0}  # noqa: RUF012

    def __init__(self, heads):
        super().__init__()
        self.gain = nn.Parameter(torch.linspace(0.5, 2, heads))

    def forward(self, x, documents=None):
        sees = torch.ones(x.shape[1], x.shape[1]).tril()[None]
        if documents is not None:
            sees = sees * (documents[:, :, None] == documents[:, None])
        means = torch.einsum(
            "bqk,bkhd->bqhd", (sees / sees.sum(-1, True)).expand(len(x), -1, -1), x
        )
        return means * self.gain[:, None]


def _reads_the_batch(block, _):
    attention, block.self_attn.mean = block.self_attn, RunningMean(4)

    def attend(x, context):
        q = attention.q_proj(x * context.per_token("gain", x)[..., None]).unflatten(-1, (-1, 8))
        k, v = (f(x).unflatten(-1, (-1, 8)) for f in (attention.k_proj, attention.v_proj))
        q = attention.mean(q, context.documents)
        return attention.o_proj(attention.attend(q, k, v, context.mask).flatten(-2))

    def scale(_block, args):
        x, context = args
        return x * context.per_token("gain", x)[..., None], context

    attention.forward = attend
    block.register_forward_pre_hook(scale)


READS_THE_BATCH = llama(_reads_the_batch)


class _OwnAttention(nn.Module):
    def __init__(self, is_causal=True):
        super().__init__()
        self.is_causal = is_causal

    def forward(self, q, k, v, _mask):
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        out = F.scaled_dot_product_attention(q, k, v, is_causal=self.is_causal, enable_gqa=True)
        return out.transpose(1, 2)


def _shift_tokens(block, _):
    block.register_forward_pre_hook(lambda _, a: (a[0] + F.pad(a[0], (0, 0, 1, -1)), a[1]))


def _norm_after_the_sum(block, _):
    block.mlp.down_proj.register_forward_hook(lambda *io: io[2].tanh())


class _Forgetful(CausalAttention):
    def decode(self, cache, *inputs):
        return super().decode({}, *inputs)


def _silent_about_routing(config, number):
    block = deepseek_v3.build_block(config, number)
    block.register_forward_hook(lambda *io: (io[2][0], None))
    return block


OWN_ATTENTION = llama(lambda block, _: setattr(block.self_attn, "attend", _OwnAttention()))
SEES_AHEAD = llama(lambda block, _: setattr(block.self_attn, "attend", _OwnAttention(False)))
FORGETS = llama(lambda block, _: setattr(block.self_attn, "attend", _Forgetful(0.3)))
SHIFTS_TOKENS = llama(_shift_tokens)
NOT_A_SUM = llama(_norm_after_the_sum)
NO_ROUTING = dataclasses.replace(deepseek_v3.SPEC, block=_silent_about_routing)
LINEAR_HEAD = dataclasses.replace(llama(), head=lambda c: nn.Linear(c.hidden_size, c.vocab_size))
WITH_A_GATE = llama(
    lambda block, _: block.mlp.register_parameter("gate", nn.Parameter(torch.full([3], 0.5))),
    roles={"mlp": Role.REPLICATED},
)
