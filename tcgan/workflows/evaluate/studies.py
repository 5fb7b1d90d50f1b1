"""Scoring every run of a study."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from tcgan.errors import InputError
from tcgan.report.tables import Table, tables_of
from tcgan.runs.evaluation import Evaluation
from tcgan.runs.run import all_runs
from tcgan.runs.study import is_study
from tcgan.system import ranks


@dataclass(frozen=True)
class StudyScores:
    """Each run's evaluation, and the tables that the study's scores now make."""

    runs: list[Evaluation]
    tables: list[Table]


def score_study(folder: Path, score: Callable[[Path], Evaluation]) -> StudyScores:
    if not is_study(folder):
        raise InputError(f"{folder} does not hold a recipe's variants.", "Name the folder that training printed.")
    evaluations = [score(run.path) for run in all_runs(folder) if run.is_finished]
    return StudyScores(evaluations, ranks.on_main(lambda: tables_of(folder)))
