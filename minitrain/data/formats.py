"""Read each file format as a stream of text or of rows."""

import bz2
import contextlib
import csv
import glob
import gzip
import io
import itertools
import json
import lzma
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

from minitrain.errors import DataError

Rows = Iterator[tuple[str, Any]]
"""Each row with its place, such as `corpus.jsonl, line 3`."""
Progress = Callable[[int], object]

TEXT_BLOCK = 1 << 16


def _unzstd(file: IO[bytes]) -> IO[bytes]:
    import pyarrow

    return pyarrow.CompressedInputStream(file, "zstd")


DECOMPRESS: dict[str, Callable[[Any], Any]] = {
    ".gz": gzip.open,
    ".gzip": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": _unzstd,
}


def format_of(path: Path) -> str:
    """The suffix that names the format: `.jsonl` for `a.jsonl` and for `a.JSONL.gz`."""
    return (Path(path.stem) if path.suffix.lower() in DECOMPRESS else path).suffix.lower()


@contextlib.contextmanager
def reading(what: object) -> Iterator[None]:
    """Name `what` in any failure of the libraries that read it. They share no base class."""
    try:
        yield
    except DataError:
        raise
    except UnicodeDecodeError as error:
        near = error.object[max(0, error.start - 20) : error.end + 20]
        raise DataError(f"{what} is not UTF-8 text, near {near!r}. Save it as UTF-8.") from None
    except Exception as error:
        raise DataError(f"{what} cannot be read: {error}") from error


def text_blocks(path: Path, progress: Progress) -> Iterator[str]:
    if format_of(path) in NOT_TEXT:
        raise DataError(f"{path} cannot be read as it is. {NOT_TEXT[format_of(path)]}")
    with _open(path, progress, newline=None) as file:
        while block := file.read(TEXT_BLOCK):
            yield block


def dataset_rows(dataset: Any, name: object) -> Rows:
    """The rows of a `datasets.Dataset` or `IterableDataset`."""
    batches = dataset.iter(batch_size=256)
    rows = (dict(zip(batch, cells)) for batch in batches for cells in zip(*batch.values()))
    for number, row in enumerate(rows, 1):
        yield f"{name}, row {number}", row


def _table_rows(path: Path, progress: Progress) -> Rows:
    import datasets

    # Reading a local file should not report a download to the hub.
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False
    builder = "parquet" if format_of(path) == ".parquet" else "arrow"
    with reading(path), tempfile.TemporaryDirectory() as scratch:
        plain = glob.escape(str(_unpacked(path, Path(scratch)).absolute()))
        stream = datasets.load_dataset(builder, data_files=plain, streaming=True, cache_dir=scratch)
        yield from dataset_rows(stream["train"], path)
    progress(path.stat().st_size)


def _unpacked(path: Path, scratch: Path) -> Path:
    """A table as a plain file, since its reader jumps about in it."""
    with path.open("rb") as file:
        # With pandas, `.parquet.gz` often names a plain file whose columns are compressed.
        if path.suffix.lower() not in DECOMPRESS or file.read(4) == b"PAR1":
            return path
        file.seek(0)
        with (scratch / path.stem).open("wb") as plain:
            shutil.copyfileobj(DECOMPRESS[path.suffix.lower()](file), plain)
    return scratch / path.stem


# JSON and CSV bypass `datasets`. Its readers guess types, which rewrites texts such as
# "2024-01-01" and "007", and they cannot name the line of a broken row.
def _json_lines_rows(path: Path, progress: Progress) -> Rows:
    with _open(path, progress, newline=None) as file:
        for number, line in enumerate(file, 1):
            if not line.isspace():
                # Files joined with `cat` have a byte-order mark in mid-stream.
                row = _parse_json(line.lstrip("\ufeff").rstrip(), path, number)
                yield f"{path}, line {number}", row


def _json_rows(path: Path, progress: Progress) -> Rows:
    # JSON Lines often go by the name .json: their first line is a whole object, and more follow.
    with _open(path, lambda _: None, newline=None) as file:
        lines = [line.strip() for line in itertools.islice(filter(str.strip, file), 2)]
    if not lines or (len(lines) == 2 and lines[0].startswith("{") and lines[0].endswith("}")):
        yield from _json_lines_rows(path, progress)
        return
    with _open(path, progress, newline=None) as file:
        content = _parse_json(file.read(), path, 1)
    for number, row in enumerate(content if isinstance(content, list) else [content], 1):
        yield f"{path}, row {number}", row


def _parse_json(text: str, path: Path, first_line: int) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        place = f"line {first_line + error.lineno - 1}, column {error.colno}"
        near = text[max(0, error.pos - 20) : error.pos + 20]
        raise DataError(f"{path}, {place} is not valid JSON, near {near!r}: {error.msg}.") from None


def _csv_rows(path: Path, progress: Progress) -> Rows:
    csv.field_size_limit(2**31 - 1)
    with _open(path, progress, newline="") as file:
        lines = (line.replace("\r\n", "\n") for line in file)
        filled = (pair for pair in enumerate(lines, 1) if pair[1].strip(",;\t \r\n"))
        line, header = next(filled, (0, ""))
        # The header shows the file's dialect, since its names hold no separator.
        separator = "\t" if format_of(path) == ".tsv" else max(",;\t", key=header.count)
        reader = csv.reader(
            itertools.chain([header], lines),
            delimiter=separator,
            skipinitialspace=f"{separator} " in header,
            strict=True,
        )
        above = line - 1
        try:
            columns = [name.strip() for name in next(reader)]
            if repeated := [name for name in columns if name and columns.count(name) > 1]:
                raise csv.Error(f'the header names "{repeated[0]}" twice')
            line = above + reader.line_num + 1
            for cells in reader:
                if "".join(cells).strip() and len(cells) != len(columns):
                    raise csv.Error(f"it has {len(cells)} cells, and the header {len(columns)}")
                if cells:
                    yield f"{path}, line {line}", dict(zip(columns, cells))
                line = above + reader.line_num + 1
        except csv.Error as error:
            raise DataError(
                f"{path}, line {line} is not a valid row: {error}. The header comes first, and a "
                f"text with {separator!r}, a quote or a line break stands in double quotes."
            ) from None


class _CountedFile(io.FileIO):
    progress: Progress

    def readinto(self, buffer: Any) -> int:
        self.progress(count := super().readinto(buffer) or 0)
        return count


@contextlib.contextmanager
def _open(path: Path, progress: Progress, newline: str | None) -> Iterator[IO[str]]:
    with reading(path), _CountedFile(path) as raw:
        raw.progress = progress
        decompress = DECOMPRESS.get(path.suffix.lower(), lambda file: file)
        with decompress(io.BufferedReader(raw, TEXT_BLOCK)) as file:
            yield io.TextIOWrapper(file, encoding="utf-8-sig", newline=newline)


ROW_READERS = {
    ".jsonl": _json_lines_rows,
    ".ndjson": _json_lines_rows,
    ".json": _json_rows,
    ".csv": _csv_rows,
    ".tsv": _csv_rows,
    ".parquet": _table_rows,
    ".arrow": _table_rows,
}
FORMATS = [".txt", ".text", ".md", *ROW_READERS, ".npy"]
NOT_TEXT = {
    **dict.fromkeys([".zip", ".tar", ".tgz", ".7z"], "Unpack it, and give the folder."),
    **dict.fromkeys([".bin", ".npy", ".npz", ".pt"], "Save token ids as a plain .npy array."),
    **dict.fromkeys([".xls", ".xlsx", ".ods"], "Save it as CSV in UTF-8."),
}
