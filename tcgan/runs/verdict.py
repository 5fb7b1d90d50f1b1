"""What a run's checks mean, in plain words."""

from tcgan.config.schema import Recipe
from tcgan.runs.run import COPYING
from tcgan.runs.snapshots import Snapshot
from tcgan.system.text import listing

COLLAPSED = 0.3


def collapsed_classes(snapshot: Snapshot) -> list[str]:
    classes = snapshot.findings.classes if snapshot.findings and snapshot.settled else {}
    return [name for name, found in classes.items() if found.variety < COLLAPSED]


def concerns(recipe: Recipe, history: list[Snapshot]) -> dict[str, str]:
    """What is wrong at the last snapshot of `history`, keyed so that each thing is said once."""
    now = history[-1]
    found = {}
    if names := collapsed_classes(now):
        what = "The samples have" if names == [""] else f"{listing(names, 5)} {'has' if len(names) == 1 else 'have'}"
        remedy = "add images" if names == [""] else recipe.collapse_remedy()
        found[f"collapse {names}"] = (
            f"{what} collapsed: less than {COLLAPSED:.0%} of the real images' variety. If it lasts, {remedy}."
        )
    if now.findings and now.findings.copy_rate > COPYING:
        found["copying"] = (
            f"The model is copying: {now.findings.copy_rate:.0%} of its samples are near copies of training images. "
            "Use an earlier snapshot, train for less, or add images."
        )
    return found | recipe.schedule_concerns([snapshot.status for snapshot in history if snapshot.findings])


def new_concerns(recipe: Recipe, history: list[Snapshot]) -> list[str]:
    before = concerns(recipe, history[:-1]) if len(history) > 1 else {}
    return [text for key, text in concerns(recipe, history).items() if key not in before]
