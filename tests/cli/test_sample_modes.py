import csv
from pathlib import Path

import av
import numpy as np
import pytest
import torch
from PIL import Image
from safetensors import safe_open

import tcgan
from tcgan.models.gan import projector
from tcgan.models.sampling import Inputs
from tests.helpers import ON_LATENTS, TINY_UNET, final_state, picture, pixels_of, put, sprite, textured, write_classes


@pytest.fixture
def diffusion(cli, photos):
    return cli.json("train-dm", photos, "--kimg", 0.02, *TINY_UNET)


def rows_of(result):
    with Path(result["manifest"]).open() as file:
        return list(csv.DictReader(file))


def error(first, second):
    return np.abs(np.asarray(first, float) - np.asarray(second)).mean()


def put_mask(name, size, box):
    mask = Image.new("L", size)
    mask.paste(255, box)
    put(name, mask)
    return np.asarray(mask) > 0


def test_chosen_seeds_give_their_usual_images(cli, trained):
    cli.json("sample", "--per-class", 13, "--out", "all")
    result = cli.json("sample", "--seeds", 12, 3, 12, trained["run"], "--class", "owl", "--out", "some")
    assert [row["file"] for row in rows_of(result)] == ["owl/12.png", "owl/3.png"]
    assert Path("some/owl/12.png").read_bytes() == Path("all/owl/12.png").read_bytes()
    (image,) = tcgan.load().generate(seeds=np.array([3]), classes=["owl"])
    assert (np.asarray(image) == pixels_of("all/owl/3.png")).all()
    assert pixels_of(result["grid"])[66:, -64:].min() < 128  # the seed is written below its image


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--seeds", 1, "--count", 2], "each set the number"),
        (["--seeds", 2**32], "Seeds run from 0"),
        (["--strength", 0.5], "goes with --like"),
        (["--like", "a.png", "--strength", 1.5], "strength"),
        (["--like", "a.png", "--blend"], "several pictures"),
        (["--like", "a.png", "b.png", "--mask", "m.png"], "one picture"),
        (["--like", "a.png", "--mix-styles"], "different things"),
        (["--fps", 10], "goes with --interpolate"),
        (["--reject"], "goes with --top-up"),
    ],
)
def test_options_that_do_not_fit_are_refused_before_a_model_is_looked_for(cli, words, message):
    assert message in cli.refusal("sample", *words)


def test_variations_move_away_with_their_strength_and_end_at_the_plain_sample(diffusion):
    put("owl/mine.png")
    model = tcgan.load()
    images = [model.vary("owl/mine.png", strength=strength, seeds=[4])[0] for strength in (0, 0.3, 0.6, 0.9, 1)]
    errors = [error(image, pixels_of("owl/mine.png")) for image in images[:4]]
    assert errors[0] == 0
    assert errors == sorted(set(errors))
    assert error(images[4], model.generate(classes=["owl"], seed=4)[0]) == 0
    assert model.vary("owl/mine.png", classes=["cat"])[0].info["class"] == "cat"


def test_a_blend_lies_between_its_pictures(cli, diffusion):
    for name in ("a/x.png", "b/x.png"):
        put(name)
    both = ["sample", "--like", "a/x.png", "b/x.png", "--strength", 0, "--count", 1, "--class", "cat", "--out", "out"]
    cli.json(*both)
    assert [row["file"] for row in rows_of(cli.json(*both, "--blend"))] == [
        "cat/x-0.png",
        "cat/x-2-0.png",
        "cat/blend-0.png",
    ]
    assert error(pixels_of("out/cat/blend-0.png"), pixels_of("a/x.png") / 2 + pixels_of("b/x.png") / 2) < 0.6
    put("a/x.png", picture("another"))
    assert "--overwrite" in cli.refusal(*both)


def test_variations_of_a_training_image_are_marked_and_never_called_free_of_copies(cli):
    photos = write_classes(Path("photos"), {"cat": 4, "dog": 4}, size=(32, 32), draw=textured)
    cli.json("train-dm", photos, "--kimg", 0.004, *TINY_UNET)
    put("renamed.jpg", textured("cat/1").resize((64, 64)).transpose(Image.Transpose.FLIP_LEFT_RIGHT), quality=95)
    put("new.png", textured("new"))
    result = cli.json("sample", "--like", "renamed.jpg", "new.png", "--strength", 0.05, "--count", 2, "--out", "out")
    assert {(row["source"], row["audit"]) for row in rows_of(result)} == {
        ("renamed.jpg", "variation of a training image"),
        ("new.png", "no copy found"),
    }
    assert (result["variations_of_training_images"], result["copies_passed_over"]) == (2, None)
    cli.json("sample", "--like", "renamed.jpg", "--strength", 0.99, "--keep-copies", "--out", "far")
    scored = cli.json("eval", "--fake", "far", "--real", photos, "--metric", "copies")
    assert "10 of these images are variations" in " ".join(scored["warnings"])
    Path("data").rename("gone")
    assert tcgan.load().vary("renamed.jpg")[0].info["audit"] == "not searched"


def test_an_earlier_releases_manifest_keeps_its_rows(cli, trained):
    Path("out").mkdir()
    Path("out/manifest.csv").write_text("file,class,seed,model_sha256,options\nowl/77.png,owl,77,ab,noise=random\n")
    rows = rows_of(cli.json("sample", "--count", 1, "--out", "out"))
    assert [(row["seed"], row["audit"]) for row in rows] == [("77", ""), ("0", "no copy found")]


@pytest.mark.parametrize("box", [(2, 5, 20, 30), (70, 0, 90, 9), (3, 10, 88, 20)])
@pytest.mark.parametrize("mode", ["RGB", "RGBA", "L", "P"])
def test_an_edit_changes_the_masked_pixels_alone_at_the_pictures_own_size(diffusion, mode, box):
    original = textured("mine", (90, 50)).convert(mode)
    if mode == "RGBA":
        original.putalpha(77)
    put("mine.png", original)
    is_marked = put_mask("mask.png", (90, 50), box)
    (edit,) = tcgan.load().vary("mine.png", mask="mask.png", strength=0.9)
    is_changed = (np.asarray(edit) != np.asarray(original.convert(edit.mode))).any(axis=2)
    assert not is_changed[~is_marked].any()
    assert is_changed[is_marked].mean() > 0.9
    assert mode != "RGBA" or edit.getchannel("A").getextrema() == (77, 77)


def test_latents_are_varied_and_edited_too(cli, stand_in, large_photos):
    cli.json("train-dm", large_photos, "--kimg", 0.004, *ON_LATENTS)
    put("mine.png", size=(64, 64))
    is_marked = put_mask("mask.png", (128, 128), (0, 0, 40, 128))[::2, ::2]
    result = cli.json("sample", "--like", "mine.png", "--mask", "mask.png", "--count", 2, "--class", "dog")
    first, second = (pixels_of(Path(result["path"], row["file"])) for row in rows_of(result))
    assert (first[~is_marked] == pixels_of("mine.png")[~is_marked]).all()
    assert (first != second).any()


def test_transparent_pictures_stay_transparent(cli):
    for number in range(3):
        put(f"sprites/{number}.png", sprite(number))
    cli.json("train-dm", "sprites", "--kimg", 0.004, *TINY_UNET)
    (image,) = tcgan.load().vary("sprites/1.png", strength=0)
    assert error(image.getchannel("A"), sprite(1).getchannel("A")) == 0


def test_pictures_and_masks_of_the_wrong_kind_are_named(cli, diffusion):
    put("mine.png", size=(32, 32))
    put_mask("wide.png", (64, 32), (0, 0, 9, 9))
    put_mask("good.png", (32, 32), (0, 0, 9, 9))
    put("black.png", Image.new("L", (32, 32)))
    put("deep.png", Image.fromarray(np.arange(1024, dtype=np.uint16).reshape(32, 32) * 60))
    Path("notes.png").write_text("no picture")
    for words, message in {
        ("gone.png",): "gone.png does not exist",
        ("photos",): "is a folder",
        ("notes.png",): "not an image",
        ("mine.png", "--mask", "notes.png"): "notes.png cannot be used",
        ("mine.png", "--mask", "mine.png"): "a picture, not a mask",
        ("mine.png", "--mask", "wide.png"): "64 × 32 px",
        ("mine.png", "--mask", "black.png"): "marks nothing",
        ("deep.png", "--mask", "good.png"): "more than 8 bits",
    }.items():
        assert message in cli.refusal("sample", "--like", *words)
    assert "no styles" in cli.refusal("sample", "--mix-styles")
    assert not Path("samples").exists()


def test_a_gan_finds_its_own_sample_again_but_redraws_no_part(cli, trained, monkeypatch):
    monkeypatch.setattr(projector, "STEPS", 120)
    cli.json("sample", "--seeds", 5, 6, "--class", "dog", "--out", "own")
    own, other = pixels_of("own/dog/5.png"), pixels_of("own/dog/6.png")
    (found,) = tcgan.load().vary("own/dog/5.png", strength=0)
    assert error(found, own) < 0.15 * error(other, own)
    monkeypatch.setattr(projector, "STEPS", 1)
    assert error(tcgan.load().vary("own/dog/5.png", strength=1, seeds=[6])[0], other) < 0.1
    assert "cannot redraw a part" in cli.refusal("sample", "--like", "own/dog/5.png", "--mask", "own/dog/6.png")


def test_mixed_styles_have_the_plain_samples_on_their_diagonal(cli, trained):
    sheet = pixels_of(cli.json("sample", "--mix-styles", "--seeds", 3, 7, "--class", "cat")["grid"])[:, -130:]
    sampler = tcgan.load().sampler
    cells = [[sheet[80 * row :, 66 * column :][:64:4, :64:4] for column in (0, 1)] for row in (0, 1)]
    for number, plain in enumerate(sampler.generate([3, 7], [0, 0])):
        assert error(cells[number][number], plain) == 0
        assert error(cells[number][1 - number], plain) > 0
    seen = []
    sampler.network.synthesis.register_forward_pre_hook(lambda module, arguments: seen.append(arguments[0]))
    sampler.draw(Inputs([3], [0]))
    sampler.mix_styles(Inputs([3], [0]), Inputs([7], [0]), 1 / 3)
    assert list(map(torch.equal, *seen, strict=True)) == [True] * 2 + [False] * 4


@pytest.mark.parametrize("kind", ["mp4", "webp", "gif"])
def test_a_video_has_its_length_rate_and_size(cli, trained, photos, kind):
    words = ["--seeds", 9, 2, 5, "--class", "owl", "--video", kind, "--seconds", 0.5, "--fps", 30, "--size", 48]
    result = cli.json("sample", "--interpolate", "latents", *words, "--out", "walk")
    if kind == "mp4":
        with av.open(result["animation"]) as video:
            frames = [frame.to_image() for frame in video.decode(video=0)]
            milliseconds = video.duration / 1000
    else:
        frames = []
        with Image.open(result["animation"]) as video:
            assert video.info["loop"] == 0
            for number in range(video.n_frames):
                video.seek(number)
                frames.append(video.convert("RGB"))
        milliseconds = sum(frame.info["duration"] for frame in frames)
    assert (len(frames), frames[0].size, milliseconds) == (15, (48, 48), 500)
    stops = tcgan.load().sampler.generate([9, 2, 5], [2] * 3)
    for number, frame in enumerate(frames[::5]):
        assert np.argmin([error(np.asarray(frame)[1::3, 1::3], stop) for stop in stops]) == number
    assert cli.json("prepare", ".")["fingerprint"] == cli.json("prepare", photos)["fingerprint"]


def test_a_video_that_would_fill_the_memory_is_refused(cli, trained):
    assert "--video mp4" in cli.refusal("sample", "--interpolate", "latents", "--seconds", 600, "--size", 1024)


def test_a_shared_file_draws_the_same_images_and_carries_its_card(cli, diffusion):
    result = cli.json("export", "--format", "tcgan", "--out", "gift.safetensors")
    assert error(tcgan.load("gift.safetensors").generate()[0], tcgan.load().generate()[0]) == 0
    with safe_open("gift.safetensors", "pt") as file:
        card = file.metadata()["tcgan.card"]
    assert card == Path(result["card"]).read_text(encoding="utf-8")
    exec(card.split("```python")[1].split("```")[0])
    assert pixels_of("sample.png").shape == (16, 16, 3)
    assert "exists" in cli.refusal("export", "--format", "tcgan", "--out", "gift.safetensors")
    assert "only in a run" in cli.refusal("sample", "gift.safetensors", "--raw-weights")


def test_raw_weights_are_the_checkpoints(cli, photos):
    run = cli.json("train-dm", photos, "--kimg", 0.1, *TINY_UNET)["run"]
    state = final_state(run)
    weights = tcgan.load(run, raw_weights=True).module.state_dict()
    assert all(torch.equal(value, state[f"objective.unet.{name}"]) for name, value in weights.items())
    assert not all(torch.equal(value, state[f"average.{name}"]) for name, value in weights.items())
    cli.json("sample", "--count", 1, "--out", "out")
    assert "--overwrite" in cli.refusal("sample", "--count", 1, "--out", "out", "--raw-weights")
