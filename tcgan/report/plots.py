"""Curves over training, for one run or several."""

import io
from collections.abc import Callable, Mapping, Sequence
from statistics import fmean
from typing import Any, NamedTuple

from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.ticker import LogFormatter

from tcgan.runs.run import COPYING, SHOWN_AS, Run
from tcgan.runs.snapshots import ClassFindings, Findings, Snapshot
from tcgan.runs.verdict import COLLAPSED, NOT_LEARNT

Points = list[tuple[float, float]]


class Curve(NamedTuple):
    """One line of a plot."""

    run: int  # its place in the report, which sets its colour
    points: Points
    label: str = ""
    is_faint: bool = False


class Plot(NamedTuple):
    """Curves that share their axes."""

    name: str
    title: str
    curves: list[Curve]
    limit: float | None = None  # a level that is worth a line
    is_logarithmic: bool = False


def _checked(run: Run, value: Callable[[Findings], float | None], measures: int) -> Points:
    found = ((snapshot.kimg, snapshot.findings) for snapshot in run.record.snapshots if snapshot.findings)
    points = ((kimg, value(findings)) for kimg, findings in found if findings.measures == measures)
    return [(kimg, y) for kimg, y in points if y is not None]


def _logged(entries: Sequence[Mapping[str, Any]], name: str) -> Points:
    return [(entry["kimg"], entry[name]) for entry in entries if entry.get(name) is not None]


def _over_seeds(number: int, series: Sequence[Points], label: str = "") -> list[Curve]:
    """Make a curve of the seeds' mean, wherever all have a point, and a faint one for each of several."""
    series = [points for points in series if points]
    by_kimg = [dict(points) for points in series]
    shared = [kimg for kimg, _ in series[0] if all(kimg in other for other in by_kimg)] if series else []
    mean = Curve(number, [(kimg, fmean(points[kimg] for points in by_kimg)) for kimg in shared], label)
    return [*(Curve(number, points, label, is_faint=True) for points in series if len(series) > 1), mean]


def _distances(groups: Sequence[Sequence[Run]]) -> list[Plot]:
    """A plot for each protocol, because distances under different ones must not share an axis."""
    series: dict[tuple[str, int, int, str], dict[int, list[Points]]] = {}
    for number, run in ((number, run) for number, runs in enumerate(groups) for run in runs):
        found = [(snapshot.kimg, snapshot.findings) for snapshot in run.record.snapshots if snapshot.findings]
        for protocol in dict.fromkeys(findings.protocol for _, findings in found):
            points = [(kimg, findings.distance) for kimg, findings in found if findings.protocol == protocol]
            series.setdefault((*protocol, run.record.request.get("the images", "")), {}).setdefault(number, []).append(
                points
            )
    return [
        Plot(
            f"distance{f'-{index + 1}' if index else ''}",
            f"{'FID' if network == 'inception' else f'Fréchet distance on {network}'}, {samples:,} samples",
            [curve for number, seeds in by_group.items() for curve in _over_seeds(number, seeds)],
            is_logarithmic=True,
        )
        for index, ((network, samples, *_), by_group) in enumerate(series.items())
    ]


def _classes_under(snapshot: Snapshot, measures: int) -> dict[str, ClassFindings]:
    return snapshot.findings.classes if snapshot.findings and snapshot.findings.measures == measures else {}


def plots_of(groups: Sequence[Sequence[Run]]) -> list[Plot]:
    """Describe the plots of some groups, each of which is one run, or runs that differ only in their seed."""
    variety: list[Curve] = []
    copies: list[Curve] = []
    gaps: list[Curve] = []
    schedules: list[Curve] = []
    losses: list[Curve] = []
    terms: list[Curve] = []
    # Findings under earlier measures are not drawn beside those under later ones.
    snapshots = (snapshot for runs in groups for run in runs for snapshot in run.record.snapshots)
    measures = max((snapshot.findings.measures for snapshot in snapshots if snapshot.findings), default=0)
    for number, runs in enumerate(groups):
        if len(groups) == len(runs) == 1:
            by_class: dict[str, Points] = {}
            for snapshot in runs[0].record.snapshots:
                for name, found in _classes_under(snapshot, measures).items():
                    by_class.setdefault(name, []).append((snapshot.kimg, found.variety))
            variety += [Curve(number, points, is_faint=True) for points in list(by_class.values())[:100]]
        variety += _over_seeds(number, [_checked(run, lambda findings: findings.variety, measures) for run in runs])
        copies += _over_seeds(number, [_checked(run, lambda findings: findings.copy_rate, measures) for run in runs])
        gaps += _over_seeds(number, [_checked(run, lambda findings: findings.texture_gap, measures) for run in runs])
        logs = [run.log_entries() for run in runs]
        for curves, names in (
            (schedules, ("transition", "generator_transition", "ada_p", "overfitting", "augmentation")),
            (losses, ("loss", "generator_loss", "discriminator_loss")),
        ):
            for name in names:
                curves.append(Curve(number, _logged(logs[0], name), SHOWN_AS.get(name, name.replace("_", " "))))
        for name in dict.fromkeys(key for entry in logs[0] for key in entry if "_loss/" in key):
            terms += _over_seeds(number, [_logged(entries, name) for entries in logs], name.replace("_loss/", ": "))
    plots = [
        *_distances(groups),
        Plot("textures", "Texture gap (0 is the real images')", gaps, NOT_LEARNT),
        Plot("variety", "Variety within classes (1 is the real images')", variety, COLLAPSED),
        Plot("copies", "Share of samples that copy a training image", copies, COPYING),
        Plot("schedules", "Schedules", schedules),
        Plot("losses", "Losses", losses),
        Plot("terms", "Plug-ins' loss terms, before their weights", terms),
    ]
    plots = [plot._replace(curves=[curve for curve in plot.curves if curve.points]) for plot in plots]
    return [plot for plot in plots if plot.curves]


def draw(plot: Plot, runs: Sequence[Run], names: Sequence[str]) -> bytes:
    """The plot as a PNG file, with each run's transition shaded."""
    with rc_context({"text.parse_math": False, "font.size": 9, "axes.spines.top": False, "axes.spines.right": False}):
        figure = Figure(figsize=(5, 3), dpi=130)
        figure.subplots_adjust(left=0.11, right=0.97, bottom=0.15, top=0.9)
        axes = figure.add_subplot(title=plot.title, xlabel="kimg", yscale="log" if plot.is_logarithmic else "linear")
        kinds = list(dict.fromkeys(curve.label for curve in plot.curves))
        legend = {}
        for curve in plot.curves:
            style = {"lw": 0.6, "alpha": 0.3} if curve.is_faint else {"marker": "." if len(curve.points) < 30 else ""}
            dashes = ("-", "--", ":")[kinds.index(curve.label) % 3]
            (line,) = axes.plot(*zip(*curve.points, strict=True), color=f"C{curve.run}", ls=dashes, **style)
            if label := ", ".join(filter(None, [names[curve.run] if len(runs) > 1 else "", curve.label])):
                legend[f" {label}"] = line  # matplotlib hides a label that starts with an underscore
        for number in {curve.run for curve in plot.curves}:
            fade = runs[number].record.recipe.label_fade()
            if fade and any("transition" in snapshot.status for snapshot in runs[number].record.snapshots):
                axes.axvspan(fade.start_kimg, fade.settled_kimg, color=f"C{number}", alpha=0.1, lw=0)
        if plot.limit is not None:
            axes.axhline(plot.limit, color="firebrick", lw=0.8, ls=":")
        if plot.is_logarithmic:
            axes.yaxis.set_major_formatter("{x:g}")
            axes.yaxis.set_minor_formatter(LogFormatter(minor_thresholds=(2, 1)))
        elif all(y >= 0 for curve in plot.curves for _, y in curve.points):
            axes.set_ylim(bottom=0)
        axes.set_xlim(left=0)
        if legend:
            axes.legend(legend.values(), legend.keys(), frameon=False, fontsize=8)
        file = io.BytesIO()
        figure.savefig(file, format="png", metadata={"Software": "tcgan"})
    return file.getvalue()
