import csv
import errno
import hashlib
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import tcgan
from tcgan.models.gan.sampler import GanSampler
from tcgan.models.loading import load_sampler
from tcgan.models.sampling import Blend
from tests.helpers import TINY_GAN, TINY_UNET, contents, picture, pixels_of, write_classes


def names(root):
    return sorted(path.relative_to(root).as_posix() for path in Path(root).rglob("*.png"))


def test_an_image_depends_on_its_seed_and_class_alone(cli, trained):
    assert cli.json("sample", "--per-class", 40, "--out", "many")["images"] == 120
    cli.json("sample", "--class", "owl", "dog", trained["run"], "--seed", 37, "--per-class", 1, "--out", "few")
    assert names("few") == ["dog/37.png", "grid.png", "owl/37.png"]
    for name in ("dog/37.png", "owl/37.png"):
        assert Path("few", name).read_bytes() == Path("many", name).read_bytes()
    assert (pixels_of("few/dog/37.png") != pixels_of("few/owl/37.png")).any()


def test_count_follows_the_training_frequencies(cli, trained):
    path = cli.json("sample", "--count", 8)["path"]
    seeds = [[int(Path(file).stem) for file in names(Path(path, name))] for name in ("cat", "dog", "owl")]
    assert seeds == [[0, 1, 2], [3, 4, 5], [6, 7]]
    assert [image.info["seed"] for image in tcgan.load().generate(8, seed=10)] == list(range(10, 18))


def test_a_seed_means_numpys_latent(trained):
    generator = load_sampler(Path(trained["model"]), {"noise": "const"})
    network, z = generator.network, torch.tensor(np.random.RandomState(5).randn(1, 16)).float()
    image = network.synthesis([network.mapping(z, torch.tensor([1]))] * 6, network.synthesis.constant_noise())
    expected = (image * 127.5 + 128).clamp(0, 255).floor().permute(0, 2, 3, 1)
    np.testing.assert_allclose(generator.generate([5], [1]), expected, atol=1)


def test_full_truncation_gives_each_class_its_own_mean(trained):
    images = load_sampler(Path(trained["model"]), {"truncation": 0, "noise": "const"}).generate([0, 1, 0], [0, 0, 1])
    assert (images[0] == images[1]).all()
    assert (images[0] != images[2]).any()


def test_a_grey_model_without_labels_writes_grey_files_under_all(cli):
    Path("flat").mkdir()
    for index in range(3):
        picture(index).convert("L").save(f"flat/{index}.png")
    cli.json("train-gan", "flat", "--kimg", 0.004, *TINY_GAN)
    cli.json("sample", "--count", 2, "--out", "out")
    assert names("out") == ["all/0.png", "all/1.png", "grid.png"]
    assert pixels_of("out/all/0.png").shape == (16, 16)


def rewritten(model, change):
    with safe_open(model, "pt") as file:
        info = json.loads(file.metadata()["tcgan.model"])
    change(info)
    save_file(load_file(model), "changed.safetensors", {"tcgan.model": json.dumps(info)})
    return "changed.safetensors"


def test_class_names_stay_inside_the_output_folder_and_apart(cli, trained):
    model = rewritten(trained["model"], lambda info: info.update(classes=["../up", "Grid.png", "..\\up"]))
    cli.json("sample", model, "--per-class", 1, "--out", "deep/out")
    assert names("deep") == ["out/Grid.png-2/0.png", "out/_._up-2/0.png", "out/_._up/0.png", "out/grid.png"]


def test_a_users_pictures_are_never_overwritten(cli, trained):
    write_classes(Path("mine"), {"owl": 1})
    before = contents("mine")
    assert "tcgan did not write it" in cli.refusal("sample", "--out", "mine")
    assert contents("mine") == before


def test_a_model_file_stands_alone_and_holds_no_path(cli, trained, tmp_path):
    shutil.copy(trained["model"], "model.safetensors")
    for folder in ("runs", "data", "photos"):
        shutil.rmtree(folder)
    assert cli.json("sample", "model.safetensors")["images"] == 30
    assert tmp_path.name.encode() not in Path("model.safetensors").read_bytes()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda info: info.update(format_version=99), "Upgrade tcgan"),
        (lambda info: info.update(resolution=1024), "do not fit"),
        (lambda info: info.update(class_sizes=[1]), "damaged"),
        (lambda info: info.pop("recipe"), "damaged"),
    ],
)
def test_a_model_with_a_wrong_record_is_refused(cli, trained, change, message):
    assert message in cli.refusal("sample", rewritten(trained["model"], change))
    assert not Path("samples").exists()


def test_other_files_are_not_models(cli, trained):
    Path("cut.safetensors").write_bytes(Path(trained["model"]).read_bytes()[:-9])
    save_file({"x": torch.ones(1)}, "foreign.safetensors")
    torch.save({"x": torch.ones(1)}, "pickled.pt")
    for command in ("sample", "eval"):
        assert "not a whole safetensors" in cli.refusal(command, "cut.safetensors")
        assert "not a whole safetensors" in cli.refusal(command, "pickled.pt")
        assert "not a tcgan model" in cli.refusal(command, "foreign.safetensors")
    assert "Did you mean owl?" in cli.refusal("sample", "--class", "owls")


def test_the_manifest_lists_every_file_with_its_class_seed_and_model(cli, trained):
    cli.json("sample", "--class", "cat", "--per-class", 2, "--out", "out")
    result = cli.json(
        "sample", "--class", "cat", "--per-class", 2, "--seed", 1, "--truncation", 0.5, "--out", "out", "--overwrite"
    )
    with Path(result["manifest"]).open(newline="") as file:
        rows = list(csv.DictReader(file))
    assert [(row["file"], row["class"], row["seed"]) for row in rows] == [
        (f"cat/{s}.png", "cat", str(s)) for s in range(3)
    ]
    assert ["truncation=0.5" in row["options"] for row in rows] == [False, True, True]
    assert rows[0]["model_sha256"] == hashlib.sha256(Path(result["model"]).read_bytes()).hexdigest()
    Path(result["manifest"]).write_text("my,own\n")
    assert "tcgan did not write it" in cli.refusal("sample", "--out", "out")


@pytest.mark.parametrize("command", [["train-gan", *TINY_GAN], ["train-dm", *TINY_UNET]], ids=["gan", "diffusion"])
def test_a_walk_starts_and_ends_at_the_plain_samples(cli, photos, command):
    generator = load_sampler(Path(cli.json(*command, photos, "--kimg", 0.02)["model"]))
    for seed, label in ((4, 0), (3, 2)):
        (walk,) = generator.batches([3] * 3, [0] * 3, Blend([seed] * 3, [label] * 3, [0, 0.5, 1]))
        np.testing.assert_allclose(walk[::2], generator.generate([3, seed], [0, label]), atol=1)
        assert (walk[1] != walk[0]).any()


def test_interpolations_are_a_strip_and_an_animation(cli, trained):
    latents = cli.json("sample", "--interpolate", "latents", "--count", 2, "--out", "out")
    classes = cli.json("sample", "--interpolate", "classes", "--class", "cat", "owl", "--count", 1, "--out", "out")
    assert [pixels_of(result["grid"]).shape[0] for result in (latents, classes)] == [3 * 66 - 2, 64]
    with Image.open(latents["animation"]) as animation:
        assert animation.n_frames == 48
    assert "from 2 to" in cli.refusal("sample", "--interpolate", "classes", "--class", "cat")


def test_another_model_or_other_options_never_replace_earlier_samples(cli, trained, photos):
    other = cli.json("train-gan", photos, "--kimg", 0.004, *TINY_GAN)["run"]
    command = ["sample", "--per-class", 2, "--out", "out"]
    for between in ([], ["--interpolate", "latents"]):
        cli.json(*command, trained["run"], *between)
    before = contents("out")
    cli.json(*command, trained["run"])
    for words in ([other], [trained["run"], "--truncation", 0.5]):
        assert "--overwrite" in cli.refusal(*command, *words)
    assert contents("out") == before
    assert cli.json(*command, other, "--seed", 2)["grid"] == str(Path("out/grid-2.png"))
    assert cli.json(*command, other, "--interpolate", "latents")["animation"] == str(Path("out/latents-2.gif"))
    assert all(contents("out")[path] == data for path, data in before.items() if path.suffix != ".csv")
    assert cli.json("prepare", "out")["classes"] == {"cat": 4, "dog": 4, "owl": 4}


def test_two_commands_at_once_take_different_folders(trained, monkeypatch):
    batches, inner = GanSampler.batches, []

    def start_another(self, *arguments, **options):
        monkeypatch.setattr(GanSampler, "batches", batches)
        inner.append(tcgan.generate(count=3, seed=1))
        return batches(self, *arguments, **options)

    monkeypatch.setattr(GanSampler, "batches", start_another)
    outer = tcgan.generate(count=3)
    assert [names(result.path)[0] for result in (outer, *inner)] == ["cat/0.png", "cat/1.png"]
    assert [len(names(result.path)) for result in (outer, *inner)] == [4, 4]


def test_a_full_disk_leaves_only_whole_files_and_the_command_can_be_repeated(cli, trained, monkeypatch):
    write = Path.write_bytes

    def fill_up(path, data):
        if path.parent.name == "owl":
            write(path, data[:10])
            raise OSError(errno.ENOSPC, "No space left on device")
        return write(path, data)

    command = ["sample", "--per-class", 40, "--out", "out"]
    with monkeypatch.context() as patched:
        patched.setattr(Path, "write_bytes", fill_up)
        assert "No space left" in cli.refusal(*command, status=1)
    assert all(pixels_of(path).shape == (16, 16, 3) for path in Path("out").glob("*/*"))
    assert "cat/0.png" in Path("out/manifest.csv").read_text()
    Path("out/owl/0.png").touch()
    assert cli.json(*command)["images"] == 120


def test_tcgans_own_pictures_are_not_taken_for_classes(cli, trained, photos):
    cli.json("sample")
    cli.json("sample", "--interpolate", "latents", "--count", 2, "--out", "walks")
    cli.json("report", "--out", "page.html")
    assert cli.json("prepare", ".")["fingerprint"] == cli.json("prepare", photos)["fingerprint"]
