import subprocess
import sys
from pathlib import Path

import pytest

from tests.helpers import TINY_GAN, contents


@pytest.mark.parametrize("words", [["--help"], ["train-gan", "--help"], ["recipes"], ["prepare", "demo"]])
def test_light_commands_do_not_import_torch(words):
    result = subprocess.run([sys.executable, "-X", "importtime", "-m", "tcgan", *words], capture_output=True, text=True)
    assert result.returncode == 0
    assert "| tcgan.cli.app" in result.stderr
    assert " torch\n" not in result.stderr


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("prepare food10", "Did you mean food101?"),
        ("prepare empty", "no readable images"),
        ("prepare notes.txt", "not supported"),
        ("prepare photos --resolution 40", "resolution cannot be '40'"),
        ("prepare photos --classes 9", "the source has 3"),
        ("prepare photos --holdout 1", "holdout cannot be 1"),
        ("prepare photos --out notes.txt", "not a prepared dataset"),
        ("prepare photos --out notes.txt/inside", "notes.txt"),
        ("prepare cub --from nowhere", "does not exist"),
        ("train-gan", "no images to work on"),
        ("train-gan photos --kimg 1 --minutes 1", "both set the budget"),
        ("train-gan photos --kimg 0", "--kimg cannot be 0"),
        ("train-gan photos --minutes nan", "--minutes cannot be nan"),
        ("train-gan photos --set seed", "KEY=VALUE"),
        ("train-gan photos --set model.chanel_max=8", "Did you mean model.channel_max?"),
        ("train-gan photos --seed -1", "seed cannot be -1"),
        ("train-gan photos --out photos", "not a run's folder"),
        ("sample", "no trained run under"),
        ("sample photos", "not a run's folder"),
        ("eval --metric fid kidd", "'kidd' is not one of"),
        ("eval --samples 1", "--samples cannot be 1"),
    ],
)
def test_bad_input_gets_status_2_and_its_cause_and_changes_nothing(cli, photos, words, message):
    Path("empty").mkdir()
    Path("notes.txt").write_text("mine")
    before = contents(".")
    assert message in cli.refusal(*words.split())
    assert contents(".") == before


def test_plain_progress_shows_lambda_p_and_the_score_and_previews_are_drawn(cli, photos):
    result = cli("train-gan", photos, "--kimg", 0.016, "--out", "run", *TINY_GAN)
    assert all(part in result.stderr for part in ("Training: 100%", "λ", "ADA p", "distance (textures)"))
    assert "\x1b" not in result.stderr
    assert {path.stem for path in Path("run/previews").iterdir()} == {p.stem for p in Path("run/snapshots").iterdir()}


def test_a_run_of_days_says_so_before_it_downloads_anything(cli, mirror):
    message = cli.refusal("train-gan", "--recipe", "animalface", "--kimg", 10**7, status=1)
    assert 0 < message.index("days") < message.index("--minutes") < message.index("Could not download")
