"""A LoRA checkpoint leaves out its pretrained base, and knows it by a fingerprint."""

from collections.abc import Iterable
from pathlib import Path

from minitrain.errors import CheckpointError

Base = dict[str, str]
"""Its `name`, a folder or a hub id, and its `fingerprint`."""


def describe_base(name: str, digests: Iterable[int]) -> Base:
    """`digests` are from `Pretrained.digest`, and together cover all its tensors."""
    folder = Path(name).expanduser()
    name = str(folder.resolve()) if folder.is_dir() else name
    return {"name": name, "fingerprint": f"{sum(digests) % 2**128:032x}"}


def require_base(checkpoint: Path, stored: Base, found: Base) -> None:
    if found["fingerprint"] != stored["fingerprint"]:
        raise CheckpointError(
            f"{checkpoint} holds an adapter for the base that was {stored['name']}, but "
            f"{found['name']} has other weights (fingerprint {found['fingerprint'][:12]}, not "
            f"{stored['fingerprint'][:12]}). Give the base that it was trained on."
        )
