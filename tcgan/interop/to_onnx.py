"""A GAN's generator as an ONNX file."""

import io
import json
import logging
import warnings
from contextlib import redirect_stdout
from importlib.util import find_spec
from pathlib import Path

import torch
from torch import Tensor, nn

from tcgan.errors import InputError
from tcgan.models.gan.interfaces import BaseGenerator
from tcgan.models.planes import for_other_tools
from tcgan.runs.model_file import ModelInfo


class _Drawing(nn.Module):
    def __init__(self, network: BaseGenerator, info: ModelInfo) -> None:
        super().__init__()
        self.info = info
        self.network = network

    def forward(self, z: Tensor, labels: Tensor | None = None) -> Tensor:
        return for_other_tools(self.network(z, labels), self.info.extra, self.info.is_translucent)


def usage(network: BaseGenerator, info: ModelInfo, name: str) -> str:
    labels = ', "labels": np.array([0])' if info.classes else ""
    last = f"; the last channel is the {info.extra}" if info.extra else ""
    return f"""
import numpy as np
import onnxruntime

session = onnxruntime.InferenceSession({name!r})
z = np.random.RandomState(0).randn(1, {network.latent_dim}).astype(np.float32)
(images,) = session.run(None, {{"z": z{labels}}})  # (N, C, H, W), from -1 to 1{last}
"""


def write(network: BaseGenerator, info: ModelInfo, path: Path) -> None:
    if not find_spec("onnxscript"):
        raise InputError("ONNX needs tcgan's onnx extra.", "Run: pip install onnx onnxscript")
    count = torch.export.Dim("count")
    inputs = {"z": torch.zeros(2, network.latent_dim)}
    if info.classes:
        inputs["labels"] = torch.zeros(2, dtype=torch.int64)
    levels = {noisy: noisy.level for noisy in map(logging.getLogger, ("torch.onnx", "onnxscript"))}
    for noisy in levels:
        noisy.setLevel(logging.ERROR)
    try:
        # Some releases of the exporter print their progress, which would spoil --json.
        with warnings.catch_warnings(action="ignore"), redirect_stdout(io.StringIO()), torch.no_grad():
            program = torch.onnx.export(
                _Drawing(network.cpu(), info).eval(),
                tuple(inputs.values()),
                input_names=list(inputs),
                output_names=["images"],
                dynamic_shapes={name: {0: count} for name in inputs},
                verbose=False,
            )
    finally:
        for noisy, level in levels.items():
            noisy.setLevel(level)
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # they hold this machine's paths
    program.model.metadata_props["class_names"] = json.dumps(info.classes)
    program.save(path, external_data=False)
