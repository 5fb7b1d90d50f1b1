"""What a run's checks mean, in plain words."""

from tcgan.runs import COPYING, Snapshot
from tcgan.schema import GanRecipe, Recipe
from tcgan.text import listing

COLLAPSED = 0.3


def collapsed_classes(snapshot: Snapshot) -> list[str]:
    classes = snapshot.findings.classes if snapshot.findings and snapshot.settled else {}
    return [name for name, found in classes.items() if found.variety < COLLAPSED]


def _against_collapse(recipe: Recipe) -> str:
    if not isinstance(recipe, GanRecipe):
        return "train for longer, or add images"
    if recipe.model.conditioning != "transitional":
        return "fade the labels in, as train-gan does by default"
    if recipe.transition.variety_target:
        return "raise transition.variety_target"
    return "lower transition.generator_clip, or start the transition later"


def concerns(recipe: Recipe, history: list[Snapshot]) -> dict[str, str]:
    """What is wrong at the last snapshot of `history`, keyed so that each thing is said once."""
    now, found = history[-1], {}
    if names := collapsed_classes(now):
        what = "The samples have" if names == [""] else f"{listing(names, 5)} {'has' if len(names) == 1 else 'have'}"
        remedy = "add images" if names == [""] else _against_collapse(recipe)
        found[f"collapse {names}"] = (
            f"{what} collapsed: less than {COLLAPSED:.0%} of the real images' variety. If it lasts, {remedy}."
        )
    if now.findings and now.findings.copy_rate > COPYING:
        found["copying"] = (
            f"The model is copying: {now.findings.copy_rate:.0%} of its samples are near copies of training images. "
            "Use an earlier snapshot, train for less, or add images."
        )
    checked = [snapshot for snapshot in history if snapshot.findings][-2:]
    if isinstance(recipe, GanRecipe) and recipe.ada.transforms and recipe.ada.max_p and len(checked) == 2:
        ceiling = recipe.ada.max_p
        if all(snapshot.status.get("ada_p", 0) >= 0.98 * ceiling for snapshot in checked):
            found["ada"] = (
                f"ADA's p is stuck at its ceiling of {ceiling:g}: the discriminator has memorised the images, and "
                "rotations or odd colours may leak into samples. Add images, or raise loss.r1_gamma."
            )
    return found


def new_concerns(recipe: Recipe, history: list[Snapshot]) -> list[str]:
    before = concerns(recipe, history[:-1]) if len(history) > 1 else {}
    return [text for key, text in concerns(recipe, history).items() if key not in before]
