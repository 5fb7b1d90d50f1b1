import csv
import json
import signal
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest

from tcgan.system.text import number
from tests.helpers import TINY_GAN, TINY_UNET, contents, during_step, settings, write_classes

HOSTILE = ["<img src=x onerror=alert(1)>", "=1+1", "../up"]
PIXELS = ["--features", "pixels", "--samples", 30]


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(Path(path).read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, text):
        self.texts.append(text.strip())

    @property
    def pictures(self):
        return [attributes["alt"] for tag, attributes in self.tags if tag == "img"]


def test_training_ends_with_a_self_contained_report_and_its_plots(trained):
    page = Page(trained["report"])
    assert {"Samples", "Through training", "Losses"} <= set(page.pictures)
    assert "Nearest training images" not in page.pictures
    assert Page(Path(trained["run"], "matches.html")).pictures == ["Nearest training images"]
    assert all(
        attributes.get("src", "data:").startswith("data:") and "href" not in attributes for _, attributes in page.tags
    )
    assert {"distance.png", "copies.png", "losses.png"} <= {
        path.name for path in Path(trained["run"], "report-files").iterdir()
    }


def test_a_stopped_run_has_a_report_too(cli, photos, monkeypatch):
    during_step(monkeypatch, 2, lambda: signal.raise_signal(signal.SIGINT))
    cli.refusal("train-gan", photos, "--kimg", 1, "--out", "run", *TINY_GAN, status=130)
    assert any(text.startswith("At 0.012 of 1 kimg") for text in Page("run/report.html").texts)


def test_runs_stand_side_by_side_but_distances_of_other_protocols_stay_apart(cli, trained, photos):
    clusters = settings("cluster.encoder=pixels", "cluster.k=2", "train.check_samples=6")
    cli.json("train-dm", photos, "--labels", "clusters", "--kimg", 0.008, *TINY_UNET, *clusters)
    result = cli.json("report", "runs", "--out", "both.html")
    pictures = Page("both.html").pictures
    assert (len(result["verdicts"]), pictures.count("Samples"), pictures.count("Clusters")) == (2, 2, 0)
    assert "Clusters" in Page("runs/photos-16px-diffusion/matches.html").pictures
    assert sum("Fréchet distance" in picture for picture in pictures) == 2


def test_class_names_stay_text_and_inside_the_output(cli):
    data = Path(cli.json("prepare", write_classes(Path("set"), dict.fromkeys("abc", 6)))["path"])
    manifest = json.loads((data / "tcgan-dataset.json").read_text())
    (data / "tcgan-dataset.json").write_text(json.dumps(manifest | {"classes": dict.fromkeys(HOSTILE, 6)}))
    cli.json("train-gan", data, "--kimg", 0.004, "--out", "deep/run", *TINY_GAN, "--set", "train.check_samples=30")
    cli.json("eval", "deep/run", "--per-class", *PIXELS)
    before = set(contents("."))
    report, samples = (
        cli.json("report", "deep/run", "--out", "deep/out/r.html"),
        cli.json("sample", "deep/run", "--out", "deep/out"),
    )
    assert all(path.is_relative_to("deep/out") for path in set(contents(".")) - before)
    page = Page(report["path"])
    assert set(HOSTILE) <= set(page.texts)
    assert not any("onerror" in attributes for _, attributes in page.tags)
    for path in (report["files"][-1], samples["manifest"]):
        with Path(path).open(newline="") as file:
            rows = list(csv.DictReader(file))
        assert {row["class"] for row in rows} == {HOSTILE[0], "'=1+1", "../up"}
    assert all(Path("deep/out", row["file"]).is_file() and row["file"][0] != "=" for row in rows)


@pytest.mark.parametrize(
    ("samples", "network", "truncation", "is_shown"),
    [
        (50_000, "inception", 1, True),
        (1000, "inception", 1, False),
        (50_000, "inception-tv", 1, False),
        (50_000, "inception", 0.7, False),
    ],
)
def test_published_figures_stand_only_beside_the_same_protocol(cli, photos, samples, network, truncation, is_shown):
    run = cli.json("train-gan", photos, "--recipe", "animalface", "--kimg", 0.004, *TINY_GAN)["run"]
    cli.json("eval", "--metric", "kid", *PIXELS)
    entry = json.loads(Path(run, "scores.jsonl").read_text())
    entry["protocol"]["counts"]["fake"], entry["networks"]["kid"] = samples, network
    entry["protocol"]["sampling"]["truncation"] = truncation
    Path(run, "scores.jsonl").write_text(json.dumps(entry) + '\n{"torn')
    result = cli.json("report")
    assert ("0.0018" in Page(result["path"]).texts) == is_shown
    assert "departs from the recipe in its data, its budget" in result["verdicts"][Path(run).name][-1]


def test_a_users_files_are_never_replaced(cli, trained, photos):
    Path("mine.html").write_text("<p>mine")
    assert "not a report" in cli.refusal("report", "--out", "mine.html")
    assert "holds none" in cli.refusal("report", photos)
    write_classes(Path(), {"new-files": 1})
    assert Path(cli.json("report", "--out", "new.html")["files"][0]).parent.name == "new-files-2"


def test_damaged_and_edited_side_files_cost_only_their_own_part(cli, photos):
    command = ["train-gan", photos, "--kimg", 0.016, "--out", "run", *TINY_GAN]
    cli.json(*command)
    good = cli.json("eval", "run", *PIXELS)
    first, second, third, *_ = sorted(Path("run/checks").glob("*.npy"))
    first.write_bytes(b"")
    second.write_bytes(second.read_bytes()[:200])
    np.save(third, np.zeros(3))
    edits = ["[1]", "3", "{}", '{"step": "x", "kimg": 1}', '{"step": 1, "kimg": 0.004, "generator_loss": "x"}']
    edits += [json.dumps(good | change) for change in ({"protocol": {}}, {"networks": {}}, {"kimg": None})]
    for name in ("log.jsonl", "scores.jsonl"):
        with Path("run", name).open("a") as file:
            file.write("\n".join(edits) + "\n")
    assert number(good["scores"]["fd"]) in Page(cli.json("report", "run")["path"]).texts
    assert cli.json("resume", "run", "--kimg", 0.004)["kimg"] == 0.02


def test_scores_under_a_measure_that_has_changed_get_a_table_of_their_own(cli, photos):
    scored = settings("sweep.seed=[0, 1]", "eval.features=pixels", "eval.samples=4", 'eval.metrics=["fid", "copies"]')
    result = cli.json("train-gan", photos, "--kimg", 0.004, *TINY_GAN, *scored)
    assert len(cli.json("report", result["study"])["tables"]) == 1
    entry = json.loads((path := Path(result["run"], "scores.jsonl")).read_text())
    del entry["protocol"]["measures"]
    path.write_text(json.dumps(entry))
    tables = cli.json("report", result["study"])["tables"]
    assert ["tcgan 0.1" in table["notes"][0] for table in tables] == [False, True]
