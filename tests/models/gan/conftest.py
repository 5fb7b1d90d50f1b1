import pytest
import timm
import torch

from tcgan.models.family import can_have
from tcgan.models.gan import projected


@pytest.fixture
def random_backbone(monkeypatch):
    def create(name):
        torch.manual_seed(1)
        network = timm.create_model(name)
        for _ in range(20):  # so that its batch norms fit its random weights
            network(torch.randn(4, 3, 32, 32))
        return network.eval()

    monkeypatch.setattr(projected, "pretrained_timm", create)
    for cached in (caches := (projected.backbone, can_have)):
        cached.cache_clear()
    yield create
    for cached in caches:
        cached.cache_clear()
