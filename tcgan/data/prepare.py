"""From a name, folder or archive to a prepared dataset, reusing one that already matches."""

import logging
import re
import warnings
from collections.abc import Callable, Sequence
from functools import cache, partial
from operator import attrgetter
from pathlib import Path
from typing import Literal, NamedTuple

from tcgan.config.schema.common import Selection
from tcgan.data.dataset import (
    DATA_FOLDER,
    DOWNLOADS,
    RULES,
    Dataset,
    Manifest,
    Origin,
    Remark,
    is_dataset,
    prepared_datasets,
)
from tcgan.data.groups import with_stated_groups
from tcgan.data.label_file import UnclearLabelsError, is_label_file
from tcgan.data.layout import Item
from tcgan.data.named import NAMED_SETS, ByHand
from tcgan.data.reading import of_classes, read_source
from tcgan.data.sources import Source, open_source
from tcgan.data.store import check_replaceable, check_untouched, no_images, patches_of, write_dataset
from tcgan.data.survey import suited_resolution, survey
from tcgan.errors import InputError, TakenError
from tcgan.system.download import Remote, fetch
from tcgan.system.storage import digest, file_digest, file_name, numbered
from tcgan.system.text import listing, printable, suggest

log = logging.getLogger(__name__)

DEFAULT_SIZES = 16, 32, 64, 128, 256

_KEYS_OF_NAMED_SETS = {"resolution", "classes", "class_names", "per_class", "holdout", "seed", "groups"}

LabelSource = Literal["classes", "optional", "none"] | Path


class EarlierRuns(NamedTuple):
    """How to know a dataset that earlier rules prepared for the same command, whose run must still resume."""

    sizes: Sequence[int]  # from which its resolution was chosen
    has_run: Callable[[Dataset], bool]


def prepare(
    source: str | Path,
    selection: Selection | None = None,
    *,
    copy: Path | None = None,
    out: Path | None = None,
    labels: LabelSource = "classes",
    overwrite: bool = False,
    strict: bool = False,
    sizes: Sequence[int] = DEFAULT_SIZES,
    keeps_shape: bool = True,
    earlier: EarlierRuns | None = None,
) -> Dataset:
    """Prepare a dataset's name, a folder or an archive.

    A named dataset is downloaded, unless `copy` is its archive or folder. `sizes` are the shorter sides
    from which one is chosen to suit the images. With `optional` labels, a layout whose classes are unclear has none.
    `strict` refuses a source in which any file would be skipped or altered.
    """
    selection = selection or Selection()
    ignore_classes = labels == "none"
    named = NAMED_SETS.get(source) if isinstance(source, str) else None
    label_file = labels if isinstance(labels, Path) else None
    changed = selection.model_dump(exclude_defaults=True).keys() - _KEYS_OF_NAMED_SETS
    if named and (label_file or changed or isinstance(selection.resolution, str)):
        raise InputError(
            f"{source} has its own labels and square cropping.", "Give its folder's path instead of its name."
        )
    if out and not is_dataset(out):
        check_replaceable(out, overwrite)

    def existing(matches: Callable[[Dataset], bool]) -> Dataset | None:
        if overwrite or (out and not is_dataset(out)):
            return None
        datasets = [Dataset(out)] if out else prepared_datasets()
        found = next((dataset for dataset in datasets if matches(dataset)), None)
        if found and strict:
            check_untouched(found.manifest)
        if found and found.manifest.held_out and found.manifest.twins_left_out is None:
            log.info("%s is from before twins were kept together. --overwrite prepares it again.", found.path)
        return found

    if named:
        name = identity = str(source)
        selection = selection.model_copy(update={"resolution": selection.resolution or named.resolution})
        wanted = identity, selection, ignore_classes
        asked_of = attrgetter("manifest.origin.source", "manifest.origin.selection", "manifest.origin.ignores_classes")
        if not copy and (found := existing(lambda dataset: asked_of(dataset) == wanted)):
            return found
        path = copy or _obtain(named.origin, name)
    else:
        path = _check_path(source, copy)
        identity = printable(str(path.resolve()))
        name = re.sub(
            r"(\.tar)?\.(zip|tar|tgz|gz|bz2|xz|npy|npz|parquet|arrow)$", "", Path(identity).name, flags=re.IGNORECASE
        )

    skipped: dict[str, str] = {}
    with open_source(path, selection.encoding) as files, warnings.catch_warnings(action="ignore"):
        groups = Path(selection.groups).expanduser()
        groups_file = [file_digest(groups)] if is_label_file(selection.groups) and groups.is_file() else []
        stamp = digest([files.stamp, label_file and label_file.is_file() and file_digest(label_file), *groups_file])

        if (
            earlier
            and not named
            and (found := existing(partial(_is_needed, earlier, files, identity, stamp, selection)))
        ):
            log.info("A run began on %s, as an earlier tcgan prepared it. Another --out starts afresh.", found.path)
            return found
        all_files = files.names
        if named:
            files, items = named.read(files)
        else:
            try:
                files, items = read_source(files, selection, not ignore_classes, label_file, skipped)
            except UnclearLabelsError:
                if labels != "optional":
                    raise
                files, items = read_source(files, selection, False, None, skipped)
                ignore_classes = True
        if label_file:  # which may lie among the images
            skipped = {name: why for name, why in skipped.items() if (path / name).resolve() != label_file.resolve()}
        if not items:
            raise no_images(files, skipped)
        items = with_stated_groups(items, selection.groups, label_file, all_files)
        items = of_classes(items, selection.class_names)
        if ignore_classes and named:
            items = [item._replace(label="") for item in items]
        has_masks = any(item.mask for item in items)
        look = cache(lambda: survey(files, items))
        if selection.resolution is None:
            suited = suited_resolution(look(), sizes, keeps_shape, patches_of(selection, has_masks) > 0)
            selection = selection.model_copy(update={"resolution": suited})
        origin = Origin(source=identity, selection=selection, ignores_classes=ignore_classes, stamp=stamp, rules=RULES)

        def is_current(dataset: Dataset) -> bool:
            own = dataset.manifest.origin
            if own.model_copy(update={"rules": RULES}) != origin:
                return False
            return own.rules == RULES or (_is_read_alike(dataset.manifest, items) and look().are_plain)

        if found := existing(is_current):
            return found
        name = _default_name(name, selection, ignore_classes)
        free = (p for p in numbered(DATA_FOLDER / name) if not p.exists() or (overwrite and is_dataset(p)))
        for place in [out] if out else free:
            check_replaceable(place, overwrite)
            try:
                dataset = write_dataset(files, items, skipped, name, origin, place, strict, overwrite)
                break
            except TakenError:
                # Jobs that start together prepare the same images, or others under the same name.
                if found := existing(is_current):
                    return found
                if out:
                    raise
    _warn(dataset)
    return dataset


def check_unambiguous(typed: str) -> None:
    if typed in NAMED_SETS and Path(typed).exists():
        raise InputError(
            f"{typed} is both a public dataset's name and a path here.",
            f"Write ./{typed} for your own images. If it is that dataset, run: tcgan prepare {typed} --from {typed}",
        )


def _obtain(origin: Remote | ByHand | Path, name: str) -> Path:
    if isinstance(origin, Path):
        return origin
    alternative = f", or name a copy with `tcgan prepare {name} --from PATH`"
    if isinstance(origin, Remote):
        return fetch(origin, DOWNLOADS, alternative)
    if not (path := DOWNLOADS / origin.name).exists():
        raise InputError(
            f"{name} cannot be downloaded by a program.",
            f"Get {origin.name} from {origin.site} and put it at {path.absolute()}{alternative}.",
        )
    return path


def _check_path(source: str | Path, copy: Path | None) -> Path:
    path = Path(source).expanduser()
    if not str(source) or not path.exists():
        raise InputError(
            f"{str(source)!r} is not a folder, an archive or a dataset's name.", suggest(path.name, NAMED_SETS)
        )
    if copy:
        raise InputError("--from goes with a dataset's name, not with a path.", "Leave it out.")
    if is_dataset(path):
        raise InputError(f"{path} is already prepared.", "Train on it, or prepare the original images again.")
    return path


def _is_needed(
    earlier: EarlierRuns, files: Source, source: str, stamp: str, selection: Selection, dataset: Dataset
) -> bool:
    origin = dataset.manifest.origin
    asked = selection.model_copy(update={"resolution": selection.resolution or dataset.manifest.resolution})
    if origin.rules == RULES or (origin.source, origin.stamp, origin.selection) != (source, stamp, asked):
        return False
    if not earlier.has_run(dataset):
        return False
    if selection.resolution:
        return True
    found = survey(files, list(map(Item, dataset.files())))
    return asked.resolution == suited_resolution(found, earlier.sizes, keeps_shape=False, is_patched=False)


def _is_read_alike(earlier: Manifest, items: list[Item]) -> bool:
    """Whether a dataset that earlier rules prepared has the classes and splits that its source gives now."""
    labels = {item.label for item in items} - {""}
    has_same_classes = set(earlier.classes) <= labels and bool(earlier.classes) == bool(labels)
    has_same_splits = bool(earlier.held_out) or not any(item.held_out for item in items)
    return has_same_classes and has_same_splits and not earlier.window and not any(item.mask for item in items)


def _default_name(name: str, selection: Selection, ignore_classes: bool) -> str:
    subsetted = selection.classes or selection.per_class
    parts = [
        file_name(name),
        subsetted and f"{selection.classes or 'all'}x{selection.per_class or 'all'}",
        selection.holdout and f"holdout{selection.holdout:g}",
        selection.groups != "twins" and ("ungrouped" if selection.groups == "none" else "grouped"),
        selection.seed and f"seed{selection.seed}",
        ignore_classes and "unlabelled",
        selection.fit == "pad" and "padded",
        selection.patches and f"{selection.patches}patches",
        f"{selection.resolution}px",
    ]
    return "-".join(str(part) for part in parts if part)


def _warn(dataset: Dataset) -> None:
    manifest = dataset.manifest
    if manifest.window:
        log.info("Values from %.6g to %.6g became black to white. --window sets others.", *manifest.window)
    for verb, remarks in (("Skipped", manifest.skipped), ("Kept, but", manifest.altered)):
        for reason, files in _by_reason(remarks).items():
            log.warning("%s %s: %s", verb, f"({reason})" if verb == "Skipped" else reason, listing(files, 5))
    if manifest.twins_left_out:
        log.info("%s images are not held out, since a twin of each is trained on.", f"{manifest.twins_left_out:,}")
    if manifest.held_out_overlap:
        log.warning(
            "%s of the source's held-out images have a twin, or a group, in training. Scores will leave them out.",
            f"{len(manifest.held_out_overlap):,}",
        )
    lacking = [
        name or "the images"
        for name, size in (manifest.held_out_classes or {"": manifest.held_out}).items()
        if not size
    ]
    if manifest.origin.selection.holdout and lacking:
        log.warning(
            "Nothing is held out of %s: there are too few images, or groups of twins. --groups none ignores twins.",
            listing(lacking, 5),
        )
    asked = manifest.origin.selection.per_class or 0
    sizes = manifest.classes
    if short := [f"{name} ({size})" for name, size in sizes.items() if size < max(asked, 2)]:
        log.warning("Classes with fewer than %d images: %s", max(asked, 2), listing(short, 5))
    elif sizes and max(sizes.values()) > 10 * min(sizes.values()):
        log.warning(
            "Classes range from %d to %d images. --per-class evens them, or train with --set data.balance=true.",
            min(sizes.values()),
            max(sizes.values()),
        )


def _by_reason(remarks: list[Remark]) -> dict[str, list[str]]:
    groups: dict[str, list[str]] = {}
    for remark in remarks:
        groups.setdefault(re.split(r":| \(", remark.reason)[0], []).append(remark.file)
    return groups
