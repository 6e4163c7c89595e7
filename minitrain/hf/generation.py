"""Make an export's config.json and generation_config.json agree with its tokenizer."""

import logging
from typing import Any

from minitrain.data.tokenizer import GENERATION_CONFIG, Tokenizer, read_table
from minitrain.errors import MinitrainError
from minitrain.hf import hub

logger = logging.getLogger(__name__)

Table = dict[str, Any]


def with_token_ids(
    config: Table, tokenizer: Tokenizer | None, source: str | None
) -> tuple[Table, Table]:
    """The two tables. `source` is the pretrained model, if there was one."""
    if tokenizer is None:
        return config, _generation_config_of(source) if source else {}
    config = {"bos_token_id": None, "eos_token_id": None} | config
    generation = {"bos_token_id": config["bos_token_id"]} | tokenizer.generation_config
    generation.pop("_from_model_config", None)  # or config.json's ids would prevail
    ends = config["eos_token_id"]
    ends = ends if isinstance(ends, list) else [ends]
    stops = set(tokenizer.stop_ids)
    if generation.get("eos_token_id") is None:
        # `transformers` then stops at config.json's. In another tokenizer, those may be words.
        stops |= set(filter(tokenizer.is_added, ends))
    generation["eos_token_id"] = sorted(stops) or None
    if tokenizer.eos_id is not None and tokenizer.eos_id not in ends:
        config["eos_token_id"] = tokenizer.eos_id
    if tokenizer.bos_id is not None:
        config["bos_token_id"] = generation["bos_token_id"] = tokenizer.bos_id
    return config, generation


def _generation_config_of(source: str) -> Table:
    try:
        folder = hub.local_folder(source, [GENERATION_CONFIG], hub.KEY)
        return read_table(folder / GENERATION_CONFIG)
    except MinitrainError as error:  # the weights matter more
        logger.warning(f"The export has no {GENERATION_CONFIG}: {error}")
        return {}
