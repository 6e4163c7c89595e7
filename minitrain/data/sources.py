"""Turn the name of a dataset into the files, folder or hub stream that it stands for."""

import glob
import logging
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from minitrain.config import Config
from minitrain.data.corpus import MANIFEST
from minitrain.data.formats import DECOMPRESS, FORMATS, NOT_TEXT, format_of, reading
from minitrain.errors import DataError, listed

logger = logging.getLogger(__name__)

FILE_SUFFIXES = {*FORMATS, *DECOMPRESS, *NOT_TEXT}
HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
NOT_DATA = {"README", "LICENSE", "DATASET_INFO", "DATASET_INFOS"}
SPLIT_NAME = re.compile(r"(train|test|val|valid|validation|dev)([-_]?\d.*|\..*)?")


@dataclass(frozen=True)
class Source:
    """A dataset with its settings. `key` is the config key that names it, for messages."""

    key: str
    dataset: str
    subset: str | None = None
    split: str | None = None
    """None stands for `validation`, or else the only split."""
    text_column: str | None = None
    max_tokens: int | None = None
    weight: float = 1.0
    kind: Literal["builtin", "files", "npy", "prepared", "saved", "hub"] = "builtin"
    files: tuple[Path, ...] = ()

    def __str__(self) -> str:
        return f'{self.key} = "{self.dataset}"'

    @property
    def path(self) -> Path:
        return Path(self.dataset).expanduser()

    @property
    def name(self) -> str:
        if self.kind == "hub":
            return ":".join(filter(None, [self.dataset, self.subset]))
        return self.path.name or self.dataset

    def choose_split(self, splits: list[str]) -> str:
        if (self.split or "validation") in splits:
            return self.split or "validation"
        if self.split is None and len(splits) == 1:
            return splits[0]
        key = "validation.split" if self.key.startswith("validation") else "data.split"
        raise DataError(
            f'{self} has no split "{self.split or "validation"}". '
            f"Set {key} to {listed(splits, 'or')}."
        )


def training_sources(config: Config) -> list[Source]:
    """The sources as configured, not yet located."""
    data = config.data
    single = Source(
        "training.dataset",
        config.training.dataset,
        subset=data.subset,
        split=data.split,
        text_column=data.text_column,
        max_tokens=data.max_tokens,
    )
    return [
        replace(
            single,
            key=f"data.sources[{number}].dataset",
            **{key: value for key, value in vars(entry).items() if value is not None},
        )
        for number, entry in enumerate(data.sources)
    ] or [single]


def validation_source(config: Config) -> Source | None:
    validation = config.validation
    if not (validation.enable and validation.dataset):
        return None
    twins = [source for source in training_sources(config) if source.dataset == validation.dataset]
    return Source(
        "validation.dataset",
        validation.dataset,
        subset=validation.subset or (twins[0].subset if twins else None),
        split=validation.split,
        text_column=twins[0].text_column if twins else config.data.text_column,
    )


def locate(source: Source) -> Source:
    """The source with its kind and its files."""
    with reading(source):
        return _locate(source)


def _locate(source: Source) -> Source:
    if source.dataset == "builtin":
        return source
    if not source.dataset.strip():
        raise DataError(f"{source.key} is empty. Give a file, a folder, a glob or a hub dataset.")
    if not source.path.exists():
        source = _from_torchtitan(source)
    path = source.path
    # A name that exists is taken as it is, so `notes[1].txt` is no glob.
    if path.is_file():
        files = [path]
    elif (path / MANIFEST).is_file():
        return replace(source, kind="prepared")
    elif (path / "dataset_dict.json").is_file() or (
        (path / "state.json").is_file() and (path / "dataset_info.json").is_file()
    ):
        described = [*path.glob("*.json"), *path.glob("*/*.json")]
        stored = [*path.glob("data-*.arrow"), *path.glob("*/data-*.arrow")]
        return replace(source, kind="saved", files=tuple(sorted(described + stored)))
    elif path.is_dir():
        files = _folder_files(source)
    elif any(letter in source.dataset for letter in "*?["):
        matches = map(Path, glob.glob(str(path), recursive=True))
        files = sorted({match for match in matches if not match.is_dir()})
        if not files:
            raise DataError(f"{source} matches no file.")
    elif HUB_ID.fullmatch(source.dataset) and path.suffix.lower() not in FILE_SUFFIXES:
        return replace(source, kind="hub")
    else:
        raise DataError(f"{source}: there is no file or folder {path.absolute()}.")

    arrays = [file for file in files if file.suffix.lower() == ".npy"]
    if 0 < len(arrays) < len(files):
        raise DataError(
            f"{source} holds both .npy tokens and other data. Choose with a glob such as *.npy."
        )
    return replace(source, kind="npy" if arrays else "files", files=tuple(files))


def _from_torchtitan(source: Source) -> Source:
    if source.dataset == "c4_test":
        return replace(source, dataset="tests/assets/c4_test")
    if source.dataset in ("c4", "c4_validation"):
        split = "validation" if source.dataset == "c4_validation" else source.split
        return replace(source, dataset="allenai/c4", subset=source.subset or "en", split=split)
    return source


def _folder_files(source: Source) -> list[Path]:
    folder = source.path
    # Unlike Path.rglob, this follows linked folders and passes over hidden ones.
    names = sorted(map(Path, glob.glob("**", root_dir=folder, recursive=True)))
    names = [name for name in names if not (folder / name).is_dir()]
    data = [
        name for name in names if format_of(name) in FORMATS and name.stem.upper() not in NOT_DATA
    ]
    if not data:
        raise DataError(
            f"{source} holds no {listed(FORMATS, 'or', 20)} file. A glob reads other files as text."
        )
    splits = sorted({split for name in data if (split := _split_of(name))})
    if "train" in splits and len(splits) > 1:
        chosen = source.choose_split(splits)
        data = [name for name in data if _split_of(name) == chosen]
    if left_out := sorted(set(names) - set(data)):
        logger.info(f"{source.name}: not reading {listed(left_out, limit=4)}.")
    return [folder / name for name in data]


def _split_of(name: Path) -> str | None:
    for part in name.parts:
        if match := SPLIT_NAME.fullmatch(part):
            return match[1] if match[1] in ("train", "test") else "validation"
    return None
