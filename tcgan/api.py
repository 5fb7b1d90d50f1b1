"""What the commands do, as functions. Each checks its arguments before it imports torch.

Bad input raises `InputError`, and any other expected failure `TcganError`. Notes go to the logger `tcgan`.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from os import PathLike, fspath
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypeVar, overload

from tcgan.config import registry
from tcgan.config.recipe import given, validate
from tcgan.config.request import Request, check_budget
from tcgan.config.schema.common import Eval, Selection
from tcgan.errors import InputError

if TYPE_CHECKING:
    from tcgan.config.schema import Recipe
    from tcgan.data.dataset import Dataset
    from tcgan.interop.exporting import Exported
    from tcgan.interop.importing import Imported
    from tcgan.report.page import Report
    from tcgan.runs.evaluation import Evaluation
    from tcgan.workflows.cluster.label_sets import Clustering
    from tcgan.workflows.evaluate.studies import StudyScores
    from tcgan.workflows.sample.images import Samples
    from tcgan.workflows.sample.model import Model
    from tcgan.workflows.train.one_run import Trained

Location = str | PathLike[str]
Item = TypeVar("Item")


@overload
def _path(location: Location) -> Path: ...
@overload
def _path(location: Location | None) -> Path | None: ...
def _path(location: Location | None) -> Path | None:
    return None if location is None else Path(location).expanduser()


def _source(location: Location) -> str | Path:
    """A string may be a dataset's name; a path never is."""
    return location if isinstance(location, str) else Path(location)


def _several(items: str | Sequence[Item]) -> list[Item | str]:
    return [items] if isinstance(items, str) else list(items)


def prepare(
    source: Location,
    *,
    out: Location | None = None,
    copy: Location | None = None,
    resolution: int | str | None = None,
    classes: int | None = None,
    per_class: int | None = None,
    labels: Location = "classes",
    fit: Literal["crop", "pad"] = "crop",
    resample: Literal["lanczos", "nearest"] = "lanczos",
    background: str | None = None,
    window: Sequence[float] | None = None,
    patches: int | None = None,
    masks: str = "auto",
    splits: Literal["auto", "none"] = "auto",
    include: Sequence[str] = (),
    exclude: Sequence[str] = (),
    class_names: Sequence[str] = (),
    label_column: str | None = None,
    encoding: str | None = None,
    holdout: float | None = None,
    groups: Location | None = None,
    seed: int | None = None,
    overwrite: bool = False,
    strict: bool = False,
) -> "Dataset":
    """Turn a folder, an archive or a named dataset into a prepared dataset, or find the one that matches.

    `copy` is the command's `--from`, and `class_names` its `--class`. `labels` is "classes", "none" or a label file.
    """
    asked = given(resolution=resolution, classes=classes, per_class=per_class, holdout=holdout, seed=seed, fit=fit)
    asked |= given(groups=groups and fspath(groups), resample=resample, background=background, patches=patches)
    asked |= given(window=window and list(window), masks=masks, splits=splits, label_column=label_column)
    asked |= given(include=_several(include), exclude=_several(exclude), class_names=_several(class_names))
    asked |= given(encoding=encoding)
    selection = validate(Selection, asked, "The options")
    from tcgan.data import prepare as preparing

    if isinstance(source, str) and not copy:
        preparing.check_unambiguous(source)
    chosen: Any = labels if labels in ("classes", "none") else _path(labels)
    return preparing.prepare(
        _source(source), selection, copy=_path(copy), out=_path(out), labels=chosen, overwrite=overwrite, strict=strict
    )


def cluster(
    data: Location | None = None,
    *,
    k: int | str | None = None,
    encoder: Location | None = None,
    checkpoint: Location | None = None,
    recipe: Location | None = None,
    name: str | None = None,
    resolution: int | str | None = None,
    seed: int | None = None,
    kimg: float | None = None,
    minutes: float | None = None,
    settings: Mapping[str, Any] | None = None,
) -> "Clustering":
    """Add a label set of `k` clusters to a dataset. The budget and `settings` are for an encoder that is trained."""
    from tcgan.workflows import pipeline

    return pipeline.cluster(
        _source(data) if data else None,
        given(k=k, encoder=encoder and fspath(encoder), checkpoint=checkpoint and fspath(checkpoint), seed=seed),
        recipe=fspath(recipe) if recipe else None,
        name=name,
        resolution=resolution,
        training=pipeline.EncoderTraining(kimg, minutes, settings or {}),
    )


def _request(
    data: Location | None,
    family: str = "gan",
    recipe: Location | None = None,
    variant: str | None = None,
    out: Location | None = None,
    kimg: float | None = None,
    minutes: float | None = None,
    init: Location | None = None,
    settings: Mapping[str, Any] | None = None,
) -> Request:
    if family not in ("gan", "diffusion", "auto"):
        raise InputError(f"family cannot be {family!r}.", "Choose gan, diffusion or auto.")
    if family == "auto":
        if recipe:
            raise InputError("A recipe has its own family.", "Name that family.")
        request = _request(data, variant=variant, out=out, kimg=kimg, minutes=minutes, init=init, settings=settings)
        from tcgan.workflows.train.choice import with_family_chosen

        return with_family_chosen(request)
    from tcgan.runs.study import Study, has_several_runs

    source = _source(data) if data else None
    file = fspath(recipe) if recipe else None
    request = Request(family, source, file, _path(out), kimg, minutes, settings or {}, variant, init=_path(init))
    _ = Study(request) if has_several_runs(request) else request.draft
    return request


def train(
    data: Location | None = None,
    *,
    family: Literal["gan", "diffusion", "auto"] = "gan",
    recipe: Location | None = None,
    variant: str | None = None,
    out: Location | None = None,
    kimg: float | None = None,
    minutes: float | None = None,
    init: Location | None = None,
    settings: Mapping[str, Any] | None = None,
) -> "Trained":
    """Start a run, resume it, or leave it alone if it is finished.

    `settings` are a recipe's keys, such as {"data.labels": "clusters", "data.mirror": True, "seed": 1}. The
    family "auto" is the one that suits the images, as in `tcgan train`.
    """
    request = _request(data, family, recipe, variant, out, kimg, minutes, init, settings)
    from tcgan.workflows import pipeline

    return pipeline.train(request)


def resume(
    run: Location | None = None,
    *,
    kimg: float | None = None,
    minutes: float | None = None,
    settings: Mapping[str, Any] | None = None,
) -> "Trained":
    """Go on with a run, by default the newest, and add `kimg` or `minutes` to its length. Its schedules stay."""
    check_budget(kimg, minutes)
    from tcgan.workflows import pipeline

    return pipeline.resume(_path(run), kimg, minutes, settings or {})


def dry_run(data: Location | None = None, **arguments: Any) -> "list[tuple[Request, Recipe]]":
    """List each run that `train` would start with these arguments, with its resolved recipe."""
    request = _request(data, **arguments)
    from tcgan.workflows import pipeline

    return pipeline.dry_run(request)


def load(model: Location | None = None, **sampling: Any) -> "Model":
    """A run's best snapshot, or a model file; by default the newest run's. Its `generate` gives PIL images.

    `sampling` is a GAN's `truncation` and `noise`, or a diffusion model's `sampler`, `steps`, `guidance`,
    `autoguidance` and `decoder`.
    """
    from tcgan.workflows.sample.model import Model

    return Model(_path(model), given(**sampling))


def generate(
    model: Location | None = None,
    *,
    out: Location | None = None,
    count: int | None = None,
    per_class: int | None = None,
    top_up: int | None = None,
    real: Location | None = None,
    training: Location | None = None,
    classes: Sequence[str] = (),
    seed: int = 0,
    interpolate: Literal["latents", "classes"] | None = None,
    overwrite: bool = False,
    keep_copies: bool = False,
    boxes: Literal["yolo", "coco"] | None = None,
    **sampling: Any,
) -> "Samples":
    """Write samples as PNG files with a grid and a manifest, as `tcgan sample` does. `sampling` is as for `load`."""
    if len(amounts := given(count=count, per_class=per_class, top_up=top_up)) > 1 or (top_up and interpolate):
        raise InputError("--count, --per-class and --top-up each set the number of images.", "Give one of them.")
    if min(amounts.values(), default=1) < 1 or seed < 0:
        raise InputError("The number of images starts at 1, and the seed at 0.", "Raise it.")
    if real and not top_up:
        raise InputError("--real goes with --top-up.", "Leave it out.")
    if keep_copies and top_up:
        raise InputError("--top-up never keeps copies.", "Leave out --keep-copies.")
    if training and (keep_copies or interpolate):
        raise InputError("--keep-copies and --interpolate look for no copies.", "Leave out --training.")
    from tcgan.system import ranks
    from tcgan.workflows.sample.images import plain_order, top_up_order, write_samples
    from tcgan.workflows.sample.interpolate import walk

    loaded = load(model, **sampling)
    if boxes and (boxes not in ("yolo", "coco") or interpolate or loaded.info.extra != "mask"):
        raise InputError("--boxes is yolo or coco, for single samples of a model that draws masks.", "Leave it out.")
    names = _several(classes)
    if interpolate:
        return ranks.on_main(partial(walk, interpolate, loaded, _path(out), names, count or per_class, seed, overwrite))
    if top_up:
        order = top_up_order(loaded, names, seed, top_up, _path(real), _path(training))
    else:
        order = plain_order(
            loaded, names, seed, count, per_class, None if keep_copies else loaded.finder(_path(training))
        )
    return write_samples(loaded, order, _path(out), overwrite, boxes)


def evaluate(
    model: Location | None = None,
    *,
    metrics: Sequence[str] | None = None,
    features: str | None = None,
    samples: int | None = None,
    per_class: bool | None = None,
    real: Location | None = None,
    fake: Location | None = None,
    training: Location | None = None,
    split: Literal["train", "heldout"] | None = None,
    resize: Literal["paper", "clean"] = "paper",
    seed: int = 0,
    top_up: int | None = None,
    **sampling: Any,
) -> "Evaluation":
    """Score a model, or the images in `fake`, against real images. What is unset comes from the model's recipe.

    With `top_up`, say instead whether filling each class up to that many images helps a classifier.
    """
    from tcgan.runs.study import is_study

    if fake and (model or top_up or not real):
        raise InputError("--fake goes with --real, and without a model.", "Use: tcgan eval --real PATH --fake PATH")
    if top_up and (metrics or samples or per_class or split):
        raise InputError("--top-up has its own score and images.", "Leave out --metric, --samples and the like.")
    if model and is_study(_path(model)):
        raise InputError(f"{model} holds several runs.", "Name one of them, or use tcgan.evaluate_study.")
    asked = validate(Eval, given(metrics=metrics and _several(metrics), split=split), "The options")
    from tcgan.workflows.evaluate import scoring

    how = scoring.Scoring(asked.metrics, features, samples, per_class, split, resize, seed, given(**sampling))
    if real and fake:
        return scoring.evaluate_images(_path(real), _path(fake), how, _path(training))
    if top_up:
        from tcgan.workflows.evaluate.usefulness import usefulness

        return usefulness(_path(model), top_up, how, _path(real), _path(training))
    return scoring.evaluate(_path(model), how, _path(real), _path(training))


def evaluate_study(study: Location, **options: Any) -> "StudyScores":
    """Score each finished run of a recipe's variants, with `evaluate`'s options, and tabulate all their scores."""
    from tcgan.workflows.evaluate.studies import score_study

    return score_study(_path(study), partial(evaluate, **options))


def load_plugin(file: Location) -> None:
    """Run a Python file that registers networks or loss terms, as `--plugin` does. Give it only code that you trust."""
    registry.load_plugin(_path(file))


def write_report(*runs: Location, out: Location | None = None) -> "Report":
    """Write one HTML page on runs, or on folders of runs; by default on the newest."""
    from tcgan.report import page

    return page.write_report([_path(run) for run in runs], _path(out))


def import_model(
    source: Location, out: Location, *, flags: str | None = None, class_names: Sequence[str] = ()
) -> "Imported":
    """Convert a StyleGAN2 pickle, one of OpenAI's checkpoints, or a diffusers folder or hub name."""
    from tcgan.interop import importing

    return importing.import_model(fspath(source), _path(out), flags, _several(class_names))


def export(source: Location | None, format: Literal["onnx", "diffusers", "stylegan"], out: Location) -> "Exported":
    """Write a GAN as ONNX, a diffusion model for diffusers, or a prepared dataset as a StyleGAN zip, with a card."""
    from tcgan.interop import exporting

    return exporting.export(_path(source), format, _path(out))
