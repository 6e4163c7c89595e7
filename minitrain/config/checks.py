"""Rules that span several keys and need neither files nor a world size."""

from minitrain.config.conditions import idle_keys
from minitrain.config.tables import METHODS, Config
from minitrain.errors import ConfigError


def check_across_keys(config: Config) -> None:
    parallelism, validation = config.parallelism, config.validation

    seq_len = config.training.seq_len
    parts = parallelism.tensor_parallel_degree * parallelism.context_parallel_degree
    if seq_len % parts:
        below = seq_len - seq_len % parts
        raise ConfigError(
            f"training.seq_len = {seq_len} is not a multiple of {parts}, which is "
            "parallelism.tensor_parallel_degree times parallelism.context_parallel_degree. "
            f"Use {f'{below} or ' if below else ''}{below + parts}."
        )

    if parallelism.data_parallel_replicate_degree == parallelism.data_parallel_shard_degree == -1:
        raise ConfigError(
            "parallelism.data_parallel_replicate_degree and .data_parallel_shard_degree are both "
            "-1. Set the second to the ranks that share one replica, such as a host's."
        )

    option = config.activation_checkpoint.selective_ac_option
    if option != "op" and not (option.isdecimal() and int(option) > 0):
        raise ConfigError(
            f'activation_checkpoint.selective_ac_option = "{option}" must be "op", '
            'or a number such as "2" for every second layer.'
        )

    if validation.enable and validation.dataset and validation.fraction:
        raise ConfigError(
            "Validation needs exactly one of validation.dataset and validation.fraction."
        )

    for idle in idle_keys(config):
        if not idle.harmless:
            raise ConfigError(idle.message)

    names = [source.name for source in config.data.sources if source.name]
    if twice := [name for name in names if names.count(name) > 1]:
        raise ConfigError(f'Two of data.sources have name = "{twice[0]}". Give each its own.')

    for method in METHODS:
        method.check(config)
