"""Label files as people write them: CSV, JSON Lines, and StyleGAN's dataset.json."""

import csv
import io
import logging
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import cache
from itertools import chain, islice
from pathlib import Path
from typing import Any

from pydantic import BaseModel, StrictInt, TypeAdapter, ValidationError

from tcgan.data.formats import IMAGE_SUFFIXES, suffix_of
from tcgan.errors import InputError
from tcgan.system.text import listing, printable, suggest

log = logging.getLogger(__name__)

MOST_BYTES = 2**30
_MOST_TITLE_ROWS = 10
_FILE_HEADINGS = (
    "file",
    "filename",
    "file_name",
    "path",
    "filepath",
    "file_path",
    "image",
    "image_name",
    "image_id",
    "id",
)
LABEL_HEADINGS = ("label", "labels", "class", "class_name", "category", "cluster", "target")
_GROUP_HEADINGS = ("group", "group_id")
_JSON_FORM = 'It must read {"labels": [["path.png", 0], …]}, one integer an image.'

_RECORD = TypeAdapter(dict[str, Any])

Pairs = list[tuple[str, str]]


class UnclearLabelsError(InputError):
    """The images' classes cannot be told."""


class _StyleGanLabels(BaseModel):
    labels: list[tuple[str, StrictInt | str]] | None
    class_names: list[str] = []  # as `tcgan export` adds them


def form(column: str = "label") -> str:
    return f"Give two columns, file and {column}, with one row an image."


def is_label_file(text: str) -> bool:
    return suffix_of(text) in (".csv", ".tsv", ".txt", ".json", ".jsonl")


def _contents(path: Path) -> bytes:
    if not path.is_file():
        raise InputError(f"There is no file {path}.", "Give the path of a CSV or JSON file.")
    if path.stat().st_size > MOST_BYTES:
        raise InputError(f"{path} is larger than 1 GiB, so it is not a label file.", form())
    return path.read_bytes()


def read(path: Path, column: str | None = None) -> Pairs | None:
    return parse(_contents(path), str(path), column)


def read_groups(path: Path, is_optional: bool) -> Pairs | None:
    """Read files and their groups. In a file of labels, where groups are optional, their column needs its heading."""
    if suffix_of(path.name) == ".json" and is_optional:
        return None
    rows = _rows(_text(_contents(path), str(path)), str(path))
    headings = set(map(_heading, rows[0] if rows else []))
    if is_optional and not (headings & set(_GROUP_HEADINGS) and headings & set(LABEL_HEADINGS)):
        return None
    return _from_table(rows, str(path), _GROUP_HEADINGS)


def _text(data: bytes, name: str) -> str:
    try:
        text = data.decode("utf-8-sig")
        if "\0" in text:
            raise UnicodeError
    except UnicodeError:
        raise UnclearLabelsError(
            f"{name} is not UTF-8 text.", 'Save it as UTF-8; in a spreadsheet, "CSV UTF-8".'
        ) from None
    return text


def parse(data: bytes, name: str, column: str | None = None) -> Pairs | None:
    """Read files and their labels, as written. The result is None if the file says that there are no labels."""
    text = _text(data, name)
    if suffix_of(name) != ".json":
        return _labels_in(_rows(text, name), name, column)
    try:
        stored = _StyleGanLabels.model_validate_json(text)
    except ValidationError as error:
        fault = error.errors()[0]["msg"]
        raise UnclearLabelsError(f"{name} is not a StyleGAN label file ({fault}).", _JSON_FORM) from None
    names: dict[int | str, str] = dict(enumerate(stored.class_names))
    return None if stored.labels is None else [(file, names.get(label, str(label))) for file, label in stored.labels]


def _labels_in(rows: list[list[str]], name: str, column: str | None) -> Pairs:
    pairs = _from_column(rows, name, column) if column else _from_one_hot(rows, name) or _from_table(rows, name)
    return tidied(pairs, name)


def parse_metadata(data: bytes, name: str, column: str | None) -> Pairs:
    """Read a table that was found among the images, and that may as well hold captions or boxes."""
    rows = _rows(_text(data, name), name)
    headings = set(map(_heading, rows[0] if rows else []))
    has_labels = column or headings & set(LABEL_HEADINGS) or _from_one_hot(rows, name)
    if headings & set(_FILE_HEADINGS) and has_labels:
        return _labels_in(rows, name, column)
    starts = listing(rows[0], 10) if rows else "nothing"
    log.info("No classes are taken from %s, which starts with %s. --label-column names their column.", name, starts)
    return []


def tidied(pairs: Pairs, name: str) -> Pairs:
    """Spell whole numbers one way, as a spreadsheet may not, and refuse cells that hold several labels."""
    labels = {label for _, label in pairs} - {""}
    # The first row may be a heading that is not known as one.
    if all(re.fullmatch(r"(-?[0-9]+(\.0+)?)?", label) for _, label in pairs[len(pairs) > 1 :]):
        return [(file, re.sub(r"^(-?[0-9]+)\.0+$", r"\1", label)) for file, label in pairs]
    for separator, least in ((r"\s*[|;]\s*", 1), (r"\s*,\s*", 1), (" ", 2)):
        split = {label: frozenset(re.split(separator, label.strip("[]"))) for label in labels}
        spellings = Counter(split.values())
        is_plain = all if least > 1 or "," in separator else any
        several = sorted(
            label
            for label, parts in split.items()
            if len(parts) > 1
            and (re.fullmatch(r"\[.+,.+\]", label) or spellings[parts] > 1 or is_plain(p in labels for p in parts))
        )
        if len(several) >= least:
            raise _several_labels(name, several)
    return pairs


def _several_labels(name: str, examples: Iterable[str]) -> UnclearLabelsError:
    return UnclearLabelsError(
        f"Cells of {name} hold several labels: {listing(examples)}.",
        "Give each image one label, or write a combination as one name, such as A+B. --labels none uses no labels.",
    )


def as_label(value: object) -> str:
    """A typed cell as text. A list of one label is that label."""
    if isinstance(value, list) and len(value) < 2:
        return as_label(value[0] if value else None)
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    return "" if value is None else str(value)


def _json_rows(text: str, name: str) -> list[list[str]]:
    try:
        records = [_RECORD.validate_json(line) for line in text.split("\n") if line.strip()]
    except ValidationError as error:
        fault = error.errors()[0]["msg"]
        raise UnclearLabelsError(f"{name} is not JSON Lines ({fault}).", "Write one object a line.") from None
    headings = list(dict.fromkeys(chain.from_iterable(records)))
    return [headings, *([as_label(record.get(key)) for key in headings] for record in records)] if headings else []


def _rows(text: str, name: str) -> list[list[str]]:
    if suffix_of(name) == ".jsonl":
        return _json_rows(text, name)
    text = text.lstrip("\r\n ")
    if text.lower().startswith("sep="):  # Excel's hint
        text = text[5:]

    def rows(delimiter: str) -> Iterable[list[str]]:
        reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
        return _below_any_title(cells for row in reader if any(cells := [cell.strip() for cell in row]))

    try:
        # The one that gives the most rows as many cells as the first, since names may hold the others.
        def fit(delimiter: str) -> tuple[bool, int]:
            first = list(islice(rows(delimiter), 200))
            if not first or len(first[0]) < 2:
                return False, 0
            is_named = any(_heading(cell) in _FILE_HEADINGS or suffix_of(cell) in IMAGE_SUFFIXES for cell in first[0])
            return is_named, sum(len(row) == len(first[0]) for row in first)

        return list(rows(max(",;\t|", key=fit)))
    except csv.Error as error:
        raise UnclearLabelsError(f"{name} is not a CSV file ({error}).", form()) from None


def _below_any_title(rows: Iterator[list[str]]) -> Iterable[list[str]]:
    first = list(islice(rows, _MOST_TITLE_ROWS))
    for start, headings in enumerate(set(map(_heading, row)) for row in first):
        if headings & set(_FILE_HEADINGS) and headings & {*LABEL_HEADINGS, *_GROUP_HEADINGS}:
            return chain(first[start:], rows)
    start = next(
        (n for n, row in enumerate(first) if len(row) > 2 and set(map(_heading, row)) & set(_FILE_HEADINGS)), 0
    )
    return chain(first[start:], rows)


def _heading(cell: str) -> str:
    return cell.lower().replace(" ", "_")


def _from_column(rows: list[list[str]], name: str, column: str) -> Pairs:
    headings = list(map(_heading, rows[0] if rows else []))
    if _heading(column) not in headings:
        raise UnclearLabelsError(f"{name} has no column {column!r}.", suggest(column, rows[0] if rows else []))
    others = [place for place, heading in enumerate(headings) if heading != _heading(column)]
    with_images = [place for place, cell in enumerate(rows[-1]) if suffix_of(cell) in IMAGE_SUFFIXES]
    known = [headings.index(heading) for heading in _FILE_HEADINGS if heading in headings]
    if not (files := [place for place in (*with_images, *known, *others) if place in others]):
        raise UnclearLabelsError(f"{name} has no column of files.", form(column))
    renamed = [
        "file" if place == files[0] else "other" if place in others else "label" for place in range(len(headings))
    ]
    return _from_table([renamed, *rows[1:]], name)


def _from_one_hot(rows: list[list[str]], name: str) -> Pairs:
    """Read a table with a column of 0 and 1 for each class; nothing for any other table."""
    headings = list(map(_heading, rows[0] if len(rows) > 1 else []))
    files = [headings.index(heading) for heading in _FILE_HEADINGS if heading in headings]
    if not files or set(headings) & {*LABEL_HEADINGS} or any(len(row) < len(headings) for row in rows):
        return []
    others = [place for place, heading in enumerate(headings) if heading and heading not in _FILE_HEADINGS]
    columns = [place for place in others if all(row[place] in ("0", "1", "0.0", "1.0") for row in rows[1:])]
    if len(columns) < 2:
        return []
    chosen = [(row[files[0]], [rows[0][place] for place in columns if float(row[place])]) for row in rows[1:]]
    if columns != others and any(len(classes) != 1 for _, classes in chosen):
        return []  # they are flags among other facts
    if several := [f"{file} ({', '.join(classes)})" for file, classes in chosen if len(classes) > 1]:
        raise _several_labels(name, several)
    return [(file, as_label(classes)) for file, classes in chosen]


def _from_table(rows: list[list[str]], name: str, wanted: Sequence[str] = LABEL_HEADINGS) -> Pairs:
    if not rows:
        raise UnclearLabelsError(f"{name} is empty.", form(wanted[0]))
    headings = list(map(_heading, rows[0]))
    files, labels = ([headings.index(h) for h in known if h in headings] for known in (_FILE_HEADINGS, wanted))
    width = max(place for place, cell in enumerate(rows[0], start=1) if cell)
    remedy = form(wanted[0]) + (" Or name one with --label-column." if wanted == LABEL_HEADINGS else "")
    names_an_image = [suffix_of(cell) in IMAGE_SUFFIXES for cell in rows[0]]
    if files and labels:
        if sum(heading in wanted for heading in headings) > 1:
            raise UnclearLabelsError(f"{name} has several columns of labels: {listing(rows[0], 10)}.", remedy)
        file_column = files[0]
        label_column = labels[0]
        rows = rows[1:]
    elif width == 2:
        has_headings = not any(names_an_image) and bool(files or labels or suffix_of(rows[-1][0]) in IMAGE_SUFFIXES)
        file_column = files[0] if files and has_headings else int(labels == [0] if has_headings else names_an_image[1])
        label_column = 1 - file_column
        rows = rows[has_headings:]
    else:
        raise UnclearLabelsError(
            f"Which of the columns of {name} are the file and the label? It starts: {listing(rows[0], 10)}.",
            remedy,
        )
    if long := [row[file_column] for row in rows if any(row[width:])]:
        raise UnclearLabelsError(
            f"{len(long):,} rows of {name} have more cells than its first: {listing(long)}.",
            "An image can have one label. Put quotes around a name that holds the separator.",
        )
    return [(row[file_column], row[label_column]) for row in (row + [""] * width for row in rows)]


def _key(path: str) -> str:
    parts = unicodedata.normalize("NFC", path).replace("\\", "/").split("/")
    return "/".join(part for part in parts if part not in ("", "."))


def _tails(path: str) -> Iterable[str]:
    parts = path.split("/")
    return ("/".join(parts[start:]) for start in range(len(parts)))


class _Finder:
    """Finds an image by its path or the end of it, with or without its extension; then by a longer path."""

    def __init__(self, images: Collection[str], wrapper: str, fold: Callable[[str], str]) -> None:
        self.fold = fold
        self.whole: dict[str, str | None] = {}  # None where several images answer to it
        self.ends: dict[str, str | None] = {}
        for image in images:
            name = fold(_key(printable(image)))
            for form in {name, name[: len(name) - len(suffix_of(name))]}:
                for index, keys in (
                    (self.whole, {form, form.removeprefix(fold(printable(wrapper)))}),
                    (self.ends, _tails(form)),
                ):
                    for key in keys:
                        index[key] = image if index.setdefault(key, image) == image else None

    def find(self, written: str) -> list[str | None]:
        """The image; None if several could be meant; nothing if none is."""
        key = self.fold(_key(written))
        tries = [(self.whole, key), (self.ends, key), *((self.whole, tail) for tail in _tails(key))]
        return [index[key] for index, key in tries if key in index][:1]


def match(
    pairs: Pairs,
    images: Sequence[str],
    wrapper: str,
    name: str,
    unusable: Collection[str],
    training: Sequence[str] = (),
) -> dict[str, str]:
    """Find each image's label. Rows may also name `unusable` files, and are then passed over.

    A row that could mean several images means the one in `training`, if only one is.
    """
    files = [*images, *unusable]
    labels = dict[str, str]()
    exact = _Finder(files, wrapper, str)
    folded = cache(lambda: _Finder(files, wrapper, str.casefold))
    preferred = cache(lambda: _Finder(training, wrapper, str.casefold))
    unmatched = []
    unclear = []
    conflicts = []
    for written, label in ((file, " ".join(printable(label).split())) for file, label in pairs):
        found = exact.find(written) or folded().find(written)
        if found == [None]:
            found = preferred().find(written) or found
        if not found:
            unmatched.append(written)
        elif found[0] is None:
            unclear.append(written)
        elif label and labels.setdefault(found[0], label) != label:
            conflicts.append(f"{written} ({labels[found[0]]}, {label})")
    if pairs and unmatched[:1] == [pairs[0][0]] and all(label != pairs[0][1] for _, label in pairs[1:]):
        is_heading = suffix_of(pairs[0][0]) not in IMAGE_SUFFIXES
        del unmatched[:is_heading]
    for faults, what, remedy in (
        (unmatched, "rows that name no image", "Correct those paths, or remove the rows."),
        (unclear, "rows that could mean several images", "Write their whole paths within the source."),
        (conflicts, "images with two labels", "An image can have one label."),
    ):
        if faults:
            raise UnclearLabelsError(f"{name} has {len(faults):,} {what}: {listing(faults)}.", remedy)
    return labels
