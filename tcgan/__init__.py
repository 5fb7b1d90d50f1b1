"""Train image generators where labels or images are scarce.

import tcgan

model = tcgan.load("runs/demo")
images = model.generate(8, classes=["bag"])
"""

from tcgan.api import (
    cluster,
    doctor,
    dry_run,
    evaluate,
    evaluate_study,
    export,
    generate,
    import_model,
    load,
    load_plugin,
    prepare,
    resume,
    train,
    write_report,
)
from tcgan.config.registry import register
from tcgan.config.schema.common import Settings
from tcgan.config.shape import ImageShape
from tcgan.errors import InputError, TcganError

__all__ = [
    "ImageShape",
    "InputError",
    "Settings",
    "TcganError",
    "cluster",
    "doctor",
    "dry_run",
    "evaluate",
    "evaluate_study",
    "export",
    "generate",
    "import_model",
    "load",
    "load_plugin",
    "prepare",
    "register",
    "resume",
    "train",
    "write_report",
]
