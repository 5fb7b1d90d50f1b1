import base64
import io
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.ndimage import gaussian_filter

import tcgan
from tcgan.config.request import Request
from tcgan.config.schema.common import Selection
from tcgan.data.prepare import prepare
from tcgan.metrics.features import features_of
from tcgan.metrics.scores import frechet_distance
from tcgan.metrics.textures import contour_deficit, contour_extractor, texture_extractor, texture_gap
from tcgan.models.gan import objective
from tcgan.models.sampling import ImageSampler
from tcgan.report.plots import plots_of
from tcgan.runs.evaluation import MEASURES
from tcgan.runs.model_file import ModelInfo
from tcgan.runs.run import Run, RunRecord
from tcgan.runs.snapshots import ClassFindings, Findings, Snapshot
from tcgan.runs.verdict import judge_run, new_warnings
from tcgan.workflows.train import snapshot_check as check
from tests.helpers import TINY_GAN, picture, write_classes

RECIPE = Request(recipe="demo").draft


def snapshot(kimg, distance=1.0, settled=True, variety=1.0, ada_p=0.0, **changes):
    classes = {name: ClassFindings(distance=1, variety=variety) for name in ("cat", "dog")}
    usual = {
        "network": "pixels",
        "samples": 200,
        "accuracy": (0.8, 0.9),
        "chance": 0.5,
        "copy_rate": 0,
        "texture_gap": 0,
    }
    findings = Findings(distance=distance, classes=classes, **usual | {"measures": MEASURES} | changes)
    return Snapshot(file=str(kimg), steps=kimg, kimg=kimg, settled=settled, status={"ada_p": ada_p}, findings=findings)


def run_of(snapshots, recipe=RECIPE, classes=("cat", "dog")):
    run = Run(Path("run"), RunRecord(request={}, recipe=recipe, dataset="", snapshots=snapshots, classes=list(classes)))
    Path("run/snapshots").mkdir(parents=True, exist_ok=True)
    for one in snapshots:
        run.snapshot_path(one).touch()
    return run


def best_of(snapshots, recipe=RECIPE):
    return run_of(snapshots, recipe).best().kimg


def recipe_on_latents():
    Path("mine.toml").write_text('extends = ["base/auto-diffusion", "base/latents"]')
    return Request("diffusion", recipe="mine.toml").resolve()


def test_a_snapshot_that_memorises_is_warned_of_and_passed_over_though_the_audit_finds_no_copy():
    recipe = recipe_on_latents()
    history = [snapshot(kimg) for kimg in (1, 2, 3)]
    for one, overfitting in zip(history, (0.1, 0.28, 0.37), strict=True):
        one.status = {"overfitting": overfitting}
    assert not judge_run(run_of(history[:2], recipe)).warnings
    assert best_of(history, recipe) == 2
    verdict = judge_run(run_of(history, recipe))
    assert verdict.warnings["memorising"].startswith("Later, at 3 kimg: Memorising")
    assert "no fault" not in " ".join(verdict.remarks)


def test_on_latents_a_rising_distance_neither_warns_nor_chooses_an_early_snapshot():
    recipe = recipe_on_latents()
    history = [snapshot(kimg, distance) for kimg, distance in enumerate([284, 325, 353, 367], start=1)]
    assert best_of(history, recipe) == 4
    assert not judge_run(run_of(history, recipe)).warnings
    assert best_of([*history, snapshot(5, 300, copy_rate=0.5)], recipe) == 4


def test_best_is_past_the_transition_not_copying_and_under_one_protocol():
    history = [
        snapshot(1, 0.1, settled=False),
        snapshot(2, 2),
        snapshot(3, 2.1),
        snapshot(4, 3),
        snapshot(5, 0.1, copy_rate=0.5),
    ]
    assert best_of(history) == 3
    assert best_of(history, Request(recipe="food101").draft) == 2
    assert best_of([*history, snapshot(6, 50, network="inception")]) == 6
    assert best_of(history[:1]) == 1
    assert best_of([history[0], history[-1], snapshot(6, copy_rate=0.9)]) == 5


def test_findings_of_an_earlier_release_never_compete_with_new_ones_nor_reassure():
    old = snapshot(1, 0.1, measures=1, texture_gap=None, chance=None)
    assert best_of([old, snapshot(2, 5, copy_rate=0.5)]) == 2
    assert "tcgan 0.1" in judge_run(run_of([old])).remarks[1]
    assert "no fault" not in " ".join(judge_run(run_of([old])).sentences)
    plots = {plot.name: plot for plot in plots_of([[run_of([old, snapshot(2)])]])}
    assert [curve.points for curve in plots["copies"].curves] == [[(2, 0)]]
    assert [plots[name].curves[0].points for name in ("distance", "distance-2")] == [[(1, 0.1)], [(2, 1)]]


def test_each_warning_is_raised_once_when_it_starts():
    history = [
        snapshot(1, variety=0.1, settled=False, texture_gap=3),
        snapshot(2, variety=0.1, ada_p=0.8),
        snapshot(3, variety=0.1, ada_p=0.8),
        snapshot(4, variety=0.1, ada_p=0.8, copy_rate=0.4),
    ]
    raised = [[text[:7] for text in new_warnings(run_of(history[:length]))] for length in range(1, 5)]
    assert raised == [[], ["Collaps"], ["ADA's p"], ["Copying"]]


@pytest.mark.parametrize(
    ("distances", "last", "warnings", "remark"),
    [
        ([9, 5, 3], {}, [], "Still improving"),
        ([9, 3, 3], {}, [], "levelled off"),
        ([9, 3, 6], {}, ["worse"], "The best snapshot is at 2 kimg"),
        ([9, 3], {}, [], "too few checks"),
        ([9, 5, 3], {"texture_gap": 0.6, "accuracy": (0.5, 0.9)}, ["not learnt"], "best snapshot"),
        ([9, 5, 3], {"contour_deficit": 1.2}, ["not learnt"], "best snapshot"),
        ([9, 5, 3], {"variety": 2.5}, ["not learnt"], "best snapshot"),
        ([9, 5, 3], {"variety": 0.4}, ["repetitive"], "40% of the real images' variety"),
        ([9, 5, 3], {"accuracy": (0.52, 0.9)}, ["labels"], "52% of them in their class"),
        ([9, 5, 3], {"accuracy": (0.5, 0.52)}, [], "could not be measured"),
        ([9, 5, 3], {"copy_rate": 0.9}, ["copying"], "The best snapshot is at 2 kimg"),
    ],
)
def test_the_verdict_names_each_state(distances, last, warnings, remark):
    history = [snapshot(kimg, distance) for kimg, distance in enumerate(distances[:-1], start=1)]
    verdict = judge_run(run_of([*history, snapshot(len(distances), distances[-1], **last)]))
    assert list(verdict.warnings) == warnings
    assert remark in " ".join(verdict.remarks)
    assert not (warnings and "no fault" in " ".join(verdict.remarks))


@pytest.mark.parametrize(
    "name", ["demo", "food101", "animalface", "base/projected", "methods/conditional", "methods/biggan"]
)
@pytest.mark.parametrize("fault", [{"variety": 0.1}, {"accuracy": (0.5, 0.9)}])
def test_a_setting_that_a_remedy_names_is_accepted_and_changes_the_recipe(cli, name, fault):
    (text,) = judge_run(run_of([snapshot(1, **fault)], Request(recipe=name).draft)).warnings.values()
    advice = re.findall(r"--set \S+[^\s,]", text)
    assert advice or "resume" in text or "fades the labels in" in text
    command = ["train-gan", "--recipe", name, "--resolution", 32, "--dry-run"]
    assert all(cli.json(*command, *words.split()) != cli.json(*command) for words in advice)


def check_for(recipe, dataset):
    labels, manifest = dataset.labels("classes"), dataset.manifest
    shape = {"resolution": manifest.resolution, "channels": manifest.channels, "kimg": 0, "dataset_fingerprint": ""}
    return check.SampleCheck(
        dataset, labels, ModelInfo(recipe=recipe, classes=labels.names, class_sizes=labels.sizes, **shape), {}
    )


def replayed(monkeypatch, dataset, images_of):
    """The run that results when a check is shown these images."""

    class Replay(ImageSampler):
        def batches(self, seeds, labels):
            yield images_of(np.array(seeds), np.array(labels))

    monkeypatch.setattr(check, "make_sampler", lambda network, info, auxiliary_networks: Replay(None, info, None))
    run = run_of([snapshot(1)], classes=dataset.manifest.classes)
    run.last().findings = check_for(RECIPE, dataset)(torch.nn.Identity(), run.pictures(run.last()))
    run.save()
    return run


@pytest.mark.parametrize("fault", ["", "collapse", "copying", "labels", "speckle", "smears"])
def test_the_check_tells_good_samples_from_each_fault(monkeypatch, fault):
    dataset = prepare("demo", Selection(per_class=50, groups="none"))
    pool = np.array(dataset.pixels("train" if fault == "copying" else "heldout")).reshape(10, 50, 32, 32, 1)

    def images_of(seeds, labels):
        images = pool[seeds % 10 if fault == "labels" else labels, seeds % 50]
        if fault == "collapse":  # one bag, at many brightnesses
            images[labels == 1] = pool[1, 0] * np.linspace(0.3, 1, 50).reshape(-1, 1, 1, 1)
        if fault == "speckle":
            return (images + np.random.default_rng(0).normal(0, 30, images.shape)).clip(0, 255).astype(np.uint8)
        return gaussian_filter(images, (0, 2, 2, 0)) if fault == "smears" else images

    run = replayed(monkeypatch, dataset, images_of)
    warnings = judge_run(run).warnings
    expected = {"": [], "speckle": ["not learnt"], "smears": ["not learnt"]}.get(fault, [fault])
    assert list(warnings)[:1] == expected
    assert fault != "collapse" or "1 of 10 classes (bag)" in warnings["collapse"]
    assert fault or run.last().findings.variety == pytest.approx(1, abs=0.1)


def test_collapse_is_seen_among_many_classes_and_those_left_out_are_counted(monkeypatch):
    dataset = prepare(write_classes(Path("set"), dict.fromkeys(map(str, range(200)), 4) | {"single": 1}))

    def images_of(seeds, labels):
        return np.array([picture(seed if label < 20 else -label) for seed, label in zip(seeds, labels, strict=True)])

    verdict = judge_run(replayed(monkeypatch, dataset, images_of))
    assert "146 of 166 classes" in verdict.warnings["collapse"]
    assert "could not be measured for 35 of the 201 classes" in " ".join(verdict.remarks)


def test_a_report_holds_no_training_image_even_when_the_model_copies(monkeypatch):
    dataset = prepare(write_classes(Path("set"), {"a": 8, "b": 8}))
    pool = np.array(dataset.pixels()).reshape(2, 8, 16, 16, 3)
    run = replayed(monkeypatch, dataset, lambda seeds, labels: pool[labels, seeds % 8])
    run.record.request["the images"] = ""
    report = tcgan.write_report("run").path

    def colours_in(page):
        found = re.findall(r'base64,([^"]+)" alt="(?:Samples|Nearest|Through)', page.read_text(encoding="utf-8"))
        pictures = [np.asarray(Image.open(io.BytesIO(base64.b64decode(data)))) for data in found]
        return [bool(np.ptp(pixels, axis=2).any()) for pixels in pictures]

    assert colours_in(report) == [False]
    assert colours_in(Path("run/matches.html")) == [True, True]
    assert not np.ptp(np.load(run.pictures(run.last()).firsts), axis=3).any()


@pytest.mark.parametrize("size", [4, 20, 80])
def test_unseen_real_images_have_no_texture_gap_however_few_were_fitted(size):
    dataset = prepare("demo", Selection(per_class=size))
    extractor = texture_extractor(dataset.pixels())
    assert texture_gap(*(features_of(extractor, dataset.pixels(split)) for split in ("train", "heldout"))) < 0.08


def test_the_distance_on_textures_sees_a_blur():
    dataset = prepare("demo", Selection(per_class=50))
    extractor, fresh = texture_extractor(dataset.pixels()), dataset.pixels("heldout")
    real = features_of(extractor, dataset.pixels())
    sharp, blurred = (
        frechet_distance(real, features_of(extractor, x)) for x in (fresh, gaussian_filter(fresh, (0, 0.7, 0.7, 0)))
    )
    assert blurred > 3 * sharp


def test_a_check_is_sized_to_its_run(photos):
    dataset = prepare(photos, Selection(resolution=128))
    paper, short = (check_for(Request(recipe="food101", kimg=kimg).resolve(), dataset) for kimg in (8000, 80))
    assert (paper.wants_inception, paper.count > 20_000) == (True, True)
    assert (short.wants_inception, short.count) == (False, 250)


def test_warnings_reach_the_terminal_and_the_report(cli, photos, monkeypatch):
    monkeypatch.setattr(objective, "adjusted_probability", lambda p, sign, images, config: config.max_p)
    result = cli("train-gan", photos, "--kimg", 0.016, "--out", "run", *TINY_GAN)
    assert "stuck at its ceiling" in result.stderr
    assert "stuck at its ceiling" in Path("run/report.html").read_text(encoding="utf-8")


def test_scrambled_phases_keep_an_images_spectrum_but_lose_its_contours():
    dataset = prepare("demo", Selection(per_class=50))
    real, fresh = dataset.pixels(), np.array(dataset.pixels("heldout"))
    spectra = np.fft.fft2(fresh - 128.0, axes=(1, 2))
    turns = np.fft.fft2(np.random.default_rng(0).normal(size=fresh.shape), axes=(1, 2))
    smears = (np.fft.ifft2(spectra * turns / np.abs(turns), axes=(1, 2)).real / 2 + 128).clip(0, 255).astype(np.uint8)
    real, fresh, smears = (features_of(contour_extractor(), pixels) for pixels in (real, fresh, smears))
    assert abs(contour_deficit(real, fresh)) < 0.2 < 1 < contour_deficit(real, smears)
