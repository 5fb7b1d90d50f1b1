from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tcgan.config import recipe
from tcgan.config.request import Request
from tests.helpers import settings


def resolved(cli, *words):
    (run,) = cli.json("train-gan", *words, "--dry-run")["runs"]
    return run


def test_every_shipped_recipe_resolves_without_data(cli):
    for row in cli.json("recipes")["recipes"]:
        assert row["description"]
        if row["command"] != "cluster":
            assert cli.json(row["command"], "--recipe", row["name"], "--dry-run")["runs"]
    assert not Path("data").exists()


def test_the_papers_recipes_pin_its_schedule(cli):
    run = resolved(cli, "--recipe", "recipes/animalface.toml")
    assert run["transition"].items() >= {"start_kimg": 2000, "end_kimg": 4000, "clip": 0.2, "generator_clip": 1}.items()
    assert (run["train"]["batch_size"], run["data"]["mirror"], run["reported"]["fid"]) == (64, True, 16)
    assert resolved(cli, "--recipe", "food101")["transition"]["clip"] == 1


def test_a_budget_scales_every_schedule_and_settings_come_after(cli):
    run = resolved(cli, "--recipe", "food101", "--kimg", 80, "--set", "transition.end_kimg=50")
    assert (run["transition"]["start_kimg"], run["transition"]["end_kimg"]) == (20, 50)
    assert (run["ada"]["horizon_kimg"], run["train"]["snapshot_every_kimg"]) == (5, 2)
    assert resolved(cli, "--recipe", "food101", "--set", "train.total_kimg=9000")["transition"]["end_kimg"] == 4000


def test_without_a_recipe_the_transition_fits_the_budget_and_nothing_is_mirrored(cli, photos):
    for budget in (["--kimg", 3], settings("train.total_kimg=3")):
        run = resolved(cli, photos, *budget)
        assert 0 < run["transition"]["end_kimg"] < run["train"]["total_kimg"] == 3
        assert (run["data"]["mirror"], run["data"]["resolution"]) == (False, 16)


def test_a_length_replaces_a_recipes_minutes_and_scales_its_schedule(cli):
    run = resolved(cli, "--recipe", "demo", "--set", "train.total_kimg=2")
    assert ("minutes" in run["train"], run["transition"]["end_kimg"]) == (False, 0.6)
    Path("mine.toml").write_text('extends = "demo"\ntrain.total_kimg = 70')
    assert Request(recipe="mine.toml").time_budget is None


def test_a_users_recipe_inherits_everything_but_reported_figures(cli):
    Path("mine").mkdir()
    Path("mine/parent.toml").write_text('extends = "recipes/cub.toml"\n[optimizer]\nbetas = [0, 0.9]\n')
    Path("mine/child.toml").write_bytes('\ufeffextends = "parent"\r\nseed = 3\r\n'.encode())
    run = resolved(cli, "--recipe", "mine/child.toml")
    assert (run["seed"], run["optimizer"]["betas"], run["data"]["dataset"]) == (3, [0, 0.9], "cub")
    assert run["reported"] == {}


def test_a_resolved_recipe_reads_back_the_same():
    first = Request(recipe="animalface", kimg=7).resolve()
    Path("copy.toml").write_text(recipe.as_toml(first), encoding="utf-8")
    assert Request(recipe="copy.toml").resolve() == first


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[transition]\nstart_kim = 1", "Did you mean transition.start_kimg?"),
        ("[transitions]\nclip = 1", "Did you mean transition.clip?"),
        ("[train]\nbatch_size = 1.5", "train.batch_size cannot be 1.5"),
        ("[transition]\nclip = nan", "transition.clip cannot be nan"),
        ("[data]\nresolution = 100", "multiples of 16"),
        ("train = 3", "must be a table"),
        ("", "sets nothing"),
        ("[train", "not valid TOML"),
        ('extends = "bad.toml"', "extends itself"),
        ('extends = "nowhere"', "no recipe 'nowhere'"),
        ('family = "vae"', "family cannot be"),
        ("[transition]\nstart_kimg = 5\nend_kimg = 4", "comes before"),
        ("[train]\ntotal_kimg = 100", "lies beyond"),
    ],
)
def test_a_bad_recipe_is_refused_with_its_cause(cli, photos, text, message):
    Path("bad.toml").write_text(text)
    assert message in cli.refusal("train-gan", photos, "--recipe", "bad.toml")
    assert not Path("runs").exists()


def test_a_mistyped_folder_never_falls_back_to_a_shipped_recipe(cli):
    assert "no recipe" in cli.refusal("train-gan", "--recipe", "mine/animalface.toml", "--dry-run")


keys = st.lists(st.sampled_from("abc"), min_size=2, max_size=2).map(".".join)
flat_tables = st.dictionaries(keys, st.integers() | st.lists(st.integers()))


@given(flat_tables, flat_tables)
def test_merging_tables_is_updating_their_dotted_keys(base, override):
    merged = recipe.merge(recipe.nested(base), recipe.nested(override))
    assert dict(recipe.flattened(merged)) == base | override


def test_a_recipe_adds_variants_to_a_study_and_changes_its_own(cli):
    Path("mine.toml").write_text(
        'extends = "collapse/small"\nsweep.seed = [5]\n[variants]\n'
        "clipped.transition.clip = 0.4\nslow.optimizer.lr = 1e-4"
    )
    runs = {run["variant"]: run for run in cli.json("train-gan", "--recipe", "mine.toml", "--dry-run")["runs"]}
    assert list(runs) == ["unconditional", "conditional", "transitional", "clipped", "slow"]
    assert [run["transition"]["clip"] for run in runs.values()] == [1, 1, 1, 0.4, 1]
    assert (runs["conditional"]["model"]["conditioning"], runs["slow"]["optimizer"]["lr"]) == ("stock", 1e-4)
    assert runs["slow"]["model"] == runs["transitional"]["model"]
    Path("both.toml").write_text('extends = ["mine.toml", "collapse/table2"]')
    assert "two sets of variants" in cli.refusal("train-gan", "--recipe", "both.toml", "--dry-run")
