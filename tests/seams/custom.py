"""Layers as a researcher might write them, each with a computation of its own."""

import dataclasses

import torch
import torch.nn.functional as F
from torch import nn

from minitrain.models import Role, deepseek_v3
from minitrain.nn import (
    CausalAttention,
    Experts,
    FeedForward,
    Linear,
    OutputHead,
    Router,
    TokenMixer,
)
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


def _moe(change):
    def block(config, number):
        built = deepseek_v3.build_block(config, number)
        if hasattr(built.mlp, "experts"):
            change(built.mlp)
        return built

    return dataclasses.replace(deepseek_v3.SPEC, block=block)


def _between(path, function):
    """Changes what a COLUMN layer gives, from outside it."""

    def change(block, _):
        parent, _, name = path.rpartition(".")
        module = block.get_submodule(parent)
        getattr(module, name).register_forward_hook(lambda *io: function(io[2]))

    return llama(change)


class _CodedExperts(Experts):
    def forward(self, rows, counts):
        return super().forward(rows + self.code(torch.repeat_interleave(counts.long())), counts)


def _code_in_a_child(moe):
    moe.experts.__class__, moe.experts.code = _CodedExperts, nn.Embedding(8, 32)


class _SoftmaxExperts(Experts):
    def activation(self, x):
        return x.softmax(-1)


class _CenteredRouter(Router):
    def scores(self, x):
        return super().scores(x - x.mean(0))


class _ShiftingNorm(nn.RMSNorm):
    def forward(self, x):
        return super().forward(x + F.pad(x, (0, 0, 1, -1)))


def _shift_in_later_layers(block, number):
    block.mix = 0.5 * number
    block.register_forward_pre_hook(lambda m, a: (a[0] + m.mix * F.pad(a[0], (0, 0, 1, -1)), a[1]))


class _Projected(FeedForward):
    def __init__(self):
        super().__init__(32, 45)
        self.register_buffer("signs", torch.empty(32))

    def reset_buffers(self):
        self.signs.normal_()

    def reset_parameters(self):
        nn.init.zeros_(self.down_proj.weight)


FUSED_HALVES = _between("mlp.up_proj", lambda y: y.roll(y.shape[-1] // 2, -1))
NORM_OVER_HEADS = _between("self_attn.q_proj", lambda y: F.rms_norm(y, y.shape[-1:]))
NUMBERED_HEADS = _between("self_attn.v_proj", lambda y: y * torch.arange(y.shape[-1]).to(y))
CODE_IN_A_CHILD = _moe(_code_in_a_child)
SOFTMAX_EXPERTS = _moe(lambda moe: setattr(moe.experts, "__class__", _SoftmaxExperts))
CENTERED_ROUTER = _moe(lambda moe: setattr(moe.gate, "__class__", _CenteredRouter))
SHIFTING_NORM = dataclasses.replace(llama(), norm=lambda config: _ShiftingNorm(config.hidden_size))
SHIFTS_LATER = llama(_shift_in_later_layers)
UNSET_BUFFER = _moe(lambda moe: moe.gate.register_buffer("count", torch.ones(8, dtype=torch.int64)))
UNKNOWN_SCORES = _moe(lambda _: Router(32, 8, 2, score_func="Softmax"))
BIASED_ROUTER = _moe(lambda moe: moe.gate.e_score_correction_bias.fill_(0.25))
PROJECTED = llama(lambda block, _: setattr(block, "mlp", _Projected()))
PLAIN_TENSOR = llama(lambda block, _: setattr(block, "gain", torch.ones(())))
