"""Find the files of a Hugging Face model, in a folder or on the hub."""

import os
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import utils as hub_utils

from minitrain.errors import ConfigError
from minitrain.files import read_json

KEY = "model.from_pretrained"


def read_config(name: str) -> dict[str, Any]:
    return read_json(local_folder(name, ["config.json"], KEY) / "config.json", ConfigError)


def local_folder(name: str, patterns: list[str], key: str) -> Path:
    """The folder `name`, or a cached download of the hub model's files that match `patterns`."""
    path = Path(name).expanduser()
    if path.is_dir():
        return path
    if path.exists():
        raise ConfigError(f'{key} = "{name}" is a file. Give the folder that holds it.')
    if name.startswith((".", "/", "~")) or name.count("/") > 1:
        raise ConfigError(f'{key} = "{name}": there is no such folder.')
    # Only weights take long enough for a progress bar, and one rank's is enough.
    shown = os.environ.get("RANK", "0") == "0" and any("safetensors" in p for p in patterns)
    if hide := not (shown or hub_utils.are_progress_bars_disabled()):
        hub_utils.disable_progress_bars()
    try:
        return Path(huggingface_hub.snapshot_download(name, allow_patterns=patterns))
    except Exception as error:  # the hub's errors share no base class
        reason = str(error).strip().partition("\n")[0]
        # A failed download of one file comes wrapped in a more general error.
        causes = (error, error.__cause__)
        if any(isinstance(cause, hub_utils.GatedRepoError) for cause in causes):
            reason = (
                f"the model is gated. Accept its licence at https://huggingface.co/{name}, "
                "and then log in with `hf auth login` or set HF_TOKEN."
            )
        elif any(isinstance(cause, hub_utils.RepositoryNotFoundError) for cause in causes):
            reason = (
                "it has no such model. Check the name. For a private model, "
                "log in with `hf auth login` or set HF_TOKEN."
            )
        elif reason.startswith(("401", "403")):
            reason += " Log in with `hf auth login`, and accept the model's licence if it has one."
        raise ConfigError(
            f'{key} = "{name}" is not a folder, and the hub did not serve it: {reason}'
        ) from error
    finally:
        if hide:
            hub_utils.enable_progress_bars()
