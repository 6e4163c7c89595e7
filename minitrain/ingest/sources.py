"""Turn the name of a dataset into the files, folder or hub stream that it stands for."""

import glob
import logging
import math
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from minitrain.config import Config
from minitrain.data.corpus import MANIFEST, VERSION
from minitrain.errors import DataError, listed
from minitrain.ingest.formats import COMPRESSED, FORMATS, NOT_TEXT, format_of, reading
from minitrain.ingest.record_format import RecordFormat, find_record_format
from minitrain.ingest.token_files import SUFFIXES
from minitrain.ingest.walk import files_matching, once_each

logger = logging.getLogger(__name__)

FILE_SUFFIXES = {*FORMATS, *COMPRESSED, *NOT_TEXT}
HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
NOT_DATA = {"README", "LICENSE", "DATASET_INFO", "DATASET_INFOS"}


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
    token_dtype: str | None = None
    kind: Literal["builtin", "files", "tokens", "prepared", "saved", "hub"] = "builtin"
    files: tuple[Path, ...] = ()
    given_name: str | None = None
    record_format: RecordFormat | None = None
    """The objective's. None: text and chats."""
    revision: str | None = None
    commit: str | None = None
    """What `revision` stands for on the hub. None if not yet asked, and empty if unknown."""
    shuffled: bool = False
    """Whether it is a hub dataset that is read in a shuffled order."""
    parse_special_tokens: bool | None = None
    version: int = VERSION
    """The token format by whose rules it is read."""

    def __str__(self) -> str:
        return f'{self.key} = "{self.dataset}"'

    @property
    def path(self) -> Path:
        return Path(self.dataset).expanduser()

    @property
    def name(self) -> str:
        if self.given_name:
            return self.given_name
        if self.kind == "hub":
            return ":".join(filter(None, [self.dataset, self.subset]))
        return self.path.name or self.dataset

    def choose_split(self, splits: list[str]) -> str:
        if (self.split or "validation") in splits:
            return self.split or "validation"
        if self.split is None and len(splits) == 1:
            return splits[0]
        raise self.no_split(splits)

    def no_split(self, splits: list[str]) -> DataError:
        is_own = self.key.startswith(("validation", "evaluation"))
        key = self.key.replace(".dataset", ".split") if is_own else "data.split"
        advice = f"Set {key} to {listed(splits, 'or')}" if splits else f"Leave {key} unset"
        return DataError(f'{self} has no split "{self.split or "validation"}". {advice}.')


def training_sources(config: Config) -> list[Source]:
    """The sources as configured, not yet located."""
    data = config.data
    if not all(math.isfinite(entry.weight) for entry in data.sources):
        raise DataError("The weights in data.sources must be finite.")
    single = Source(
        "training.dataset",
        config.training.dataset,
        subset=data.subset,
        split=data.split,
        text_column=data.text_column,
        max_tokens=data.max_tokens,
        token_dtype=data.token_dtype,
        record_format=find_record_format(config),
        revision=data.revision,
        shuffled=data.shuffle,
        parse_special_tokens=data.parse_special_tokens,
    )
    return [
        replace(
            single,
            key=f"data.sources[{number}].dataset",
            given_name=entry.name,
            **{k: v for k, v in vars(entry).items() if v is not None and k != "name"},
        )
        for number, entry in enumerate(data.sources)
    ] or [single]


def validation_source(config: Config) -> Source | None:
    validation = config.validation
    if not (validation.enable and validation.dataset):
        return None
    training = training_sources(config)
    twins = [source for source in training if source.dataset == validation.dataset]
    dtypes = [config.data.token_dtype, *(source.token_dtype for source in training)]
    return Source(
        "validation.dataset",
        validation.dataset,
        subset=validation.subset or (twins[0].subset if twins else None),
        split=validation.split,
        text_column=validation.text_column or (twins[0] if twins else config.data).text_column,
        token_dtype=twins[0].token_dtype if twins else next(filter(None, dtypes), None),
        record_format=training[0].record_format,
        revision=validation.revision or (twins[0].revision if twins else None),
        shuffled=config.data.shuffle,
        parse_special_tokens=config.data.parse_special_tokens,
    )


def locate(source: Source, version: int = VERSION) -> Source:
    """The source with its kind and its files, by the rules of that version of the token format."""
    with reading(source):
        source = _locate(source, version)
    if source.revision and source.kind != "hub":
        raise DataError(
            f'{source} is not on the hub, so it has no revision "{source.revision}". Remove that.'
        )
    if source.kind != "hub" or version < 3:
        source = replace(source, commit="", shuffled=False)
    return replace(source, version=version)


def _locate(source: Source, version: int) -> Source:
    if source.dataset == "builtin":
        return source
    if not source.dataset.strip():
        raise DataError(f"{source.key} is empty. Give a file, a folder, a glob or a hub dataset.")
    if "[" in (source.split or ""):
        raise DataError(
            f'{source}: the split "{source.split}" cannot be sliced. '
            "Use data.max_tokens or validation.fraction."
        )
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
        files = _folder_files(source, version)
    elif Path(f"{path}.idx").is_file() or Path(f"{path}.bin").is_file():  # Megatron's prefix
        files = [Path(f"{path}.bin")]
    elif any(letter in source.dataset for letter in "*?["):
        files = _matches(path, version)
        if not files:
            raise DataError(f"{source} matches no file.")
    elif HUB_ID.fullmatch(source.dataset) and path.suffix.lower() not in FILE_SUFFIXES:
        return replace(source, kind="hub")
    else:
        raise DataError(f"{source}: there is no file or folder {path.absolute()}.")

    files = list(dict.fromkeys(map(_bin_for_index, files)))
    arrays = [file for file in files if file.suffix.lower() in SUFFIXES]
    if 0 < len(arrays) < len(files):
        raise DataError(
            f"{source} holds both token files and other data. "
            f"Choose with a glob such as *{arrays[0].suffix}."
        )
    return replace(source, kind="tokens" if arrays else "files", files=tuple(files))


def _bin_for_index(file: Path) -> Path:
    if file.suffix == ".idx" and file.with_suffix(".bin").exists():
        return file.with_suffix(".bin")
    return file


def _matches(pattern: Path, version: int) -> list[Path]:
    if version > 1:
        return files_matching(pattern)
    matches = map(Path, glob.glob(str(pattern), recursive=True))  # a linked folder comes again
    return sorted({match for match in matches if not match.is_dir()})


def _from_torchtitan(source: Source) -> Source:
    if source.dataset == "c4_test":
        return replace(source, dataset="tests/assets/c4_test")
    if source.dataset in ("c4", "c4_validation"):
        split = "validation" if source.dataset == "c4_validation" else source.split
        return replace(source, dataset="allenai/c4", subset=source.subset or "en", split=split)
    return source


def _folder_files(source: Source, version: int) -> list[Path]:
    folder = source.path / (source.subset or "")
    if not folder.is_dir():
        raise DataError(f'{source} has no folder for the subset "{source.subset}".')
    found = once_each(_matches(Path(glob.escape(str(folder)), "**"), version))
    names = [path.relative_to(folder) for path in found]
    data = [
        name for name in names if format_of(name) in FORMATS and name.stem.upper() not in NOT_DATA
    ]
    if source.token_dtype or not data:  # beside other data, a .bin could be anything
        data = sorted(data + [name for name in names if name.suffix.lower() == ".bin"])
    if not data:
        suffixes = listed([*FORMATS, ".bin"], "or", 20)
        raise DataError(f"{source} holds no {suffixes} file. A glob reads other files as text.")
    data = _files_of_split(source, data)
    if left_out := sorted(set(names) - {*data, *(name.with_suffix(".idx") for name in data)}):
        logger.info(f"{source.name}: not reading {listed(left_out, limit=4)}.")
    return [folder / name for name in data]


def _files_of_split(source: Source, names: list[Path]) -> list[Path]:
    """All of them, unless they are named after splits or the user has asked for one."""
    named = {name: split_of(name) for name in names}
    splits = sorted(set(filter(None, named.values())))
    if source.split not in (None, "train"):
        word = _word(re.escape(source.split))
        chosen = [name for name in names if named[name] == source.split]
        chosen = chosen or [name for name in names if word.search(str(name))]
        if not chosen:
            raise source.no_split(splits)
        return chosen
    # A file in another format, such as meta.json beside Parquet, is no part of any split.
    formats = {format_of(name) for name in names if named[name]}
    unplaced = [name for name in names if not named[name] and format_of(name) in formats]
    if len(splits) < 2 or (unplaced and "train" not in splits):
        return names
    if unplaced:
        raise DataError(
            f"{source} has files named after the splits {listed(splits)}, and others that are not: "
            f"{listed(unplaced, limit=4)}. Choose the files with a glob."
        )
    split = source.choose_split(splits)
    return [name for name in names if named[name] == split]


def split_of(name: Path) -> str | None:
    found = _word("(train)(?:ing)?|(test)|val|valid|validation|dev|eval").search(str(name))
    return found and (found[1] or found[2] or "validation").lower()


def _word(pattern: str) -> re.Pattern[str]:
    return re.compile(rf"(?<![a-z])(?:{pattern})(?![a-z])", re.IGNORECASE)
