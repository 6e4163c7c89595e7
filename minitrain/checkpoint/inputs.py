"""The weights that a run began from. A resume takes its checkpoint's, so these must not change."""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import xxhash
from safetensors import SafetensorError, safe_open

from minitrain.checkpoint.manifest import FILE
from minitrain.checkpoint.overlay import Overlay
from minitrain.checkpoint.resume import ResumePoint
from minitrain.config import METHODS
from minitrain.config.values import is_url
from minitrain.errors import CheckpointError, ConfigError
from minitrain.runtime import hub
from minitrain.runtime.remote import folder_at

Tables = Mapping[str, Mapping[str, Any]]
_BASE, _CHECKPOINT = "model.from_pretrained", "checkpoint.initial_load_path"


def fingerprints(config: Tables) -> dict[str, str]:
    found = {key: fingerprint(key, name) for key, name in named_weights(config).items()}
    return {key: value for key, value in found.items() if value}


def require_same(config: Tables, start: ResumePoint) -> None:
    """Weights that have only moved, or are gone, are no change."""
    manifest = start.manifest
    before, in_use = named_weights(manifest.config), _in_use(config)
    for key, name in named_weights(config).items():
        is_read = key in in_use or Path(name).expanduser().exists()
        if (name == before.get(key) and not is_read) or (manifest.base and key == _BASE):
            continue  # a branch on the hub may move, and a frozen base has a check of its own
        is_this_one = folder_at(name).resolve() == start.folder.resolve()
        if is_this_one and not config["checkpoint"]["initial_load_model_only"]:
            continue
        was = manifest.inputs.get(key) or (key in before and fingerprint(key, before[key]))
        if was is None or was == (now := fingerprint(key, name)):
            continue
        began = f'those that were at "{before[key]}"' if key in before else "no such key"
        if key in in_use:  # they take effect, so only a change under the same name is silent
            if name != before.get(key) or now is None:
                continue
            raise CheckpointError(
                f'{key} = "{name}" has other weights than when the run of {start.folder} began. '
                "Restore them, or pin their revision. To go on with these, give them another name."
            )
        raise CheckpointError(
            f'{key} = "{name}" would be ignored: the run resumes from {start.folder}, which began '
            f"with {began}. To start from these weights, use another job.dump_folder. To resume, "
            "restore the key."
        )


def refuse_own_export(config: Tables, dump_folder: Path) -> None:
    exports = [(dump_folder / name).resolve() for name in ("hf", Overlay.FOLDER)]
    for key, name in named_weights(config).items():
        if Path(name).expanduser().resolve() in exports:
            raise ConfigError(
                f'{key} = "{name}" is where this run exports to, so it would replace the weights '
                "that it began from. Use another job.dump_folder."
            )


def _in_use(config: Tables) -> list[str]:
    return [key for method in METHODS for key in method.weights(config)]


def named_weights(config: Tables) -> dict[str, str]:
    """The folder or hub id in each key that names weights."""
    names = {}
    others = (key.split(".") for key in (_CHECKPOINT, *_in_use(config)))
    for section, key in [*((x, "from_pretrained") for x in config), *others]:
        table = config.get(section, {})
        if name := hub.pinned(table.get(key), table.get("revision")):
            names[f"{section}.{key}"] = name
    return names


def fingerprint(key: str, name: str) -> str | None:
    """The same however the files are sharded. Of a large tensor it reads the first and last row."""
    try:
        if is_url(name):
            return json.loads((folder_at(name) / FILE).read_bytes())["checksum"]
        folder = hub.local_folder(name, ["*.safetensors"], key)
        if (folder / FILE).exists() and not any(folder.glob("*.safetensors")):
            return json.loads((folder / FILE).read_bytes())["checksum"]
        total = sum(xxhash.xxh3_64_intdigest(p.read_bytes()) for p in folder.glob("adapter_*.bin"))
        for path in folder.glob("*.safetensors"):
            with safe_open(path, "pt") as file:
                for tensor in file.keys():  # noqa: SIM118 (it is no dict)
                    stored = file.get_slice(tensor)
                    shape = stored.get_shape()
                    is_large = len(shape) > 1 and math.prod(shape) > 2**20
                    ends = [stored[:1], stored[shape[0] - 1 :]] if is_large else []
                    values = torch.cat(ends) if ends else file.get_tensor(tensor)
                    bits = values.contiguous().view(-1).view(torch.uint8).numpy()
                    total += xxhash.xxh3_64_intdigest(tensor.encode() + bits.tobytes())
    except (ConfigError, OSError, SafetensorError, ValueError, KeyError):
        return None
    return f"{total % 2**64:016x}"
