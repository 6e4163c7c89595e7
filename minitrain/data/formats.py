"""Tell file formats apart, and read those that are text as a stream of text or of records."""

import contextlib
import csv
import io
import itertools
import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

import fsspec.compression
import fsspec.utils
import pyarrow

from minitrain.errors import DataError

Records = Iterator[tuple[str, Any]]
"""Each record with its place, such as `corpus.jsonl, line 3`."""
Progress = Callable[[int], object]

TEXT_BLOCK = 1 << 16
DEEPEST = 256
COMPRESSED = {".gz", ".gzip", ".bz2", ".xz", ".zst", ".zstd"}


def decompressed(file: IO[bytes], path: Path) -> IO[bytes]:
    suffix = path.suffix.lower()
    if suffix in (".zst", ".zstd"):  # fsspec would need one more package for these
        return pyarrow.CompressedInputStream(file, "zstd")
    if suffix in COMPRESSED:
        codec = fsspec.utils.compressions[suffix[1:].replace("gzip", "gz")]
        return fsspec.compression.compr[codec](file, mode="rb")
    return file


def format_of(path: Path) -> str:
    """The suffix that names the format: `.jsonl` for `a.jsonl` and for `a.JSONL-0-of-2.gz`."""
    plain = Path(path.stem) if path.suffix.lower() in COMPRESSED else path
    return re.sub(r"-\d+-of-\d+$", "", plain.suffix.lower())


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
        if "too much memory for decoding" in str(error):
            raise DataError(
                f"{what} was compressed with a long window. Unpack it with `zstd -d --long=31`, "
                "and give the result, as it is or compressed again without --long."
            ) from None
        raise DataError(f"{what} cannot be read: {error}") from error


def text_blocks(path: Path, progress: Progress) -> Iterator[str]:
    if format_of(path) in NOT_TEXT:
        raise DataError(f"{path} cannot be read as it is. {NOT_TEXT[format_of(path)]}")
    with _open(path, progress, newline=None) as file:
        while block := file.read(TEXT_BLOCK):
            yield block


# JSON and CSV bypass `datasets`. Its readers guess types, which rewrites texts such as
# "2024-01-01" and "007", and they cannot name the line of a broken record.
def _json_lines_records(path: Path, progress: Progress) -> Records:
    with _open(path, progress, newline=None) as file:
        for number, line in enumerate(file, 1):
            if not line.isspace():
                # Files joined with `cat` have a byte-order mark in mid-stream.
                record = _parse_json(line.lstrip("\ufeff").rstrip(), path, number)
                yield f"{path}, line {number}", record


def _json_records(path: Path, progress: Progress) -> Records:
    # JSON Lines often go by the name .json: their first line is a whole object, and more follow.
    with _open(path, lambda _: None, newline=None) as file:
        lines = [line.strip() for line in itertools.islice(filter(str.strip, file), 2)]
    if not lines or (len(lines) == 2 and lines[0].startswith("{") and lines[0].endswith("}")):
        yield from _json_lines_records(path, progress)
        return
    with _open(path, progress, newline=None) as file:
        content = _parse_json(file.read(), path, 1)
    for number, record in enumerate(content if isinstance(content, list) else [content], 1):
        yield f"{path}, record {number}", record


def loads(text: str, place: str) -> Any:
    """`json.loads`, for values shallow enough that all code can walk them."""
    with contextlib.suppress(RecursionError):
        level = [value := json.loads(text)]
        if text.count("[") + text.count("{") <= DEEPEST:
            return value
        for _ in range(DEEPEST + 1):
            inner = [x.values() if type(x) is dict else x for x in level if type(x) in (dict, list)]
            if not inner:
                return value
            level = list(itertools.chain.from_iterable(inner))
    raise DataError(f"{place} holds JSON that is nested more than {DEEPEST} levels deep.")


def _parse_json(text: str, path: Path, first_line: int) -> Any:
    try:
        return loads(text, f"{path}, line {first_line}")
    except json.JSONDecodeError as error:
        place = f"line {first_line + error.lineno - 1}, column {error.colno}"
        near = text[max(0, error.pos - 20) : error.pos + 20]
        raise DataError(f"{path}, {place} is not valid JSON, near {near!r}: {error.msg}.") from None


def _csv_records(path: Path, progress: Progress) -> Records:
    csv.field_size_limit(2**31 - 1)
    with _open(path, progress, newline="") as file:
        lines = (line.replace("\r\n", "\n") for line in file)
        filled = (pair for pair in enumerate(lines, 1) if pair[1].strip(",;\t \r\n"))
        line, header = next(filled, (0, ""))
        # The header shows the file's dialect, since its names hold no separator.
        separator = "\t" if format_of(path) == ".tsv" else max(",;\t", key=header.count)
        _, *later_names = next(csv.reader([header], delimiter=separator)) or [""]
        reader = csv.reader(
            itertools.chain([header], lines),
            delimiter=separator,
            skipinitialspace=any(name.startswith(" ") for name in later_names),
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
                if cells and not _repeats_header(cells, columns):
                    yield f"{path}, line {line}", dict(zip(columns, cells))
                line = above + reader.line_num + 1
        except csv.Error as error:
            raise DataError(
                f"{path}, line {line} is not valid CSV: {error}. The header comes first, and a "
                f"text with {separator!r}, a quote or a line break stands in double quotes."
            ) from None


def _repeats_header(cells: list[str], columns: list[str]) -> bool:
    """As in files joined with `cat`. A lone cell may be a text, unless a new file's mark leads."""
    is_alike = [cell.strip('\ufeff" ') for cell in cells] == columns
    return is_alike and (len(cells) > 1 or cells[0].startswith("\ufeff"))


class _CountedFile(io.FileIO):
    progress: Progress

    def readinto(self, buffer: Any) -> int:
        self.progress(count := super().readinto(buffer) or 0)
        return count


@contextlib.contextmanager
def _open(path: Path, progress: Progress, newline: str | None) -> Iterator[IO[str]]:
    with reading(path), _CountedFile(path) as raw:
        raw.progress = progress
        with decompressed(io.BufferedReader(raw, TEXT_BLOCK), path) as file:
            yield io.TextIOWrapper(file, encoding="utf-8-sig", newline=newline)


RECORD_READERS = {
    **dict.fromkeys([".jsonl", ".ndjson", ".jsonlines", ".jl"], _json_lines_records),
    ".json": _json_records,
    ".csv": _csv_records,
    ".tsv": _csv_records,
}
TABLES = {".parquet": "parquet", ".pq": "parquet", ".arrow": "arrow", ".feather": "arrow"}
FORMATS = [".txt", ".text", ".md", *RECORD_READERS, *TABLES, ".npy"]
NOT_TEXT = {
    **dict.fromkeys([".zip", ".tar", ".tgz", ".7z", ".lz4"], "Unpack it, and give that."),
    **dict.fromkeys(
        [".bin", ".npy", ".npz", ".pt"], "Give token ids as a plain .npy or .bin file."
    ),
    **dict.fromkeys([".xls", ".xlsx", ".ods"], "Save it as CSV in UTF-8."),
}
