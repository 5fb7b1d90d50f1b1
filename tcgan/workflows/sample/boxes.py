"""The boxes around what samples' masks mark, in the forms that detectors are trained from."""

import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
from PIL import Image

from tcgan.data.sample_manifest import manifest_rows, mask_file
from tcgan.errors import InputError
from tcgan.system.storage import replacing
from tcgan.workflows.sample.folder import SampleFolder

Form = Literal["yolo", "coco"]

COCO = "annotations.json"
YOLO_CLASSES = "classes.txt"
_FEWEST_PIXELS = 4  # a smaller speck gets no box
_COCO_INFO = {"description": "Drawn by tcgan"}


class Box(NamedTuple):
    """One connected region, in pixels."""

    left: int
    top: int
    width: int
    height: int
    area: int


class _Sample(NamedTuple):
    file: str
    label: int
    size: tuple[int, int]
    boxes: list[Box]


def boxes_of(is_marked: np.ndarray) -> list[Box]:
    from scipy import ndimage  # which would delay every other command

    regions, _ = ndimage.label(is_marked, np.ones((3, 3)))
    found = zip(ndimage.find_objects(regions), np.bincount(regions.ravel())[1:].tolist(), strict=True)
    return [
        Box(x.start, y.start, x.stop - x.start, y.stop - y.start, area)
        for (y, x), area in found
        if area >= _FEWEST_PIXELS
    ]


def _samples(folder: SampleFolder, names: Sequence[str]) -> Iterator[_Sample]:
    """Each sample in the manifest that still has its mask, so that several commands give one set."""
    labels = {name: label for label, name in enumerate(names)}
    for row in manifest_rows(folder.manifest.read_bytes()) or []:
        file = row[0].removeprefix("./")
        if (label := labels.get(file.rpartition("/")[0])) is not None:
            with suppress(FileNotFoundError), Image.open(folder.path / mask_file(file)) as mask:
                yield _Sample(file, label, mask.size, boxes_of(np.asarray(mask) > 0))


def _yolo_lines(sample: _Sample) -> str:
    width, height = sample.size
    return "".join(
        f"{sample.label} {(box.left + box.width / 2) / width:.6f} {(box.top + box.height / 2) / height:.6f} "
        f"{box.width / width:.6f} {box.height / height:.6f}\n"
        for box in sample.boxes
    )


def _coco(samples: Iterable[_Sample], classes: Sequence[str]) -> str:
    images: list[dict[str, Any]] = []
    annotations: list[dict[str, Any]] = []
    for sample in samples:
        images.append(
            {"id": len(images) + 1, "file_name": sample.file, "width": sample.size[0], "height": sample.size[1]}
        )
        for box in sample.boxes:
            links = {"id": len(annotations) + 1, "image_id": len(images), "category_id": sample.label + 1}
            annotations.append(links | {"bbox": box[:4], "area": box.area, "iscrowd": 0})
    categories = [{"id": label + 1, "name": name} for label, name in enumerate(classes)]
    return json.dumps({"info": _COCO_INFO, "images": images, "annotations": annotations, "categories": categories})


def _texts(
    form: Form, folder: SampleFolder, folders: Sequence[str], classes: Sequence[str]
) -> Iterator[tuple[Path, str]]:
    samples = _samples(folder, folders) if folder.manifest.exists() else iter(())
    if form == "coco":
        yield folder.path / COCO, _coco(samples, classes)
        return
    yield folder.path / YOLO_CLASSES, "".join(f"{' '.join(name.split())}\n" for name in classes)
    yield from (((folder.path / sample.file).with_suffix(".txt"), _yolo_lines(sample)) for sample in samples)


def check_free(
    form: Form, folder: SampleFolder, classes: Sequence[str], folders: Sequence[str], files: Iterable[str]
) -> None:
    """Refuse, before anything is drawn, to cover boxes that someone has written or corrected."""
    expected = dict(_texts(form, folder, folders, classes))
    new = [(folder.path / file).with_suffix(".txt") for file in files] if form == "yolo" else []
    for path in (path for path in (*expected, *new) if path.exists() and not folder.overwrite):
        if not _is_part_of(path.read_bytes(), expected.get(path, ""), form):
            raise InputError(f"{path} holds other boxes.", "Choose another --out, or add --overwrite.")


def _is_part_of(found: bytes, expected: str, form: Form) -> bool:
    """Samples that were drawn without boxes since may have been added to what is expected."""
    if form == "yolo":
        return found == expected.encode()
    whole = json.loads(expected)
    with suppress(ValueError, AttributeError, TypeError):
        return all(
            value == (whole.get(key, [])[: len(value)] if key != "info" else _COCO_INFO)
            for key, value in json.loads(found).items()
        )
    return False


def write_boxes(form: Form, folder: SampleFolder, classes: Sequence[str], folders: Sequence[str]) -> None:
    for path, text in _texts(form, folder, folders, classes):
        with replacing(path, durable=False) as draft:
            draft.write_bytes(text.encode())
