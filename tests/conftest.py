import functools
import http.server
import json
import os
import threading
from pathlib import Path

import pytest
import timm
import torch
from hypothesis import settings
from typer.testing import CliRunner

from tcgan.cli.app import app
from tcgan.errors import UnavailableError
from tcgan.models.family import can_have
from tcgan.models.gan import projected
from tests.helpers import TINY_GAN, write_classes

SHARED = Path(__file__).parents[2] / "shared"

os.environ.setdefault("ACCELERATE_USE_CPU", "1")  # only a CPU repeats exactly; `make gpu` sets 0
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    """Each test has its own working folder and caches."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TCGAN_CACHE", str(tmp_path / ".cache"))
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / ".torch"))
    torch.manual_seed(0)


@pytest.fixture
def vectors():
    if not (SHARED / "vectors").is_dir():
        pytest.skip("../shared/vectors, the recorded outputs of the authors' programs, is absent")
    return SHARED / "vectors"


@pytest.fixture
def hub():
    """Calls a function that needs huggingface.co, and skips the test where that cannot be reached."""

    def call(function, *arguments):
        try:
            return function(*arguments)
        except UnavailableError as error:
            pytest.skip(error.cause)

    return call


@pytest.fixture(scope="session")
def stand_in_folder(tmp_path_factory):
    from diffusers import AutoencoderKL

    folder = tmp_path_factory.mktemp("autoencoder")
    torch.manual_seed(0)
    AutoencoderKL(
        block_out_channels=[8] * 4,
        down_block_types=["DownEncoderBlock2D"] * 4,
        up_block_types=["UpDecoderBlock2D"] * 4,
        norm_num_groups=2,
    ).save_pretrained(folder)
    return folder


@pytest.fixture
def stand_in(stand_in_folder, monkeypatch):
    """A tiny autoencoder with random weights takes the real one's place."""
    monkeypatch.setenv("TCGAN_AUTOENCODER", str(stand_in_folder))
    return stand_in_folder


@pytest.fixture
def large_photos(tmp_path):
    return write_classes(tmp_path / "large", {"cat": 4, "dog": 4}, size=(64, 64))


class Cli:
    def __call__(self, *words):
        return CliRunner().invoke(app, [str(word) for word in words], catch_exceptions=False)

    def json(self, *words):
        result = self(*words, "--json")
        assert result.exit_code == 0, result.stderr
        return json.loads(result.stdout)

    def refusal(self, *words, status=2):
        result = self(*words)
        assert result.exit_code == status, result.stderr
        assert not result.stdout
        return result.stderr


@pytest.fixture
def cli():
    return Cli()


@pytest.fixture
def photos(tmp_path):
    return write_classes(tmp_path / "photos", {"cat": 6, "dog": 6, "owl": 4})


@pytest.fixture
def trained(cli, photos):
    return cli.json("train-gan", photos, "--kimg", 0.016, *TINY_GAN)


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    """A folder served on loopback, from which all of tcgan's downloads come."""

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_message(self, *arguments):
            pass

    folder = tmp_path / "served"
    folder.mkdir()
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("TCGAN_MIRROR", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield folder
        server.shutdown()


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
