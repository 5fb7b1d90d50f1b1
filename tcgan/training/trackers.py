"""TensorBoard, Weights & Biases and MLflow, through Accelerate, for a run that asks for them."""

import logging
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from tcgan.config.recipe import as_table, flattened
from tcgan.config.schema.common import Train
from tcgan.errors import InputError
from tcgan.runs.run import Run
from tcgan.system import ranks
from tcgan.system.storage import digest

log = logging.getLogger(__name__)

_MLFLOW_RUN = "mlflow-run.txt"


def check_installed(config: Train) -> None:
    if missing := [name for name in config.trackers if not find_spec(name)]:
        raise InputError(f"The tracker {missing[0]} is not installed.", f"Run: pip install {missing[0]}")


class Trackers:
    """The trackers that a run asks for. Their step is the number of images shown."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self._open: dict[str, Any] = {}

    def __enter__(self) -> None:
        for name in dict.fromkeys(self.run.record.recipe.train.trackers) if ranks.index() == 0 else ():
            try:
                self._open[name] = self._start(name)
            except Exception as error:  # a server that is down is not worth a run
                log.warning("%s could not start, and training goes on: %s", name, error)

    def _start(self, name: str) -> Any:
        from accelerate import tracking

        run = self.run
        folder = self.run.path.resolve()
        if name == "tensorboard":
            # Events from after the checkpoint that the run resumes from are hidden.
            tracker = tracking.TensorBoardTracker(name, folder, purge_step=round(1000 * run.kimg) + 1)
        elif name == "wandb":
            same_run = digest([str(folder), run.record.request])[:16]
            tracker = tracking.WandBTracker("tcgan", name=folder.name, dir=folder, id=same_run, resume="allow")
        else:
            known = folder / _MLFLOW_RUN
            same_run = known.read_text(encoding="utf-8") if known.exists() else ""
            tracker = tracking.MLflowTracker("tcgan", run_id=same_run or None, run_name=folder.name)
        tracker.start()
        if name == "mlflow":
            known.write_text(tracker.tracker.info.run_id, encoding="utf-8")
        # MLflow refuses a setting that changes, as a resumed run's budget may.
        if name == "wandb" or (name == "mlflow" and not same_run):
            tracker.store_init_configuration({key: str(value) for key, value in flattened(as_table(run.record.recipe))})
        return tracker

    def log(self, images_seen: int, values: dict[str, float], picture: Path | None) -> None:
        for name, tracker in self._open.items():
            tracker.log(values, step=images_seen)
            if picture and picture.exists():
                with Image.open(picture) as image:
                    pixels = np.asarray(image.convert("RGB"))
                if name == "mlflow":
                    tracker.log_artifact(str(picture), "previews")
                else:
                    options = {"dataformats": "NHWC"} if name == "tensorboard" else {}
                    tracker.log_images({"preview": pixels[None]}, step=images_seen, **options)

    def __exit__(self, *error: object) -> None:
        for name, tracker in self._open.items():
            try:
                tracker.finish()
            except Exception as failure:
                log.warning("%s could not finish: %s", name, failure)
