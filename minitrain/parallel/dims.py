"""The degrees of parallelism, and whether they fit the world and the model."""

import dataclasses
import math
from dataclasses import dataclass

from minitrain.config.schema import ParallelismConfig
from minitrain.errors import ConfigError, listed
from minitrain.models import Decoder
from minitrain.runtime.limits import MOST_RANKS

KEYS = {
    "pp": "pipeline_parallel_degree",
    "replicate": "data_parallel_replicate_degree",
    "shard": "data_parallel_shard_degree",
    "cp": "context_parallel_degree",
    "tp": "tensor_parallel_degree",
    "ep": "expert_parallel_degree",
    "etp": "expert_tensor_parallel_degree",
}


@dataclass(frozen=True)
class ParallelDims:
    """Ranks are laid out as (pp, replicate, shard, cp, tp). EP and ETP reuse the last three."""

    pp: int = 1
    replicate: int = 1
    shard: int = 1
    cp: int = 1
    tp: int = 1
    ep: int = 1
    etp: int = 1

    @classmethod
    def smallest(cls, settings: ParallelismConfig) -> "ParallelDims":
        """The layout with the fewest ranks that has the configured degrees."""
        dims = cls(**{axis: getattr(settings, key) for axis, key in KEYS.items()})
        asked, experts = dims, dims.ep * dims.etp
        dims = dataclasses.replace(dims, replicate=max(dims.replicate, 1))
        if dims.shard < 0:
            dims = dataclasses.replace(dims, shard=experts // math.gcd(experts, dims.cp * dims.tp))
        if dims.world_size > MOST_RANKS:
            degrees = listed(asked.setting(axis) for axis in KEYS if getattr(asked, axis) > 1)
            raise ConfigError(f"{degrees} would need more ranks than the limit of {MOST_RANKS:,}.")
        return dims

    @classmethod
    def of(cls, settings: ParallelismConfig, world_size: int) -> "ParallelDims":
        check_world_size(world_size)
        dims = cls.smallest(settings)
        free = "replicate" if settings.data_parallel_replicate_degree < 0 else "shard"
        fixed, unit = getattr(settings, KEYS[free]) > 0, dims.world_size
        if world_size % unit or (fixed and world_size != unit):
            asked = [f"parallelism.{key} = {getattr(settings, key)}" for key in KEYS.values()]
            asked = [text for text in asked if not text.endswith((" 1", " -1"))] or asked[2:3]
            sizes = f"{unit}" if fixed else f"{unit}, {2 * unit}, {3 * unit}, ..."
            advice = ""
            if not fixed and len(asked) == 1:
                advice = f" or use a degree of {listed(divisors(world_size), 'or', 12)}"
            raise ConfigError(
                f"{listed(asked)} cannot run on a world size of {world_size}. "
                f"Start {sizes} rank(s) (NGPU){advice}."
            )
        dims = dataclasses.replace(dims, **{free: getattr(dims, free) * world_size // unit})
        if (ranks := dims.fsdp * dims.tp) % (dims.ep * dims.etp):
            raise ConfigError(
                f"{dims.setting('ep')} times {dims.setting('etp')} does not divide the {ranks} "
                f"ranks of shard x cp x tp. Use a product of {listed(divisors(ranks), 'or')}."
            )
        return dims

    @property
    def world_size(self) -> int:
        return self.pp * self.replicate * self.shard * self.cp * self.tp

    @property
    def dp(self) -> int:
        """The ranks that get different sequences."""
        return self.replicate * self.shard

    @property
    def fsdp(self) -> int:
        return self.shard * self.cp

    @property
    def efsdp(self) -> int:
        """FSDP's degree for experts: the ranks that EP and ETP leave over."""
        return self.fsdp * self.tp // (self.ep * self.etp)

    def setting(self, axis: str) -> str:
        return f"parallelism.{KEYS[axis]} = {getattr(self, axis)}"

    def describe(self) -> str:
        used = [f"{axis}={degree}" for axis, degree in vars(self).items() if degree > 1]
        return " ".join(used) or "one process"

    def check_model(self, model: Decoder) -> None:
        config = model.config
        self._require_divides("tp", config.num_attention_heads, "the model's {} attention heads")
        for number in (n for n, x in model.blocks() if not model.spec.can_copy_kv_heads(x)):
            self._require_divides("tp", model.kv_heads_in(number), "the model's {} key-value heads")
        heads = "the model's {} attention heads" + (" per TP rank" if self.tp > 1 else "")
        self._require_divides("cp", config.num_attention_heads // self.tp, heads)
        routers = model.routers().values()
        for router in routers:
            self._require_divides("ep", router.n_experts, "the model's {} experts")
        for axis in ("ep", "etp"):
            if getattr(self, axis) > 1 and not routers:
                raise ConfigError(f"{self.setting(axis)} needs a model with experts. Use 1.")

    def _require_divides(self, axis: str, count: int, what: str) -> None:
        if count % getattr(self, axis):
            raise ConfigError(
                f"{self.setting(axis)} does not divide {what.format(count)}.\n"
                f"Use {listed(divisors(count), 'or', 16)}."
            )


def check_world_size(ranks: int) -> None:
    if ranks > MOST_RANKS:
        raise ConfigError(
            f"A world size of {ranks:,} is past the limit of {MOST_RANKS:,} ranks. "
            "Lower --world-size, or NGPU times NNODES."
        )


def divisors(number: int) -> list[int]:
    small = [divisor for divisor in range(1, math.isqrt(number) + 1) if number % divisor == 0]
    return sorted({*small, *(number // divisor for divisor in small)})
