"""Train image generators where labels or images are scarce.

import tcgan

model = tcgan.load("runs/demo")
images = model.generate(8, classes=["bag"])
"""

from tcgan.api import cluster, dry_run, evaluate, export, generate, import_model, load, prepare, train, write_report
from tcgan.errors import InputError, TcganError

__all__ = [
    "InputError",
    "TcganError",
    "cluster",
    "dry_run",
    "evaluate",
    "export",
    "generate",
    "import_model",
    "load",
    "prepare",
    "train",
    "write_report",
]
