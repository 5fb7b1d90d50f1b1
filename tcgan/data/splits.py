"""Folders that divide a source into training and held-out images, whatever they are called."""

import logging
import os
import re
from collections.abc import Collection, Iterable
from typing import Literal, NamedTuple

from tcgan.errors import InputError
from tcgan.system.text import listing, printable

log = logging.getLogger(__name__)

Role = Literal["training", "held out", "unknown"]

_TRAINING = {"train", "training", "trainset", "trainval", "trainingset", "traindata"}
_HELD_OUT = {
    *("val", "valid", "validation", "valset", "dev", "eval", "evaluation"),
    *("test", "testing", "testset", "testdata", "holdout", "heldout"),
}
SPLIT_WORDS = _TRAINING | _HELD_OUT
_FILLERS = {"set", "data", "dataset", "split", "image", "images", "img", "imgs", "files", "folder"}
_MOST_UNKNOWN_SIBLINGS = 2


class Place(NamedTuple):
    """Where an image lies among the splits."""

    role: Role
    path: str  # without the split's folder


def words_of(name: str) -> list[str]:
    """Split a name at punctuation, digits and capitals."""
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+|[^\W\d_]+", name)]


def role_of(name: str) -> Role:
    words = set(words_of(name))
    return "training" if words & _TRAINING else "held out" if words & _HELD_OUT else "unknown"


def wrapper_of(names: Iterable[str]) -> str:
    """The folders that all the names share, with a closing slash."""
    shared = os.path.commonprefix(list(names))  # noqa: RUF071
    return shared[: shared.rfind("/") + 1]


def _qualifier(folder: str) -> str:
    """What a folder's name says besides its split, as `cats` in `cats_train`."""
    return "_".join(w for w in words_of(folder) if w not in SPLIT_WORDS and w not in _FILLERS and not w.isdecimal())


def _by_folder(paths: Iterable[str]) -> dict[str, list[str]]:
    folders: dict[str, list[str]] = {}
    for path in paths:
        folder, slash, rest = path.partition("/")
        folders.setdefault(folder if slash else "", []).append(rest or path)
    return folders


def _roles(folders: dict[str, list[str]]) -> dict[str, Role] | None:
    """The roles of sibling folders, or None if they are classes, among which there may well be trains."""
    roles = {folder: role_of(folder) for folder in folders}
    training = [folder for folder, role in roles.items() if role == "training"]
    qualifiers = set(map(_qualifier, training))
    for folder in (folder for folder, role in roles.items() if role == "held out"):
        if "" not in qualifiers and _qualifier(folder) not in {"", *qualifiers}:
            roles[folder] = "unknown"
    unknown = [folder for folder, role in roles.items() if role == "unknown" and folder]
    is_paired = "held out" in roles.values()
    if not training or not (is_paired or "" in qualifiers):
        return None
    if len(unknown) <= _MOST_UNKNOWN_SIBLINGS:
        inner = {folder: _by_folder(folders[folder]).keys() - {""} for folder in (training[0], *unknown)}
        if is_paired or all(inner[folder] & inner[training[0]] for folder in unknown):
            return roles
        if inner[training[0]] and not any(inner[folder] for folder in unknown):
            return roles
    if len(unknown) > 1 and not is_paired:
        return None
    raise InputError(
        f"Are {listing(map(printable, sorted(folders.keys() - {''})), 6)} splits or classes?",
        f"For classes, use --splits none. To train on one split, use --include {printable(training[0])}. "
        "A folder whose name says test or val is held out.",
    )


def places_of(images: Collection[str]) -> dict[str, Place] | None:
    """Divide images by split folders at the top, or within every class's folder; None if there are none."""
    wrapper = wrapper_of(images)
    tops = _by_folder(name[len(wrapper) :] for name in images)
    parents = {"": tops}
    if not _roles(tops):
        parents = {f"{top}/": _by_folder(paths) for top, paths in tops.items()}
        if not all({"training", "held out"} <= set(map(role_of, folders)) for folders in parents.values()):
            return None
    places: dict[str, Place] = {}
    named: dict[Role, set[str]] = {"training": set(), "held out": set(), "unknown": set()}
    for parent, folders in parents.items():
        if not (roles := _roles(folders)):
            return None
        are_classes = len({_qualifier(folder) for folder, role in roles.items() if role == "training"}) > 1
        for folder, paths in folders.items():
            named[roles[folder]].add(printable(folder))
            start = f"{wrapper}{parent}{folder}/" if folder else wrapper + parent
            kept = f"{parent}{_qualifier(folder) or folder}/" if are_classes else parent
            places |= {start + path: Place(roles[folder], kept + path) for path in paths}
    others = sorted((named["held out"] | named["unknown"]) - {""})
    log.info("Training on %s, and not on %s.", listing(sorted(named["training"])), listing(others) or "anything else")
    return places
