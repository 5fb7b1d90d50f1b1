"""What the commands do, as functions. Each checks its arguments before it imports torch.

Bad input raises `InputError`, and any other expected failure `TcganError`. Notes go to the logger `tcgan`.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from os import PathLike, fspath
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, overload

from tcgan.config import registry
from tcgan.config.recipe import given, validate
from tcgan.config.request import Request, check_budget
from tcgan.config.sampling import (
    Location,
    SampleRequest,
    TopUp,
    TopUpMethod,
    Video,
    VideoFormat,
    check_flags,
    checked_seeds,
    variations_of,
)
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
    from tcgan.workflows.doctor.examination import Diagnosis
    from tcgan.workflows.evaluate.studies import StudyScores
    from tcgan.workflows.sample.images import Samples
    from tcgan.workflows.sample.model import Model
    from tcgan.workflows.train.one_run import Trained


@overload
def _path(location: Location) -> Path: ...
@overload
def _path(location: Location | None) -> Path | None: ...
def _path(location: Location | None) -> Path | None:
    return None if location is None else Path(location).expanduser()


def _source(location: Location) -> str | Path:
    """A string may be a dataset's name; a path never is."""
    return location if isinstance(location, str) else Path(location)


def _several[Item](items: str | Sequence[Item]) -> list[Item | str]:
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


def load(model: Location | None = None, *, raw_weights: bool = False, **sampling: Any) -> "Model":
    """A run's best snapshot, or a model file; by default the newest run's. Its `generate` gives PIL images.

    `sampling` is a GAN's `truncation` and `noise`, or a diffusion model's `sampler`, `steps`, `guidance`,
    `autoguidance` and `decoder`. `raw_weights` are the unaveraged ones of a run's newest snapshot.
    """
    from tcgan.workflows.sample.model import Model

    return Model(_path(model), given(**sampling), raw_weights)


def generate(
    model: Location | None = None,
    *,
    out: Location | None = None,
    count: int | None = None,
    per_class: int | None = None,
    classes: Sequence[str] = (),
    seed: int = 0,
    seeds: Sequence[int] | None = None,
    like: Location | Sequence[Location] | None = None,
    strength: float | None = None,
    mask: Location | None = None,
    blend: bool = False,
    mix_styles: bool = False,
    crossover: float | None = None,
    interpolate: Literal["latents", "classes"] | None = None,
    video: VideoFormat | None = None,
    seconds: float | None = None,
    fps: int | None = None,
    size: int | None = None,
    top_up: int | None = None,
    method: TopUpMethod | None = None,
    reject: bool = False,
    real: Location | None = None,
    training: Location | None = None,
    overwrite: bool = False,
    keep_copies: bool = False,
    boxes: Literal["yolo", "coco"] | None = None,
    **loading: Any,
) -> "Samples":
    """Write samples as PNG files with a grid and a manifest, as `tcgan sample` does. `loading` is as for `load`."""
    check_flags(locals() | {"seed": seed or None})
    pictures = [like] if isinstance(like, str | PathLike) else like
    asked = validate(
        SampleRequest,
        given(count=count, per_class=per_class, classes=list(map(str, _several(classes))), seed=seed, boxes=boxes)
        | given(seeds=None if seeds is None else checked_seeds(seeds), interpolate=interpolate)
        | given(variations=None if pictures is None else variations_of(pictures, strength, mask, blend))
        | given(crossover=(0.5 if crossover is None else crossover) if mix_styles else None)
        | given(video=validate(Video, given(video=video, seconds=seconds, fps=fps, size=size), "The options"))
        | given(top_up=_top_up(top_up, method, strength, reject), real=_path(real), training=_path(training))
        | given(out=_path(out), overwrite=overwrite, keep_copies=keep_copies),
        "The options",
    )
    from tcgan.workflows.sample.command import sample

    return sample(load(model, **loading), asked)


def _top_up(size: int | None, method: TopUpMethod | None, strength: float | None, reject: bool) -> TopUp | None:
    asked = given(size=size, method=method, strength=strength, reject=reject)
    return None if size is None else validate(TopUp, asked, "The options")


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
    method: TopUpMethod | None = None,
    strength: float | None = None,
    reject: bool = False,
    **sampling: Any,
) -> "Evaluation":
    """Score a model, or the images in `fake`, against real images. What is unset comes from the model's recipe.

    With `top_up`, say instead whether filling each class up to that many images helps a classifier.
    """
    from tcgan.runs.study import is_study

    check_flags({"top_up": top_up, "method": method, "strength": strength, "reject": reject})
    filling = _top_up(top_up, method, strength, reject)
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
    if filling:
        from tcgan.workflows.top_up.usefulness import usefulness

        return usefulness(_path(model), filling, how, _path(real), _path(training))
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


def export(
    source: Location | None, format: Literal["tcgan", "onnx", "diffusers", "stylegan"], out: Location
) -> "Exported":
    """Write a model as one file, a GAN as ONNX, a diffusion model for diffusers or a dataset as a zip, with a card."""
    from tcgan.interop import exporting

    return exporting.export(_path(source), format, _path(out))


def doctor() -> "Diagnosis":
    """Compare a step of each family on this device with the CPU's, and measure its speed and memory."""
    from tcgan.workflows.doctor.examination import examine

    return examine()
