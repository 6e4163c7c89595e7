"""Which weights a dump folder stands for: those of its latest run, at their latest step.

A reused folder can hold the checkpoints and exports of several runs. Its `.run_id` names the last.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

from minitrain.checkpoint.bucket import Bucket, open_store, store_of_run
from minitrain.checkpoint.manifest import Manifest
from minitrain.checkpoint.mirror import logs_of
from minitrain.checkpoint.overlay import Overlay
from minitrain.checkpoint.store import DAMAGE_NOTE, Store
from minitrain.config.load import KEYS, settings_in
from minitrain.config.values import convert, is_url
from minitrain.errors import CheckpointError, listed
from minitrain.hf.origin import Origin
from minitrain.runtime.remote import Folder, RemotePath, on_disk_file
from minitrain.runtime.run_folder import METRICS, SUPERSEDED, owner_of, read_metrics

EXPORTS = ("hf", Overlay.FOLDER)


class Saved(NamedTuple):
    folder: Folder
    run_id: str | None
    """None if it does not say."""
    step: int
    last_step: int | None = None
    """The `training.steps` that it was saved under."""


def latest_weights(folder: Folder) -> Folder | None:
    """A step-N folder or an export in a dump folder or a checkpoint folder. None if it has none."""
    settings, owner = run_settings(folder), owner_of(logs := logs_of(folder))
    stores = _stores(folder, settings)
    places = dict.fromkeys([folder, *(x.folder for x in stores if isinstance(x, Bucket))])
    found = [saved for store in stores for saved in _checkpoints(store)]
    found += [saved for place in places for saved in _exports(place, logs, settings)]
    if not found:
        return None
    found.sort(key=lambda saved: -saved.step)  # of equals, a checkpoint stays first: it has more
    if not owner and open_store(folder).steps():  # a save sets aside the later steps of its store
        return found[0].folder
    newest = {saved.run_id: saved.folder for saved in reversed(found) if saved.run_id}
    if not owner and len(newest) > 1:
        raise CheckpointError(
            f"{folder} holds weights of several runs, and no .run_id that names the latest. "
            f"Give {listed(newest.values(), 'or')}."
        )
    if not (ours := [saved for saved in found if not owner or saved.run_id in (owner, None)]):
        raise CheckpointError(
            f"The latest run in {folder} has saved no weights. For those of an earlier run, give "
            f"{listed(newest.values(), 'or')}."
        )
    # A cooldown from an earlier step keeps the run's id, and leaves the steps past its end behind.
    end = settings.get("training.steps")
    within = (x for x in ours if not isinstance(end, int) or x.step <= end or x.last_step == end)
    return next(within, ours[0]).folder


def run_settings(folder: Folder) -> dict[str, Any]:
    """What its config.toml sets, by dotted key. Anyone may have written it."""
    if not (path := logs_of(folder) / "config.toml").is_file():
        return {}
    with on_disk_file(path) as file:
        settings = settings_in(str(file))
    for key in settings.keys() & KEYS.keys():
        if not key.startswith(("job.", "checkpoint.")):  # whose paths may be an old run's URLs
            convert(settings[key], KEYS[key], f"{path}: {key}")
    return settings


def _stores(folder: Folder, settings: dict[str, Any]) -> list[Store | Bucket]:
    if isinstance(folder, RemotePath):
        return [Bucket(folder)]
    name = str(settings.get("checkpoint.folder", "checkpoint"))
    is_unused = is_url(name) and settings.get("checkpoint.enable") is False
    configured = folder / name if is_unused else store_of_run(folder, name).folder
    return [*map(open_store, dict.fromkeys([folder, configured, *sorted(folder.glob("*"))]))]


def _checkpoints(store: Store | Bucket) -> Iterator[Saved]:
    for step, name in store.names().items():
        if ((path := store.folder / name) / DAMAGE_NOTE).exists():  # the run went on without it
            continue
        try:
            manifest = Manifest.read(path)
            yield Saved(path, manifest.run_id, step, manifest.config["training"]["steps"])
        except CheckpointError:  # opening it says why, where an older one would pass for it
            yield Saved(path, None, step)


def _exports(folder: Folder, logs: Folder, settings: dict[str, Any]) -> Iterator[Saved]:
    for path in (folder / name for name in EXPORTS if (folder / name).is_dir()):
        if not (origin := Origin.read(path)):
            yield Saved(path, None, -1)
        elif origin.step is None:
            yield Saved(path, origin.run_id, _exported_step(logs, settings))
        else:
            yield Saved(path, origin.run_id, 0 if _is_left(logs, origin.step) else origin.step)


def _is_left(folder: Folder, step: int) -> bool:
    """Whether the run has gone back behind that step, and not come so far again."""
    if not ((folder / SUPERSEDED).is_file() and (folder / METRICS).is_file()):
        return False
    return step > max((logged for logged, _ in read_metrics(folder)), default=0)


def _exported_step(folder: Folder, settings: dict[str, Any]) -> int:
    """For an export that notes no step: the run's last, if it got there and exports at its end."""
    keys = ("checkpoint.last_save_in_hf", "checkpoint.last_save_model_only")
    if not (any(map(settings.get, keys)) and (folder / METRICS).is_file()):
        return 0
    logged = max((step for step, _ in read_metrics(folder)), default=0)
    return logged if logged == settings.get("training.steps") else 0
