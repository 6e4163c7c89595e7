"""Read Parquet, Arrow, saved and hub datasets through `datasets`, which is slow to import."""

import glob
import shutil
import tempfile
from pathlib import Path
from typing import Any

from minitrain.data.formats import DECOMPRESS, TABLES, Rows, format_of, reading


def dataset_rows(dataset: Any, name: object, wanted: set[str]) -> Rows:
    """The rows of a `datasets.Dataset` or `IterableDataset`. Unwanted cells are `...`."""
    dataset, columns = dataset.with_format(None), dataset.column_names or []
    if columns:  # the others may be images or sound, dear to decode
        dataset = dataset.select_columns(_among(columns, wanted) or columns[:1])
    batches, unread = dataset.iter(batch_size=256), dict.fromkeys(columns, ...)
    rows = (dict(zip(batch, cells)) for batch in batches for cells in zip(*batch.values()))
    for number, row in enumerate(rows, 1):
        yield f"{name}, row {number}", unread | {key: _without_nulls(row[key]) for key in row}


def table_rows(path: Path, wanted: set[str]) -> Rows:
    import datasets
    import pyarrow.parquet

    # Reading a local file should not report a download to the hub.
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False
    builder, options = TABLES[format_of(path)], dict[str, Any]()
    with reading(path), tempfile.TemporaryDirectory() as scratch:
        plain = _unpacked(path, Path(scratch)).absolute()
        if builder == "parquet":
            if not pyarrow.parquet.read_metadata(plain).num_rows:
                return
            schema = pyarrow.parquet.read_schema(plain)
            # Named here, since `datasets` refuses a file for one column of a type that it lacks.
            if read := _among(schema.names, wanted):
                narrow = pyarrow.schema(map(schema.field, read), schema.metadata)
                options = {"columns": read, "features": datasets.Features.from_arrow_schema(narrow)}
            options["batch_size"] = 256
        options |= {"data_files": glob.escape(str(plain)), "cache_dir": scratch}
        stream = datasets.load_dataset(builder, streaming=True, **options)
        yield from dataset_rows(stream["train"], path, wanted)


def _among(columns: list[str], wanted: set[str]) -> list[str]:
    return [column for column in columns if column.lower() in wanted]


def _without_nulls(cell: Any) -> Any:
    """A table gives every object the keys of all the others in its column, set to null."""
    if isinstance(cell, dict):
        return {key: _without_nulls(value) for key, value in cell.items() if value is not None}
    return [_without_nulls(item) for item in cell] if isinstance(cell, list) else cell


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
