"""`minitrain preview`: print the sequences of a run, and which of their tokens are trained."""

import argparse
import json

from minitrain.config import load_config
from minitrain.data.batch import count_labels
from minitrain.errors import ConfigError
from minitrain.ingest import preview
from minitrain.tools.arguments import count
from minitrain.tools.prepare import load_without_model


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="minitrain preview",
        usage="%(prog)s [--config FILE] [--section.key value ...] [--count N] [--validation]",
        description="Print a run's first sequences as the model gets them, a document to a line. "
        f"The tokens between {preview.OPEN} and {preview.CLOSE} are trained.",
        epilog="The config and its overrides are those of `minitrain train`.",
        allow_abbrev=False,
    )
    parser.add_argument("-n", "--count", type=count, default=3, metavar="N", help="default: 3")
    parser.add_argument("--validation", action="store_true", help="of the validation data")
    options, config_arguments = parser.parse_known_args(arguments)
    config = load_config(config_arguments)
    if options.validation and not config.validation.enable:
        raise ConfigError("There is no validation data to show. Set validation.enable.")
    data = load_without_model(config)
    if options.validation:
        batches = (batch for *_, each in data.validation.by_source(1) for batch in each)
    else:
        batches = (data.batch(position, 1) for position in range(options.count))
    for _, batch in zip(range(options.count), batches):
        trained, lines = f"{count_labels(batch):,} tokens", preview.lines(batch, data.tokenizer)
        if reserved := data.training[0].reserved:
            trained = f"up to {reserved:,} sampled tokens"
            lines[-1] += f"{preview.OPEN}...{preview.CLOSE}"
        lines += [f"columns: {json.dumps(row):.1000}" for row in batch.get("columns", ())]
        print(f"{batch['samples'][0]}: {trained} trained", *lines, "", sep="\n")
