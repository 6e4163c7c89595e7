"""The `[rollout]` table, for objectives that train on the model's own completions."""

from dataclasses import dataclass
from typing import Annotated, Any

from minitrain.config.conditions import When, key
from minitrain.config.methods import Method, Trial
from minitrain.config.schema import Config, Count, Natural, Rate
from minitrain.config.values import Bound
from minitrain.errors import ConfigError

SAMPLING = When(
    'unless the objective samples, as "grpo" does, and "distill" with distill.on_policy',
    lambda config: _samples(config),
)
NEVER = When(
    "but harm: the trained distribution would not be the sampled one. Remove it", lambda _: False
)


@dataclass(frozen=True)
class Rollout:
    num_generations: Annotated[int, Bound("from 1 to 4096", lambda n: 1 <= n <= 4096)] = key(
        8, SAMPLING
    )
    """Completions of each prompt. Together they are one sequence of the batch."""
    max_completion_length: Count = key(512, SAMPLING)
    """The most tokens of one. With its prompt, it must fit `training.seq_len`."""
    temperature: Rate = key(1.0, SAMPLING)
    """The sampling temperature. GRPO also divides the policy's and the reference's logits by it. 0
    is greedy, for `minitrain evaluate` alone."""
    top_p: float = key(1.0, NEVER)
    """Only 1 is accepted."""
    top_k: int = key(0, NEVER)
    """Only 0 is accepted."""
    stop_token_ids: tuple[Natural, ...] = key((), SAMPLING)
    """Tokens that end a completion, besides the tokenizer's and the chat template's."""
    batch_size: Count = key(
        64,
        SAMPLING,
        When(
            "in an exact run, which decodes a group at a time",
            lambda c: not c.training.is_bitwise,
            harmless=True,
        ),
    )
    """The most completions that a rank decodes at once. A prompt's are never split."""


def _samples(config: Config) -> bool:
    name = config.objective.name
    is_on_policy = name == "distill" and hasattr(config, "distill") and config.distill.on_policy
    return name == "grpo" or is_on_policy or ":" in name


def check_sampling(config: Config) -> None:
    rollout, seq_len = config.rollout, config.training.seq_len
    if rollout.max_completion_length >= seq_len:
        raise ConfigError(
            f"rollout.max_completion_length = {rollout.max_completion_length} leaves no room for "
            f"a prompt in training.seq_len = {seq_len}. Lower the one, or raise the other."
        )
    if not rollout.temperature and rollout.num_generations > 1:
        raise ConfigError(
            f"At rollout.temperature = 0, all {rollout.num_generations} completions would be the "
            "same. Raise it or, to evaluate greedily, set rollout.num_generations = 1."
        )
    if config.data.packing != "in_order":
        raise ConfigError(
            f'data.packing = "{config.data.packing}" does nothing with prompts. Remove it.'
        )
    if weight := getattr(config.objective, "mtp_weight", 0):
        raise ConfigError(
            f"objective.mtp_weight = {weight} would teach every completion, good or bad. "
            "Set it to 0."
        )


def seams(config: Config) -> list[object]:
    if not _samples(config):
        return []
    from minitrain.methods.rollouts.log import RolloutLog
    from minitrain.training.objective import objective_class

    if not objective_class(config).generates:
        if config.rollout != Rollout():
            raise ConfigError(f"[rollout] does nothing {SAMPLING.text}.")
        return []
    if not config.rollout.temperature:
        raise ConfigError("rollout.temperature = 0 is only for `minitrain evaluate`. Raise it.")
    return [RolloutLog()]


def summary(config: Config) -> list[str]:
    if not _samples(config) or ":" in config.objective.name:
        return []
    rollout = config.rollout
    return [
        f"a sequence is one prompt's {rollout.num_generations} completion(s) of up to "
        f"{rollout.max_completion_length} tokens, at temperature {rollout.temperature:g}"
    ]


def trial(config: Config, small: Trial) -> dict[str, Any]:
    from minitrain.training.objective import objective_class

    if not objective_class(config).generates:
        return {}
    return {
        "rollout.num_generations": min(config.rollout.num_generations, 3),
        "rollout.max_completion_length": min(max(small.seq_len // 4, 1), 8),
        "rollout.stop_token_ids": list(range(0, small.vocab_size, 5)),  # for uneven lengths
    }


METHOD = Method(
    keys={"rollout": Rollout},
    seams=seams,
    summary=summary,
    evaluated=("rollout.",),
    trains=("rollout.num_", "rollout.max_", "rollout.temperature", "rollout.stop_"),
    trial=trial,
)
