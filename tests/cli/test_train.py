from pathlib import Path

import pytest

import tcgan
from tcgan.errors import UnavailableError
from tcgan.models.diffusion import family
from tcgan.models.gan import projected
from tcgan.runs.run import Run
from tcgan.workflows.train import choice, defaults
from tests.helpers import write_classes

pytestmark = pytest.mark.usefixtures("stand_in")


@pytest.fixture
def latents_on_any_set(monkeypatch):
    monkeypatch.setattr(choice, "_reason_to_fall_back", lambda request, dataset: None)


def images_of(side, count=6):
    return write_classes(Path(f"photos{side}"), {"cat": 3, "dog": count - 3}, size=(side, side))


def recipe_for(data, family="auto", **arguments):
    ((_, recipe),) = tcgan.dry_run(data, family=family, **arguments)
    return recipe


@pytest.mark.parametrize(
    ("side", "expected"), [(20, ("gan", 16)), (80, ("gan", 32)), (120, ("diffusion", 128)), (600, ("diffusion", 128))]
)
def test_the_family_and_the_size_follow_the_images(latents_on_any_set, side, expected):
    recipe = recipe_for(images_of(side))
    assert (recipe.family, recipe.data.resolution) == expected
    assert recipe.is_on_latents == (recipe.family == "diffusion")
    assert recipe.train.minutes == 10
    assert len(list(Path("data").iterdir())) == 1


@pytest.mark.parametrize(
    ("count", "arguments", "expected"),
    [
        (100, {}, "gan"),
        (101, {}, "diffusion"),
        (101, {"minutes": 1}, "gan"),
        (101, {"kimg": 1}, "diffusion"),
    ],
)
def test_few_images_or_too_many_to_encode_get_the_anchored_gan(random_backbone, count, arguments, expected):
    recipe = recipe_for(images_of(128, count), **arguments)
    assert (recipe.family, recipe.data.resolution) == (expected, 128)


def test_a_long_run_on_few_images_gets_no_wider_network(latents_on_any_set):
    assert recipe_for(images_of(128), kimg=5000).model == recipe_for("photos128", kimg=50).model


@pytest.mark.parametrize(("kimg", "guide_kimg"), [(20, 5), (100, 18), (1000, 70)])
def test_a_short_runs_guide_has_had_time_to_learn(kimg, guide_kimg):
    assert recipe_for(images_of(128), "diffusion", kimg=kimg).diffusion.guide_kimg == pytest.approx(guide_kimg)


@pytest.mark.parametrize("labels", ["classes", "none"])
@pytest.mark.parametrize(("count", "strength"), [(199, 1.5), (200, 3)])
def test_few_images_are_guided_gently(count, strength, labels):
    recipe = recipe_for(images_of(64, count), "diffusion", settings={"data.resolution": 64, "data.labels": labels})
    assert recipe.sampling.autoguidance == strength


def test_it_says_why_and_the_same_command_finds_its_run(cli, random_backbone):
    command = ["train", images_of(128), "--minutes", 0.005]
    cli.json("train-dm", *command[1:])  # a run that has begun goes on, whatever would be chosen now
    said = cli(*command).stderr
    assert "For images of 128 px, tcgan chooses diffusion on latents" in said
    assert "is finished" in said
    (run,) = Path("runs").iterdir()
    assert Run(run).last().findings is not None
    assert recipe_for(images_of(20), init=run).is_on_latents
    assert "chooses a GAN, which does better" in cli(*command, "--out", "another").stderr


@pytest.mark.parametrize(
    ("chosen", "asked"), [("gan", {"model.discriminator": "pixels"}), ("diffusion", {"diffusion.space": "pixels"})]
)
def test_weights_that_the_settings_rule_out_are_never_fetched(monkeypatch, chosen, asked):
    fetched = []
    monkeypatch.setattr(family.autoencoder, "autoencoder_folder", lambda: fetched.append("autoencoder"))
    monkeypatch.setattr(projected, "backbone", lambda: fetched.append("backbone"))
    assert recipe_for(images_of(128), chosen, settings={"data.resolution": 128, **asked}).data.resolution == 128
    assert not fetched


@pytest.mark.parametrize(("has_backbone", "side"), [(True, 128), (False, 32)])
def test_without_the_autoencoder_training_goes_on_in_pixels(cli, monkeypatch, has_backbone, side):
    def offline():
        raise UnavailableError("There is no network.", "Connect.")

    monkeypatch.setattr(family.autoencoder, "autoencoder_folder", offline)
    monkeypatch.setattr(projected, "backbone", (lambda: None) if has_backbone else offline)
    assert "goes on in pixels" in cli("train-dm", images_of(128), "--resolution", 128, "--dry-run").stderr
    assert not recipe_for("photos128", "diffusion", settings={"data.resolution": 128}).is_on_latents
    recipe = recipe_for("photos128")
    assert (recipe.family, recipe.data.resolution) == ("gan", side)


@pytest.mark.parametrize(
    ("asked", "is_on_latents"),
    [
        ({"model.width": 32}, True),
        ({"model.patch": 4}, False),
        ({"diffusion.process": "vp"}, False),
        ({"diffusion.space": "pixels"}, False),
    ],
)
def test_settings_of_the_pixel_model_keep_train_dm_in_pixels(asked, is_on_latents):
    assert (
        recipe_for(images_of(128), "diffusion", settings={"data.resolution": 128, **asked}).is_on_latents
        == is_on_latents
    )


@pytest.mark.parametrize(
    ("side", "is_fast", "is_on_latents"), [(48, False, False), (64, False, True), (64, True, False)]
)
def test_only_a_slow_device_takes_small_images_to_latents(monkeypatch, side, is_fast, is_on_latents):
    monkeypatch.setattr(defaults, "is_fast", lambda: is_fast)
    recipe = recipe_for(images_of(side), "diffusion", settings={"data.resolution": side})
    assert recipe.is_on_latents == is_on_latents
