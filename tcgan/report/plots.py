"""Curves over training, for one run or several."""

import io
from collections.abc import Callable, Sequence
from statistics import fmean
from typing import NamedTuple

from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.ticker import LogFormatter

from tcgan.runs import COPYING, Findings, Run
from tcgan.schema import GanRecipe
from tcgan.verdict import COLLAPSED

Points = list[tuple[float, float]]


class Curve(NamedTuple):
    run: int  # its place in the report, which sets its colour
    points: Points
    label: str = ""
    is_faint: bool = False


class Plot(NamedTuple):
    name: str
    title: str
    curves: list[Curve]
    limit: float | None = None  # a level that is worth a line
    is_logarithmic: bool = False


def _checked(run: Run, value: Callable[[Findings], float | None]) -> Points:
    points = ((snapshot.kimg, value(snapshot.findings)) for snapshot in run.record.snapshots if snapshot.findings)
    return [(kimg, y) for kimg, y in points if y is not None]


def _distances(runs: Sequence[Run]) -> list[Plot]:
    """A plot for each protocol, because distances under different ones must not share an axis."""
    groups: dict[tuple[str, int, str], list[Curve]] = {}
    for number, run in enumerate(runs):
        for network, samples in dict.fromkeys(s.findings.protocol for s in run.record.snapshots if s.findings):
            points = [
                (s.kimg, s.findings.distance)
                for s in run.record.snapshots
                if s.findings and s.findings.protocol == (network, samples)
            ]
            groups.setdefault((network, samples, run.record.request["the images"]), []).append(Curve(number, points))
    return [
        Plot(
            f"distance{f'-{index + 1}' if index else ''}",
            f"{'FID' if network == 'inception' else f'Fréchet distance on {network}'}, {samples:,} samples",
            curves,
            is_logarithmic=True,
        )
        for index, ((network, samples, _), curves) in enumerate(groups.items())
    ]


def plots_of(runs: Sequence[Run]) -> list[Plot]:
    variety: list[Curve] = []
    copies: list[Curve] = []
    schedules: list[Curve] = []
    losses: list[Curve] = []
    for number, run in enumerate(runs):
        by_class: dict[str, Points] = {}
        for snapshot in run.record.snapshots:
            for name, found in snapshot.findings.classes.items() if snapshot.findings else ():
                by_class.setdefault(name, []).append((snapshot.kimg, found.variety))
        if len(runs) == 1:
            variety += [Curve(number, points, is_faint=True) for points in list(by_class.values())[:100]]
        variety.append(
            Curve(number, _checked(run, lambda f: fmean(c.variety for c in f.classes.values()) if f.classes else None))
        )
        copies.append(Curve(number, _checked(run, lambda findings: findings.copy_rate)))
        entries = run.entries(run.log.name)
        for curves, names in (
            (schedules, ("transition", "ada_p")),
            (losses, ("loss", "generator_loss", "discriminator_loss")),
        ):
            for name in names:
                points = [(entry["kimg"], entry[name]) for entry in entries if entry.get(name) is not None]
                curves.append(
                    Curve(number, points, {"transition": "λ", "ada_p": "ADA p"}.get(name, name.replace("_", " ")))
                )
    plots = [
        *_distances(runs),
        Plot("variety", "Variety within classes (1 is the real images')", variety, COLLAPSED),
        Plot("copies", "Share of samples that copy a training image", copies, COPYING),
        Plot("schedules", "λ and ADA's p", schedules),
        Plot("losses", "Losses", losses),
    ]
    plots = [plot._replace(curves=[curve for curve in plot.curves if curve.points]) for plot in plots]
    return [plot for plot in plots if plot.curves]


def draw(plot: Plot, runs: Sequence[Run], names: Sequence[str]) -> bytes:
    """The plot as a PNG file, with each run's transition shaded."""
    with rc_context({"text.parse_math": False, "font.size": 9, "axes.spines.top": False, "axes.spines.right": False}):
        figure = Figure(figsize=(5, 3), dpi=130)
        figure.subplots_adjust(left=0.11, right=0.97, bottom=0.15, top=0.9)
        axes = figure.add_subplot(title=plot.title, xlabel="kimg", yscale="log" if plot.is_logarithmic else "linear")
        kinds, legend = list(dict.fromkeys(curve.label for curve in plot.curves)), {}
        for curve in plot.curves:
            style = {"lw": 0.6, "alpha": 0.3} if curve.is_faint else {"marker": "." if len(curve.points) < 30 else ""}
            dashes = ("-", "--", ":")[kinds.index(curve.label) % 3]
            (line,) = axes.plot(*zip(*curve.points, strict=True), color=f"C{curve.run}", ls=dashes, **style)
            if label := ", ".join(filter(None, [names[curve.run] if len(runs) > 1 else "", curve.label])):
                legend[f" {label}"] = line  # matplotlib hides a label that starts with an underscore
        for number in {curve.run for curve in plot.curves}:
            recipe = runs[number].record.recipe
            if isinstance(recipe, GanRecipe) and any("transition" in s.status for s in runs[number].record.snapshots):
                start, end, clip = recipe.transition.start_kimg, recipe.transition.end_kimg, recipe.transition.clip
                axes.axvspan(start, start + clip * (end - start), color=f"C{number}", alpha=0.1, lw=0)
        if plot.limit is not None:
            axes.axhline(plot.limit, color="firebrick", lw=0.8, ls=":")
        if plot.is_logarithmic:
            axes.yaxis.set_major_formatter("{x:g}")
            axes.yaxis.set_minor_formatter(LogFormatter(minor_thresholds=(2, 1)))
        else:
            axes.set_ylim(bottom=0)
        axes.set_xlim(left=0)
        if legend:
            axes.legend(legend.values(), legend.keys(), frameon=False, fontsize=8)
        file = io.BytesIO()
        figure.savefig(file, format="png", metadata={"Software": "tcgan"})
    return file.getvalue()
