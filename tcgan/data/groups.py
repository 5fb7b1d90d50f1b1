"""Groups of images that show the same thing, and so must not be split between training and scoring."""

import re
from collections.abc import Collection, Iterable
from pathlib import Path

import numpy as np

from tcgan.data import label_file
from tcgan.data.layout import Item
from tcgan.data.splits import wrapper_of
from tcgan.data.twins import components
from tcgan.errors import InputError
from tcgan.system.text import listing, printable

_GIVE_PATTERN = r"Give a regular expression that finds a group's name in a file's path, such as 'patient\d+'."


def _is_pattern(groups: str) -> bool:
    return groups not in ("none", "twins") and not label_file.is_label_file(groups)


def with_stated_groups(items: list[Item], groups: str, labels: Path | None, all_files: Collection[str]) -> list[Item]:
    """Give items the groups that a pattern, a file of groups or the label file's `group` column states."""
    names = [item.file for item in items]
    if groups == "none":
        return items
    if _is_pattern(groups):
        if not (stated := groups_by_pattern(names, groups)):
            raise InputError(
                f"--groups {groups} matches none of the files, such as {listing(names, 1)}.", _GIVE_PATTERN
            )
    else:
        path = labels if groups == "twins" else Path(groups).expanduser()
        pairs = label_file.read_groups(path, is_optional=groups == "twins") if path else None
        if not pairs or not any(group for _, group in pairs):
            if groups == "twins":
                return items
            raise InputError(f"{path} states no groups.", label_file.form("group"))
        stated = label_file.match(pairs, names, wrapper_of(names), str(path), set(all_files).difference(names))
    return [item._replace(group=stated.get(item.file, item.group)) for item in items]


def groups_by_pattern(names: list[str], groups: str) -> dict[str, str]:
    """The group of each file that `--groups` matches, if that is a pattern."""
    if not _is_pattern(groups):
        return {}
    try:
        expression = re.compile(groups)
    except re.error as error:
        raise InputError(f"--groups {groups} is not a regular expression ({error}).", _GIVE_PATTERN) from None
    return {name: repr(match.groups() or match[0]) for name in names if (match := expression.search(printable(name)))}


def join_groups(numbers: np.ndarray, stated: Iterable[str]) -> np.ndarray:
    """Merge numbered groups wherever their images share a stated group. An empty name states none."""
    firsts: dict[str, int] = {}
    named = zip(numbers.tolist(), stated, strict=True)
    links = np.array([(number, firsts.setdefault(name, number)) for number, name in named if name], np.int64)
    return components(int(numbers.max()) + 1, *links.reshape(-1, 2).T)[numbers]
