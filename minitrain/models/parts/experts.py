"""What MoE families share: the names of routed experts, and the check of group-limited routing."""

from typing import Any

from minitrain.errors import ConfigError

ONE_TENSOR_PER_EXPERT = {
    f"experts.{name}": f"experts.{{}}.{name}.weight"
    for name in ("gate_proj", "up_proj", "down_proj")
}
"""For `ModelSpec.hf_names`. A folder with fused `gate_up_proj` and `down_proj` is read too."""


def check_groups(config: Any, groups: int, top_groups: int, smallest: int) -> None:
    """A group must have `smallest` experts, since it is scored by that many."""
    if groups > 1:
        config.require_multiple("n_routed_experts", "n_group")
    size, chosen = config.n_routed_experts // groups, config.num_experts_per_tok
    if size < smallest or top_groups > groups or chosen > size * top_groups:
        raise ConfigError(
            f"The model cannot choose num_experts_per_tok = {chosen} experts from topk_group = "
            f"{top_groups} of n_group = {groups} groups of {size}. The groups must hold enough "
            f"experts, and {smallest} or more each."
        )
