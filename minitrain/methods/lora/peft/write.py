"""Write an adapter under the names that PEFT looks for in its base."""

import json
import re
import statistics
from collections import Counter
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from minitrain.errors import ConfigError
from minitrain.hf.load import hf_pieces
from minitrain.hf.stored import EMBEDDING, HEAD, TOWERS
from minitrain.ingest.tokenizer import Tokenizer
from minitrain.methods.lora.adapter import Adapter, extra_parts, factors_of
from minitrain.methods.lora.peft.config import (
    CONFIG_FILE,
    DROPOUT,
    EXTRAS_FILE,
    QUANTIZE,
    WEIGHTS_FILE,
)
from minitrain.methods.lora.peft.names import (
    INSIDE,
    PREFIX,
    loaded_name,
    module_name,
    output_order,
    pattern_name,
)
from minitrain.models.converter import Read
from minitrain.models.info import ModelInfo
from minitrain.runtime.config_json import text_config
from minitrain.runtime.hub import read_config, split_revision

# AutoModelForCausalLM drops these wrappers and other classes keep them, so both names are written.
_LOADED_AS_TEXT = ("qwen3_5", "qwen3_5_moe")


def write_adapter(
    adapter: Adapter,
    info: ModelInfo,
    read: Read,
    out: Path,
    base: str | None,
    tokenizer: Tokenizer | None,
) -> None:
    """In float32. `base` is a folder, or a hub id that ends in its `@commit`."""
    spec = info.spec
    ours = {k: torch.empty(t.shape) for k, t in info.tensors.items() if k in adapter.names}
    read(ours)
    adapter, extras = adapter.split(extra_parts(info))
    if extras.names:
        described = {"adapter": json.dumps(extras.describe())}
        save_file({name: ours[name] for name in extras.names}, out / EXTRAS_FILE, described)
    is_wrapped, is_untied = _beside_base(adapter, info, ours, base)
    stored, saved, bias = _full_tensors(adapter, info, ours, is_untied)
    for target in adapter.targets:
        (a, b), path = (ours[name] for name in factors_of(target)), module_name(spec, target)
        if target == EMBEDDING:  # PEFT takes it as a layer from ids to vectors, [D, V]
            factors = {f"{path}.lora_embedding_A": b.T, f"{path}.lora_embedding_B": a.T}
            stored |= {key: factor.contiguous() for key, factor in factors.items()}
            continue
        if a.ndim == 3:
            a, b = a.flatten(0, 1), b.flatten(1, -2).permute(1, 2, 0).flatten(1)
        ours_path, _, weight = target.rpartition(".")
        if weight == "gate_up_proj" and f"{ours_path}.down_proj" in adapter.targets:
            path += INSIDE
        b = b[output_order(spec, info.config, target, len(b))]
        stored |= {f"{path}.lora_A.weight": a, f"{path}.lora_B.weight": b}
    if is_wrapped:
        copies = stored if spec.hf_wrapper_type in _LOADED_AS_TEXT else {}
        stored = copies | {_wrapped(key): x.clone() for key, x in stored.items()}
    metadata = {"format": "pt"} | ({QUANTIZE: adapter.quantize} if adapter.quantize else {})
    if adapter.dropout and not _config_table(adapter, info, is_wrapped)["lora_dropout"]:
        metadata[DROPOUT] = str(adapter.dropout)
    save_file({PREFIX + k: x for k, x in stored.items()}, out / WEIGHTS_FILE, metadata)
    name, revision = split_revision(base) if base else (None, None)
    table = _config_table(adapter, info, is_wrapped) | {
        "bias": bias,
        "modules_to_save": saved or None,
    }
    table |= {"base_model_name_or_path": name, "revision": revision}
    (out / CONFIG_FILE).write_text(json.dumps(table, indent=2))
    if tokenizer:
        tokenizer.save(out)


def _beside_base(
    adapter: Adapter, info: ModelInfo, ours: dict, base: str | None
) -> tuple[bool, bool]:
    """Whether the base has a vision tower, and whether it ties a head that the adapter unties."""
    wrapper, full = info.spec.hf_wrapper_type, adapter.full
    is_apart = not info.config.tie_word_embeddings and False in map(full.get, (EMBEDDING, HEAD))
    if {EMBEDDING, HEAD} <= full.keys() and not (full[EMBEDDING] or full[HEAD]):
        is_apart &= not torch.equal(ours[EMBEDDING], ours[HEAD])
    if not base or not (wrapper or is_apart):
        return False, False
    try:
        table = read_config(base)
    except ConfigError as error:
        raise ConfigError(
            f"The adapter's names depend on its base's config.json: {error}\n"
            "If the base has moved, give it to `minitrain export --adapter` with --base."
        ) from None
    ties = info.spec.config_class.from_hf(text_config(table, wrapper, base), base)
    return table.get("model_type") == wrapper, is_apart and ties.tie_word_embeddings


def _full_tensors(
    adapter: Adapter, info: ModelInfo, ours: dict, is_untied: bool
) -> tuple[dict, list[str], str]:
    """Those tensors by PEFT's names, and its `modules_to_save` and `bias`."""
    wrappers = Counter(module_name(info.spec, target) for target in adapter.targets)
    stored, saved, biased = {}, set(), set()
    for name, is_trained in adapter.full.items():
        ((key, value),) = hf_pieces(info, name, ours[name])
        module, _, last = loaded_name(key).rpartition(".")
        stored[f"{module}{INSIDE * wrappers[module]}.{last}"] = value
        if is_trained and last.endswith("bias"):
            biased.add(module)
        # Only a module of its own keeps the embedding or the head from overwriting the other.
        elif (is_trained or (is_untied and key in (EMBEDDING, HEAD))) and not wrappers[module]:
            saved.add(module)
    if info.config.tie_word_embeddings and EMBEDDING in stored:
        stored[HEAD] = stored[EMBEDDING].clone()
        saved |= {"lm_head"} if adapter.full[EMBEDDING] else set()
    return stored, sorted(saved), "all" if biased - saved else "none"


def _wrapped(name: str) -> str:
    return re.sub(r"^model\.", "model.language_model.", name)


def _config_table(adapter: Adapter, info: ModelInfo, is_wrapped: bool) -> dict[str, Any]:
    # PEFT insists on a target. Given no factors for it, it leaves that layer as it is.
    first = min(name for name in info.linear_weights if name.startswith("model.layers."))
    targets = adapter.targets or {first: [1, 1]}

    def called(target: str) -> str:
        """PEFT matches ends of names, and these fit the text model with its wrapper or without."""
        return pattern_name(info.spec, target).removeprefix("model." * is_wrapped)

    rank, alpha = statistics.mode(map(tuple, targets.values()))
    names = {called(target): sizes for target, sizes in targets.items()}
    layers = {called(x) for x in targets if x in info.linear_weights or x == EMBEDDING}
    short = {name.split(".")[-1] for name in layers}
    others = {called(x).split(".")[-1] for x in info.linear_weights - {*targets}}
    unusual = {re.escape(name): sizes for name, sizes in names.items() if sizes != [rank, alpha]}
    return {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "r": rank,
        "lora_alpha": int(alpha) if alpha == int(alpha) else alpha,
        # PEFT refuses to load dropout beside factors for experts or routers.
        "lora_dropout": 0.0 if names.keys() - layers else adapter.dropout,
        # PEFT would take a short name for the experts' too.
        "target_modules": sorted(layers if short & others or info.experts else short),
        "exclude_modules": rf".*\b({TOWERS})\..*" if is_wrapped else None,
        "target_parameters": sorted(
            name if name.endswith("_proj") else f"{name}.weight" for name in names.keys() - layers
        )
        or None,
        "rank_pattern": {f"{name}(\\.weight)?": sizes[0] for name, sizes in unusual.items()},
        "alpha_pattern": {f"{name}(\\.weight)?": sizes[1] for name, sizes in unusual.items()},
    }
