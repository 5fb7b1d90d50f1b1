import re

import pytest
import torch
from safetensors.torch import load_file

from tcgan.diffusion.unet import NO_LABEL, UNet
from tcgan.request import Request
from tcgan.schema.diffusion import UNetShape

RENAMES = [
    (r"time_embed", "time"),
    (r"label_emb", "labels"),
    (r"input_blocks\.0\.0", "stem"),
    (r"input_blocks\.(\d+)", lambda match: f"down.{int(match[1]) - 1}"),
    (r"middle_block", "middle"),
    (r"output_blocks", "up"),
    (r"in_layers\.0", "norm1"),
    (r"in_layers\.2", "conv1"),
    (r"emb_layers\.1", "modulation"),
    (r"out_layers\.0", "norm2"),
    (r"out_layers\.3", "conv2"),
    (r"skip_connection", "shortcut"),
    (r"\.op\.", ".conv."),
    (r"^out\.0", "last_norm"),
    (r"^out\.2", "last_conv"),
    (r"proj_out", "out"),
]


@pytest.mark.parametrize(
    ("name", "options"), [("iddpm", {"heads": 4}), ("adm", {"head_width": 16, "resampling": "residual"})]
)
def test_the_authors_outputs_are_reproduced(vectors, name, options):
    tensors, weights = load_file(vectors / f"{name}.safetensors"), {}
    for key in (key for key in tensors if key.startswith("unet.")):
        weight, key = tensors[key].float(), key.removeprefix("unet.")
        for pattern, replacement in RENAMES:
            key = re.sub(pattern, replacement, key)
        if name == "iddpm" and "qkv" in key:
            weight = weight.unflatten(0, (4, 3, -1)).transpose(0, 1).flatten(0, 2)
        weights[key] = weight[:, :, 0] if weight.ndim == 3 else weight
    network = UNet(UNetShape(width=32, multipliers=[1, 2], blocks=1, attention=[8], **options), 16, 3, 5).eval()
    network.load_state_dict(weights)
    output = network(tensors["in.x"], tensors["in.time"], tensors["in.labels"])
    assert (output - tensors["out.noise"]).norm() < 1e-4 * tensors["out.noise"].norm()


@pytest.mark.parametrize(
    ("recipe", "resolution", "parameters", "per_class"),
    [("iddpm-32", 32, 52_542_979, 512), ("iddpm-64", 64, 121_060_483, 512), ("adm-64", 64, 295_131_267, 768)],
)
def test_the_papers_recipes_have_the_authors_parameter_counts(recipe, resolution, parameters, per_class):
    shape = Request("diffusion", recipe=f"base/{recipe}").draft.model
    with torch.device("meta"):
        counts = [sum(w.numel() for w in UNet(shape, resolution, 3, classes).parameters()) for classes in (0, 10)]
    assert counts == [parameters, parameters + 10 * per_class]


def test_a_fresh_network_outputs_zero_and_no_label_adds_nothing():
    network = UNet(UNetShape(width=8, multipliers=[1, 2], blocks=1, patch=2, norm_groups=2), 16, 1, 2).eval()
    x, time = torch.randn(1, 1, 16, 16).expand(3, -1, -1, -1), torch.ones(3)
    labels = torch.tensor([0, 1, NO_LABEL])
    assert torch.equal(network(x, time, labels), torch.zeros_like(x))
    for weight in network.parameters():
        weight.data += 0.1 * torch.randn_like(weight)
    network.labels.weight.data[1] = 0
    first, second, unlabelled = network(x, time, labels)
    torch.testing.assert_close(second, unlabelled)
    assert not torch.allclose(first, unlabelled, atol=1e-3)
