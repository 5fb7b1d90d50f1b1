"""Images in Parquet and Arrow files, as Hugging Face's datasets are downloaded and saved."""

import io
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tcgan.data.formats import suffix_of
from tcgan.data.label_file import LABEL_HEADINGS, UnclearLabelsError, as_label, tidied
from tcgan.data.layout import Item, Reading
from tcgan.data.sources import TABLE_SUFFIXES, Source, UnreadableError, local_file
from tcgan.data.splits import role_of
from tcgan.errors import InputError
from tcgan.system.text import listing, suggest

_ROWS_AT_ONCE = 32
_MASK_COLUMNS = {"mask", "masks", "label", "labels", "annotation", "segmentation"}


class _Table:
    """One file, which is read a few rows at a time, from its start to its end."""

    def __init__(self, path: Path, name: str) -> None:
        self.path = path
        self.name = name
        self.is_parquet = suffix_of(name) == ".parquet"
        self.rewind()

    def rewind(self) -> None:
        self._batches: Iterator[Any] = iter(())
        self._batch: Any = ()
        self._start = 0
        self._column = ""

    def batches(self, columns: list[str] | None = None) -> Iterator[Any]:
        try:
            import pyarrow
            import pyarrow.parquet
        except ImportError:
            raise InputError(f"{self.name} needs tcgan's parquet extra.", "Run: pip install pyarrow") from None
        try:
            with self.path.open("rb") as file:
                if self.is_parquet:
                    reader = pyarrow.parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
                    self.schema = reader.schema_arrow
                    yield from reader.iter_batches(_ROWS_AT_ONCE, columns=columns, use_threads=False)
                else:
                    is_stream = file.read(6) != b"ARROW1"
                    file.seek(0 if is_stream else 8)
                    stream = pyarrow.ipc.open_stream(file)
                    self.schema = stream.schema
                    yield from stream
        except (pyarrow.ArrowException, OSError) as error:
            raise InputError(f"{self.name} is not a whole table ({error}).", "Download it again.") from None

    def image_columns(self) -> list[str]:
        first = next(self.batches(), None)
        row = first.slice(0, 1).to_pylist()[0] if first else {}
        return [
            key for key, cell in row.items() if isinstance(cell, bytes) or (isinstance(cell, dict) and "bytes" in cell)
        ]

    def labels(self, column: str) -> list[str]:
        """A column's cells, by the names that Hugging Face stores for its numbers. It writes -1 for no label."""
        try:
            names = list(json.loads(self.schema.metadata[b"huggingface"])["info"]["features"][column]["names"])
        except TypeError, LookupError, ValueError:
            names = []
        named = {-1: "", **dict(enumerate(names))}
        cells = (cell for batch in self.batches([column]) for cell in batch[column].to_pylist())
        return [as_label(named.get(cell, cell) if type(cell) is int else cell) for cell in cells]

    def cell(self, column: str, row: int) -> bytes:
        if column != self._column or row < self._start:
            self.rewind()
            self._column = column
            self._batches = self.batches([column])
        while row >= self._start + len(self._batch):
            self._start += len(self._batch)
            self._batch = next(self._batches)
        value = self._batch[column][row - self._start].as_py()
        data = value.get("bytes") if isinstance(value, dict) else value
        if not data:
            raise UnreadableError("its row holds no image")
        return data


def _label_column(table: _Table, images: list[str], asked: str | None) -> str | None:
    columns = [name for name in table.schema.names if name not in images]
    if asked and asked not in columns:
        raise UnclearLabelsError(f"{table.name} has no column {asked!r}.", suggest(asked, columns))
    named = [asked] if asked else [name for name in columns if name.lower() in LABEL_HEADINGS]
    named = named or [name for name in columns if name.lower().endswith("label")]
    if len(named) > 1:
        raise UnclearLabelsError(
            f"{table.name} has several columns of labels: {listing(named)}.", "Name one with --label-column."
        )
    return named[0] if named else None


def read_tables(source: Source, column: str | None, with_labels: bool) -> Reading | None:
    """Read each table's column of images, with its labels and masks. A file's name says which split it is."""
    files = [name for name in source.names if suffix_of(name) in TABLE_SUFFIXES]
    # The datasets library leaves the results of its own calls beside the data.
    tables = {n: _Table(local_file(source, n), n) for n in files if not n.rpartition("/")[2].startswith("cache-")}
    has_training = any(role_of(name) == "training" for name in tables)
    items: list[Item] = []
    names: list[str] = []
    for name, table in tables.items():
        if not (images := table.image_columns()):
            continue
        masks = [key for key in images if key.lower() in _MASK_COLUMNS] if len(images) > 1 else []
        if len(images) - len(masks) != 1 or len(masks) > 1:
            raise InputError(f"{name} has several columns of images: {listing(images)}.", "Save one, with any mask.")
        photographs = next(key for key in images if key not in masks)
        if with_labels and (heading := _label_column(table, images, column)):
            labels = [label for _, label in tidied([("", label) for label in table.labels(heading)], name)]
        else:
            labels = [""] * sum(map(len, table.batches([photographs])))
        is_held_out = has_training and role_of(name) != "training"
        own = [
            Item(f"{name}/{photographs}/{row}", label, is_held_out, mask=f"{name}/{masks[0]}/{row}" if masks else "")
            for row, label in enumerate(labels)
        ]
        items += own
        names += [item.file for item in own] + [item.mask for item in own if item.mask]
    reading: list[_Table] = []

    def fetch(name: str) -> io.BytesIO:
        file, key, row = name.rsplit("/", 2)
        if reading != [tables[file]]:  # only one file is open at a time
            for table in reading:
                table.rewind()
            reading[:] = [tables[file]]
        return io.BytesIO(tables[file].cell(key, int(row)))

    for table in tables.values():
        source.cleanup.callback(table.rewind)
    return (source._replace(names=names, fetch=fetch), items) if items else None
