"""The networks and the objective's own losses against outputs recorded from the authors' programs."""

import pytest
import torch
from safetensors.torch import load_file

from tcgan.config.recipe import build
from tcgan.config.shape import ImageShape
from tcgan.interop.stylegan import discriminator_weights, generator_weights
from tcgan.models.gan.objective import GanObjective
from tcgan.training.batches import IMAGE, Batch

TRANSITION = 0.37
R1_GAMMA = 3.0


def in_our_names(tensors, network):
    own = {name[2:]: tensor for name, tensor in tensors.items() if name.startswith(f"{network}.")}
    return generator_weights(own) if network == "G" else discriminator_weights(own, 16, has_classes=True)


def assert_matches(ours, theirs, name=""):
    assert (ours - theirs).norm() <= 1e-4 * theirs.norm() + 1e-9, name


class Case:
    """An objective with the recorded weights, whose random draws are the recorded inputs."""

    def __init__(self, tensors, conditioning, monkeypatch, loss="faded"):
        table = {
            "model": {"conditioning": conditioning, "channel_base": 128, "channel_max": 16, "latent_dim": 32},
            "transition": {"start_kimg": 0, "end_kimg": 1, "loss": loss},
            "loss": {"style_mixing": 0, "r1_gamma": R1_GAMMA},
        }
        self.tensors = tensors
        self.objective = GanObjective(build(table, "test"), ImageShape.of(16), [1] * 5)
        self.networks = {"G": self.objective.generator, "D": self.objective.discriminator}
        for name, network in self.networks.items():
            network.load_state_dict(in_our_names(tensors, name))
        self.objective.prepare_step(round(1000 * TRANSITION))
        self.batch = Batch({IMAGE: tensors["in.real"]}, tensors["in.real_labels"])
        noise = self.objective.generator.synthesis.constant_noise()
        monkeypatch.setattr(self.objective, "_synthesise", lambda synthesis, styles: synthesis(styles, noise))
        monkeypatch.setattr(torch, "multinomial", lambda *given, **options: tensors["in.fake_labels"])
        monkeypatch.setattr(torch, "randn", lambda *given, **options: tensors["in.z"])
        monkeypatch.setattr(torch, "randn_like", lambda images: 16 * tensors["in.path_noise"])

    def assert_gradients(self, loss, term, network, scale=1.0):
        loss.backward()
        prefix = f"grad.{term}."
        recorded = {
            f"{network}.{name.removeprefix(prefix).removeprefix(network + '.')}": scale * value
            for name, value in self.tensors.items()
            if name.startswith(prefix)
        }
        recorded = in_our_names(recorded, network)
        assert len(recorded) > 10
        for name, weight in self.networks[network].named_parameters():
            zero = torch.zeros_like(weight)
            assert_matches(zero if weight.grad is None else weight.grad, recorded.get(name, zero), name)


@pytest.fixture(params=[("transitional", "transitional"), ("conditional", "stock")], ids=lambda p: p[0])
def case(request, vectors, monkeypatch):
    name, conditioning = request.param
    return Case(load_file(vectors / f"stylegan2-{name}.safetensors"), conditioning, monkeypatch)


def test_the_networks_outputs(case):
    generator, discriminator = case.networks.values()
    tensors = case.tensors
    z, labels = tensors["in.z"], tensors["in.fake_labels"]
    assert_matches(generator.mapping(z, labels), tensors["out.w"].reshape(8, -1, 32)[:, 0])
    assert_matches(generator(z, labels), tensors["out.image"])
    features = discriminator.trunk(torch.cat([tensors["out.image"], tensors["in.real"]]), parts=2)
    logits = discriminator.heads(features, torch.cat([labels, tensors["in.real_labels"]]))
    assert_matches(logits, torch.cat([tensors["out.fake_logits"], tensors["out.real_logits"]]))


def test_the_generators_loss_and_gradients(case):
    loss, _ = case.objective.generator_loss(case.batch)
    assert_matches(loss, case.tensors["out.g_loss"])
    case.assert_gradients(loss, "g_loss", "G")


def test_the_discriminators_loss_and_gradients(case):
    loss, stats = case.objective.discriminator_loss(case.batch)
    assert_matches(loss, case.tensors["out.d_loss"])
    assert stats["real_sign"] == case.tensors["out.real_logits"][:, 0].sign().mean()
    case.assert_gradients(loss, "d_loss", "D")


def test_r1_is_scaled_by_half_gamma_and_its_interval(case):
    loss, _ = case.objective.r1_loss(case.batch)
    assert_matches(loss, R1_GAMMA / 2 * 16 * case.tensors["out.r1"].mean())
    case.assert_gradients(loss, "r1", "D", scale=R1_GAMMA / 2 * 16)


def test_path_length_takes_half_the_batch_and_is_scaled_by_its_weight_and_interval(case, monkeypatch):
    lengths, counts = case.tensors["out.path_length"], []
    monkeypatch.setattr(
        torch, "multinomial", lambda _, n, **options: counts.append(n) or case.tensors["in.fake_labels"]
    )
    case.objective.path_length_mean.fill_(0.5)
    loss, _ = case.objective.path_length_loss(case.batch)
    assert counts == [4]
    assert_matches(loss, 2 * 4 * (lengths - (0.99 * 0.5 + 0.01 * lengths.mean())).square().mean())
    # The recorded gradients are those of the distance from a target of 0.
    monkeypatch.setattr("tcgan.models.gan.objective.RUNNING_MEAN_RATE", 0.0)
    case.objective.path_length_mean.zero_()
    case.assert_gradients(case.objective.path_length_loss(case.batch)[0], "path_length", "G", scale=2 * 4)


@pytest.mark.parametrize(("kind", "weights"), [("full", [1, 1]), ("convex", [1 - TRANSITION, TRANSITION])])
def test_the_ablations_weigh_the_two_heads_as_the_paper_says(vectors, monkeypatch, kind, weights):
    case = Case(load_file(vectors / "stylegan2-transitional.safetensors"), "transitional", monkeypatch, kind)
    fake, real = case.tensors["out.fake_logits"], case.tensors["out.real_logits"]
    weights = torch.tensor(weights, dtype=torch.float32)
    assert_matches(case.objective.generator_loss(case.batch)[0], (-fake).exp().log1p().mean(dim=0) @ weights)
    expected = (fake.exp().log1p() + (-real).exp().log1p()).mean(dim=0) @ weights
    assert_matches(case.objective.discriminator_loss(case.batch)[0], expected)
