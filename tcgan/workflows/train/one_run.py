"""Carrying out a plan: the loop, and then the report."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tcgan.config.recipe import plugin_files
from tcgan.errors import StoppedError
from tcgan.runs.run import REPORT, Run
from tcgan.runs.verdict import Verdict, judge_run
from tcgan.system import device, ranks
from tcgan.system.text import listing
from tcgan.training.loop import Loop
from tcgan.workflows.train.assembly import advice_on_memory, build_trainer
from tcgan.workflows.train.fine_tune import start_from
from tcgan.workflows.train.plan import Plan
from tcgan.workflows.train.snapshot_check import check_for

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Trained:
    """Where a finished run's results are."""

    run: Path
    model: Path
    best: Path
    kimg: float
    images_per_second: float | None
    report: Path
    verdict: Verdict
    study: Path | None = None  # the folder of a recipe's several runs, of which this is the last
    runs: Sequence[Trained] = ()


def carry_out(plan: Plan) -> Trained:
    """Start the plan's run, resume it, or leave it alone if it is finished."""
    run = plan.run
    if edited := [name for name, now in plugin_files(plan.recipe).items() if now not in run.record.plugins.values()]:
        log.warning(
            "%s has changed since %s began. To train it afresh, choose another --out.", listing(edited), run.path
        )
    if run.is_finished:
        log.info("%s is finished. To train it further: %s --minutes N", run.path, run.resume_command)
    else:
        try:
            _train(plan)
        except StoppedError:
            write_report_or_warn(run.path)
            raise
        write_report_or_warn(run.path)
    return ranks.on_main(lambda: _result(run))


def _result(run: Run) -> Trained:
    last = run.snapshot_path(run.last())
    best = run.snapshot_path(run.best())
    return Trained(run.path, last, best, run.kimg, run.record.images_per_second, run.path / REPORT, judge_run(run))


def _train(plan: Plan) -> None:
    plan.run.record.dataset = str(plan.dataset.path.resolve())
    with advice_on_memory(plan.recipe):
        trainer = build_trainer(plan.info, plan.dataset, plan.labels)
        if plan.init and not plan.run.record.steps:
            start_from(plan.init, trainer, plan.info)
        several = f"{ranks.count()} × " if ranks.count() > 1 else ""
        log.info(
            "Training %s for %g kimg on %s (%s): %s images of %s, %s.",
            *(plan.run.path, plan.recipe.train.total_kimg, several + device.device().type, trainer.precision),
            *(
                f"{plan.dataset.manifest.images:,}",
                plan.info.shape.size_text,
                f"{len(plan.labels.names) or 'no'} classes",
            ),
        )
        Loop(plan.run, trainer, plan.info, check_for(plan.dataset, plan.labels, plan.info, trainer)).train()


def write_report_or_warn(folder: Path) -> Path:
    def write() -> None:
        from tcgan.report.page import write_report  # matplotlib would delay the first step

        try:
            write_report([folder])
        except Exception as error:  # the model is saved, and that is what the command was for
            log.warning("The report could not be written: %s", error)

    ranks.on_main(write)
    return folder / REPORT
