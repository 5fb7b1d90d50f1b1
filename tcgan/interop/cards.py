"""The page that goes with an export: its data, recipe, scores and licences. It holds no paths."""

import re

from tcgan.config.recipe import as_toml
from tcgan.config.schema.common import Selection
from tcgan.data.dataset import Manifest
from tcgan.runs.model_file import ModelInfo
from tcgan.runs.run import Run
from tcgan.runs.verdict import judge_snapshot
from tcgan.system.text import markdown, markdown_table, number

TERMS = "The images' own terms apply to them, and may apply to what is made from them."


def _code(text: str, language: str) -> str:
    fence = "`" * max(3, *(len(run) + 1 for run in re.findall("`*", text)))
    return f"{fence}{language}\n{text.strip()}\n{fence}"


def _classes(names: list[str], sizes: list[int] | None) -> str:
    rows = [[str(label), name, *([f"{sizes[label]:,}"] if sizes else [])] for label, name in enumerate(names)]
    return markdown_table(["label", "class", *(["images"] if sizes else [])], rows) if rows else "There are no classes."


def _scores(info: ModelInfo, run: Run | None) -> list[str]:
    if run is None:
        return ["This model is apart from its run, so nothing is known here of its quality, or of whether it copies."]
    blocks = []
    for snapshot in (snapshot for snapshot in run.record.snapshots if snapshot.kimg == info.kimg):
        verdict = judge_snapshot(run, snapshot, with_remedies=False)
        blocks += [
            *(f"**{markdown(text)}**" for text in verdict.warnings.values()),
            markdown(" ".join(verdict.remarks)),
        ]
    evaluations = {(e.caption, tuple(e.scores)): e for e in run.evaluations() if e.kimg == info.kimg}
    for done in evaluations.values():
        rows = [[name, number(value, 4), done.networks[name]] for name, value in done.scores.items()]
        blocks += [
            markdown(" ".join([done.caption, *done.remarks])),
            markdown_table(["score", "value", "network"], rows),
        ]
        blocks += (f"**{markdown(text)}**" for text in done.warnings)
    return blocks if evaluations else [*blocks, "This model has not been scored."]


def model_card(name: str, info: ModelInfo, run: Run | None, usage: str) -> str:
    kind = info.shape.describe(info.extra)
    is_imported = not info.dataset_fingerprint
    data = (
        "It was imported, so its data is not recorded."
        if is_imported
        else f"Trained for {info.kimg:g} kimg on {markdown(info.recipe.data.dataset or '')} "
        f"(fingerprint {markdown(info.dataset_fingerprint[:16])}). {TERMS}"
    )
    blocks = [
        f"# {markdown(name)}",
        f"A {info.recipe.NOUN} that draws {kind}, exported by tcgan.",
        *("## Use", _code(usage, "python")),
        *("## Data", data, _classes(info.classes, None if is_imported else info.class_sizes)),
        *("## Scores", *_scores(info, run)),
        *("## Pretrained weights", "\n".join(f"- {markdown(line)}" for line in info.pretrained) or "None took part."),
        *("## Recipe", _code(as_toml(info.recipe), "toml")),
    ]
    return "\n\n".join(blocks) + "\n"


def dataset_card(manifest: Manifest) -> str:
    chosen = ", ".join(
        f"{key} {value}"
        for key, value in manifest.origin.selection
        if key != "groups" and value != Selection.model_fields[key].default
    )
    blocks = [
        f"# {markdown(manifest.name)}",
        f"{manifest.images:,} images, prepared by tcgan ({chosen}; fingerprint {manifest.fingerprint[:16]}). {TERMS}",
        _classes(list(manifest.classes), list(manifest.classes.values())),
    ]
    return "\n\n".join(blocks) + "\n"
