import pytest
import torch

from tcgan.config.request import Request
from tcgan.config.schema.diffusion import UNetConfig
from tcgan.config.shape import ImageShape
from tcgan.models.diffusion.layers import NO_LABEL
from tcgan.models.diffusion.unet import UNet


@pytest.mark.parametrize(
    ("recipe", "resolution", "parameters", "per_class"),
    [("iddpm-32", 32, 52_542_979, 512), ("iddpm-64", 64, 121_060_483, 512), ("adm-64", 64, 295_131_267, 768)],
)
def test_the_papers_recipes_have_the_authors_parameter_counts(recipe, resolution, parameters, per_class):
    shape = Request("diffusion", recipe=f"base/{recipe}").draft.model
    with torch.device("meta"):
        counts = [
            sum(w.numel() for w in UNet(shape, ImageShape.of(resolution, 3), classes).parameters())
            for classes in (0, 10)
        ]
    assert counts == [parameters, parameters + 10 * per_class]


def test_a_fresh_network_outputs_zero_and_no_label_adds_nothing():
    network = UNet(
        UNetConfig(width=8, multipliers=[1, 2], blocks=1, patch=2, norm_groups=2), ImageShape.of(16, 1), 2
    ).eval()
    x, time = torch.randn(1, 1, 16, 16).expand(3, -1, -1, -1), torch.ones(3)
    labels = torch.tensor([0, 1, NO_LABEL])
    assert torch.equal(network(x, time, labels), torch.zeros_like(x))
    for weight in network.parameters():
        weight.data += 0.1 * torch.randn_like(weight)
    network.labels.weight.data[1] = 0
    first, second, unlabelled = network(x, time, labels)
    torch.testing.assert_close(second, unlabelled)
    assert not torch.allclose(first, unlabelled, atol=1e-3)
