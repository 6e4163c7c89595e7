"""`minitrain topk`: run a teacher over a run's data once, and store each token's top K."""

import sys

from minitrain.config import load_config
from minitrain.errors import ConfigError
from minitrain.plugins import import_folder
from minitrain.tools.train import start_ranks
from minitrain.train import run_rank

USAGE = """\
usage: minitrain topk --config FILE [--section.key VALUE ...]

Runs distill.teacher over the training and validation data, on the config's mesh, and stores its
distill.top_k likeliest tokens for each label in distill.top_k_folder. `minitrain train` with the
same config then needs no teacher. The config and its overrides are those of `minitrain train`."""


def main(arguments: list[str]) -> None:
    if {"-h", "--help"} & set(arguments):
        return print(USAGE)
    config = load_config(arguments)
    store = import_folder("methods/distill", "top_k", "minitrain topk")
    if not (config.distill.teacher and config.distill.top_k_folder):
        raise ConfigError("Set distill.teacher, and distill.top_k_folder for what is stored.")
    store.require_new(config)
    start_ranks("minitrain.tools.topk", arguments, config)


if __name__ == "__main__":
    run_rank(import_folder("methods/distill", "store", "minitrain topk").store_top_k, sys.argv[1:])
