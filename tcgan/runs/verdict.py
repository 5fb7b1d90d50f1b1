"""What a run's checks and a model's scores mean, in plain words, against yardsticks from the real images."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean

from tcgan.config.schema import Recipe
from tcgan.runs.evaluation import MEASURES, Evaluation
from tcgan.runs.run import COPYING, Run
from tcgan.runs.snapshots import Findings, Snapshot
from tcgan.system.text import listing, number

NOT_LEARNT = 0.25  # the texture gap above which pictures are speckle or smears
SHAPELESS = 1.5  # the variety above which samples lack the layout that the real images share
REPETITIVE = 0.55
COLLAPSED = 0.3
_SMEARED = 0.75  # the deficit of contours, in real standard deviations
_FOLLOWED = 0.4  # of the way from chance to the real images' accuracy
_FEWEST_FOR_A_FIRM_SCORE = 200
_NO_FAULT = "The check finds no fault in what it measured. It cannot tell whether pictures are good: look at them."
_NO_TREND = "On latents the checks cannot tell whether it is still improving. Compare snapshots with `tcgan eval`."
_MEMORISING = (
    "Memorising: it does far better on its training images than on others, so many samples may redraw one too loosely "
    "to count as copies. Do not share them as new."
)
_LONGER = "`tcgan resume RUN --minutes N` trains it further."  # without the run's path, since reports are shared


@dataclass(frozen=True)
class Verdict:
    """What is wrong with a model, by kind of fault; and what else was, or could not be, measured."""

    warnings: dict[str, str] = field(default_factory=dict)
    remarks: list[str] = field(default_factory=list)

    @property
    def sentences(self) -> list[str]:
        return [*self.warnings.values(), *self.remarks]


def chance_accuracy(sizes: Sequence[float]) -> float:
    """The accuracy of samples that have the classes' frequencies, but ignore their labels."""
    return sum(size**2 for size in sizes) / sum(sizes) ** 2


def _can_tell_classes(real_accuracy: float, chance: float) -> bool:
    return real_accuracy - chance >= 0.15 * (1 - chance)


def _copying(copy_rate: float | None) -> dict[str, str]:
    if copy_rate is None or copy_rate <= COPYING:
        return {}
    return {"copying": f"Copying: {copy_rate:.0%} of the samples repeat a training image, so do not share them as new."}


def _collapse(varieties: Mapping[str, float], features: str = "") -> dict[str, str]:
    """Judge each class's variety. `features` are named where they are not the usual ones."""
    if not varieties:
        return {}
    mean = fmean(varieties.values())
    of_real = f"of the real images' variety{f' on {features}' if features else ''}"
    names = [name for name, share in varieties.items() if share < COLLAPSED]
    if names and len(varieties) > 1:
        which = f"{len(names)} of {len(varieties)} classes ({listing(names, 5)})"
        return {"collapse": f"Collapsed: {which} have less than {COLLAPSED:.0%} {of_real}; all average {mean:.0%}."}
    if names:
        return {"collapse": f"Collapsed: the samples have {mean:.0%} {of_real}."}
    return {"repetitive": f"Repetitive: the samples have {mean:.0%} {of_real}."} if mean < REPETITIVE else {}


def _labels_ignored(accuracy: float, real_accuracy: float, chance: float, samples: int) -> dict[str, str]:
    error = (chance * (1 - chance) / samples) ** 0.5
    if not _can_tell_classes(real_accuracy, chance) or accuracy + error >= chance + _FOLLOWED * (
        real_accuracy - chance
    ):
        return {}
    return {
        "labels": f"Labels not followed: {accuracy:.0%} of the samples look like their class, against "
        f"{real_accuracy:.0%} of the real images, and {chance:.0%} by chance."
    }


def _not_learnt(found: Findings) -> dict[str, str]:
    # One picture for all seeds is far from the whole set's textures, however well it is drawn.
    is_collapsed = found.variety is not None and found.variety < COLLAPSED
    if (found.texture_gap or 0) > NOT_LEARNT * (2 if is_collapsed else 1):
        gap = f"a gap of {number(found.texture_gap, 2)}, where real images have 0 and passable ones under {NOT_LEARNT}"
        return {"not learnt": f"Not learnt yet: the samples' textures are unlike the real images' ({gap})."}
    if (found.contour_deficit or 0) > _SMEARED:
        return {"not learnt": "Not learnt yet: the samples are smears, without the real images' contours."}
    return {}


def _varieties(snapshot: Snapshot) -> dict[str, float]:
    return {name: found.variety for name, found in snapshot.findings.classes.items()} if snapshot.findings else {}


def collapsed_classes(snapshot: Snapshot) -> list[str]:
    return [name for name, share in _varieties(snapshot).items() if share < COLLAPSED and snapshot.settled]


def _faults(run: Run, snapshot: Snapshot, with_remedies: bool = True) -> dict[str, str]:
    """What is wrong with one snapshot, by kind of fault."""
    found = snapshot.findings
    if found is None:
        return {}
    recipe: Recipe = run.record.recipe
    faults = _not_learnt(found) | _copying(found.copy_rate)
    if "copying" not in faults and recipe.is_memorising(snapshot.status):
        faults["memorising"] = _MEMORISING
    if snapshot.settled:
        faults |= _collapse(_varieties(snapshot))
    if snapshot.settled and "not learnt" not in faults and found.accuracy and found.chance:
        faults |= _labels_ignored(*found.accuracy, found.chance, found.samples)
    # Samples that mix the classes also vary too much, and that is another fault.
    if snapshot.settled and (found.variety or 0) > SHAPELESS and not faults.keys() & {"not learnt", "labels"}:
        faults["not learnt"] = "Not learnt yet: the samples lack the layout that the real images share."
    if not with_remedies:
        return faults
    varied = recipe.collapse_remedy() if len(run.record.classes) > 1 else "Add images."
    remedies = {
        "not learnt": _LONGER,
        **dict.fromkeys(("copying", "memorising"), "Add images, or train for less."),
        "labels": recipe.weak_labels_remedy() or _LONGER,
        # Until it has learnt, little variety says nothing of its settings.
        **dict.fromkeys(("collapse", "repetitive"), "" if "not learnt" in faults else varied),
    }
    statuses = [
        earlier.status for earlier in run.record.snapshots if earlier.findings and earlier.steps <= snapshot.steps
    ]
    return {kind: f"{text} {remedies[kind]}".strip() for kind, text in faults.items()} | recipe.schedule_concerns(
        statuses
    )


def new_warnings(run: Run) -> list[str]:
    """What went wrong between the two newest checks. That a run in progress has not learnt yet is no news."""
    *earlier, newest = (snapshot for snapshot in run.record.snapshots if snapshot.findings)
    before = _faults(run, earlier[-1]) if earlier else {}
    return [text for kind, text in _faults(run, newest).items() if kind not in (*before, "not learnt")]


def _trend(checked: list[tuple[Snapshot, Findings]]) -> Verdict:
    """Say which way the run is going, from its checks under the newest protocol."""
    last, newest = checked[-1]
    checked = [(snapshot, found) for snapshot, found in checked if found.protocol == newest.protocol]
    if len(checked) < 3:
        return Verdict(remarks=["There are too few checks to tell whether it is still improving."])
    third = len(checked) // 3
    late, before = ([found for _, found in part] for part in (checked[-third:], checked[-2 * third : -third]))
    distance, earlier_distance = (fmean(found.distance for found in part) for part in (late, before))
    gap, earlier_gap = (fmean(found.texture_gap or 0 for found in part) for part in (late, before))
    lowest, at_lowest = min(checked, key=lambda pair: pair[1].distance)
    if min(newest.distance, distance) > 1.25 * at_lowest.distance:
        change = (
            f"from {number(at_lowest.distance)} at {lowest.kimg:g} kimg to {number(newest.distance)} at {last.kimg:g}"
        )
        return Verdict(
            {"worse": f"Getting worse: the distance has risen {change}. More of this training will not help."}
        )
    if newest.copy_rate > COPYING or _collapse(_varieties(last)).keys() == {"collapse"} or _not_learnt(newest):
        return Verdict()  # the distance also falls as a model memorises, and the faults have their own remedies
    if distance < 0.92 * earlier_distance or gap < min(0.8 * earlier_gap, earlier_gap - 0.02):
        return Verdict(remarks=[f"Still improving. {_LONGER}"])
    return Verdict(remarks=["The checks have levelled off, though a new run with a larger budget may do better."])


def _measured(run: Run, snapshot: Snapshot, found: Findings) -> list[str]:
    """State a check's figures, and what it could not measure."""
    variety = "" if found.variety is None else f", and they have {found.variety:.0%} of the real images' variety"
    remarks = [f"Of its samples {found.copy_rate:.0%} are copies{variety}."]
    if found.searched < 1:
        remarks.append(
            f"Copies were looked for in {found.searched:.0%} of the training images; `tcgan eval` searches all."
        )
    classes = len(run.record.classes)
    if len(found.classes) < max(classes, 1):
        which = f"for {classes - len(found.classes):,} of the {classes:,} classes" if classes else "at all"
        remarks.append(
            f"Variety could not be measured {which}, for want of images or samples; `tcgan eval` draws more."
        )
    if not snapshot.settled:
        remarks.append("The transition is not over, so collapse and labels were not judged.")
    elif found.accuracy and found.chance and _can_tell_classes(found.accuracy[1], found.chance):
        remarks.append(
            f"A crude probe puts {found.accuracy[0]:.0%} of them in their class, "
            f"and {found.accuracy[1]:.0%} of the real images."
        )
    elif found.accuracy:
        remarks.append(
            "Whether labels are followed could not be measured: a crude probe cannot tell the real classes apart."
        )
    return remarks


def judge_snapshot(run: Run, snapshot: Snapshot, with_remedies: bool = True) -> Verdict:
    """Judge one snapshot by its check."""
    found = snapshot.findings
    if found is None:
        return Verdict(remarks=[f"The snapshot at {snapshot.kimg:g} kimg was not checked, so nothing is known of it."])
    warnings = _faults(run, snapshot, with_remedies)
    if found.measures != MEASURES:
        outdated = "Its check is from tcgan 0.1, which missed many faults. `tcgan eval` measures it afresh."
        return Verdict(warnings, [outdated])
    remarks = _measured(run, snapshot, found)
    if not warnings:
        remarks.append(_NO_FAULT)
    return Verdict(warnings, remarks)


def judge_run(run: Run) -> Verdict:
    """Judge the snapshot that stands for a run, and which way the run is going."""
    if not run.record.snapshots:
        return Verdict(remarks=["There is no snapshot to judge yet."])
    if not run.record.recipe.DRAWS_IMAGES:
        return Verdict(remarks=["An encoder draws no samples. Judge it by its clusters."])
    chosen = run.chosen()
    own = judge_snapshot(run, chosen)
    checked = [(snapshot, snapshot.findings) for snapshot in run.record.snapshots if snapshot.findings]
    if not chosen.findings:
        return own
    last = checked[-1][0]
    later = {
        kind: f"Later, at {last.kimg:g} kimg: {text}"
        for kind, text in _faults(run, last).items()
        if kind not in own.warnings
    }
    trend = Verdict(remarks=[_NO_TREND]) if run.record.recipe.is_on_latents else _trend(checked)
    # That the chosen snapshot has no fault must not reassure where the run has one.
    remarks = [text for text in own.remarks if text != _NO_FAULT or not (later or trend.warnings)]
    role = "best" if chosen == run.best() else "last"
    distance = f"a distance of {number(chosen.findings.distance)} on {chosen.findings.network}"
    heading = f"The {role} snapshot is at {chosen.kimg:g} kimg, with {distance}."
    return Verdict(own.warnings | later | trend.warnings, [heading, *remarks, *trend.remarks])


def judge_scores(result: Evaluation, by_class: Mapping[str, Mapping[str, float]]) -> tuple[list[str], list[str]]:
    """Find the warnings and remarks that an evaluation's scores call for."""
    scores = {name: value for name, value in result.scores.items() if value is not None and math.isfinite(value)}
    counts = result.protocol["counts"]
    warnings = _copying(scores.get("copy_rate"))
    remarks = []
    if "variety" in result.scores:
        # The variance of fewer samples is too rough to call one class collapsed.
        shares = {
            n: row["variety"] for n, row in by_class.items() if row["samples"] > 2 and math.isfinite(row["variety"])
        }
        overall = {"": scores["variety"]} if "variety" in scores else {}
        warnings |= _collapse(
            shares or overall, "" if (features := result.networks["variety"]) == "layouts" else features
        )
        if lacking := [name for name, row in by_class.items() if not math.isfinite(row["variety"])]:
            remarks.append(
                f"Variety leaves out {len(lacking):,} classes with too few images or samples: {listing(lacking)}."
            )
    if "accuracy" in scores:
        chance = chance_accuracy([row["samples"] for row in by_class.values()])
        warnings |= _labels_ignored(scores["accuracy"], scores["accuracy_of_real"], chance, counts["fake"])
        if not _can_tell_classes(scores["accuracy_of_real"], chance):
            remarks.append("Accuracy says little here: these features cannot tell the real classes apart.")
    if min(counts.values()) < _FEWEST_FOR_A_FIRM_SCORE:
        remarks.append(
            f"With {counts['fake']:,} samples and {counts['real']:,} real images these scores are rough: "
            f"Fréchet distances come out too high, and a share can be off by {min(counts.values()) ** -0.5:.0%}."
        )
    return list(warnings.values()), remarks
