"""The layers that published files hold beyond `num_hidden_layers`, to predict further tokens.

A run that does not train them leaves them out, and its export copies them from the source. Each
`table` is a text model's config.json.
"""

import re
from collections.abc import Mapping
from typing import Any

from minitrain.hf.stored import EMBEDDING, HEAD
from minitrain.runtime.config_json import EXTRA_LAYER_COUNTS, extra_layers_in

Table = Mapping[str, Any]
PREFIX, TITLE = "mtp", "multi-token prediction layers"


def has_own_prefix(table: Table) -> bool:
    """As in Qwen3.5's files. DeepSeek's number them on from the model's own layers."""
    return EXTRA_LAYER_COUNTS[-1] in table


def template(table: Table) -> int:
    """The layer whose kind of block they have."""
    if has_own_prefix(table) and "full_attention" in table.get("layer_types", ()):
        return table["layer_types"].index("full_attention")
    if "no_rope_layers" in table:  # transformers numbers them from 0 in that list
        return 0
    # Readers of DeepSeek's files expect experts, whatever the last layer has.
    return table.get("first_k_dense_replace", table["num_hidden_layers"] - 1)


def config_keys(table: Table, count: int) -> dict[str, Any]:
    """What config.json says of `count` of them."""
    if not count:  # unless told, vLLM looks for one in a model that routes as DeepSeek-V3 does
        return {EXTRA_LAYER_COUNTS[0]: 0} if table.get("topk_method") == "noaux_tc" else {}
    keys: dict[str, Any] = dict.fromkeys(EXTRA_LAYER_COUNTS[: 2 + has_own_prefix(table)], count)
    if kinds := table.get("layer_types"):
        keys["mtp_layer_types"] = [kinds[template(table) % len(kinds)]] * count
    return keys


def copies(table: Table, count: int) -> dict[str, str]:
    """Their copies of the embedding and the head, which vLLM reads, each with our name for it."""
    first, head = table["num_hidden_layers"], EMBEDDING if table["tie_word_embeddings"] else HEAD
    return {
        f"model.layers.{number}.{copy}.weight": name
        for number in range(first, first + (0 if has_own_prefix(table) else count))
        for copy, name in (("embed_tokens", EMBEDDING), ("shared_head.head", head))
    }


def depth_of(name: str, table: Table) -> int:
    """From 1 for the stored tensors of extra layers, and 0 for the others."""
    if layer := re.match(r"model\.layers\.(\d+)\.", name):
        depth = int(layer[1]) + 1 - table.get("num_hidden_layers", 0)
        return depth if 0 < depth <= extra_layers_in(table) else 0
    return max(extra_layers_in(table), 1) if name.startswith(f"{PREFIX}.") else 0
