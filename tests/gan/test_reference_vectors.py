"""The networks and losses against outputs recorded from the authors' programs."""

import pytest
import torch
from safetensors.torch import load_file

from tcgan.gan.losses import costs, over_heads, path_lengths, r1_penalty
from tcgan.gan.stylegan2 import Discriminator, Generator
from tcgan.interop.stylegan import discriminator_weights, generator_weights
from tcgan.schema.gan import StyleGan2

TRANSITION = 0.37


def in_our_names(tensors, network):
    own = {name[2:]: tensor for name, tensor in tensors.items() if name.startswith(f"{network}.")}
    return generator_weights(own) if network == "G" else discriminator_weights(own, 16, has_classes=True)


def logistic_loss(logits, transition):
    return over_heads(costs(logits, "logistic"), (1, transition)).mean()


def assert_matches(ours, theirs, name=""):
    assert (ours - theirs).norm() <= 1e-4 * theirs.norm() + 1e-9, name


class Case:
    def __init__(self, tensors, conditioning):
        config = StyleGan2(conditioning=conditioning, channel_base=128, channel_max=16, latent_dim=32)
        self.tensors = tensors
        self.networks = {"G": Generator(config, 16, 3, 5), "D": Discriminator(config, 16, 3, 5)}
        for name, network in self.networks.items():
            network.load_state_dict(in_our_names(tensors, name))
        generator, self.discriminator = self.networks.values()
        self.w = generator.mapping(tensors["in.z"], tensors["in.fake_labels"])
        self.styles = [self.w.view_as(self.w) for _ in range(generator.synthesis.style_count)]
        self.image = generator.synthesis(self.styles, generator.synthesis.constant_noise())

    def judge(self, images, labels, parts=1):
        return self.discriminator.heads(self.discriminator.trunk(images, parts), labels)

    def assert_gradients(self, loss, term, network):
        loss.backward()
        prefix = f"grad.{term}."
        recorded = {
            f"{network}.{name.removeprefix(prefix).removeprefix(network + '.')}": value
            for name, value in self.tensors.items()
            if name.startswith(prefix)
        }
        recorded = in_our_names(recorded, network)
        assert len(recorded) > 10
        for name, weight in self.networks[network].named_parameters():
            zero = torch.zeros_like(weight)
            assert_matches(zero if weight.grad is None else weight.grad, recorded.get(name, zero), name)


@pytest.fixture(params=[("transitional", "transitional"), ("conditional", "stock")], ids=lambda p: p[0])
def case(request, vectors):
    name, conditioning = request.param
    return Case(load_file(vectors / f"stylegan2-{name}.safetensors"), conditioning)


def test_generator_output_loss_and_gradients(case):
    assert_matches(case.w, case.tensors["out.w"].reshape(8, -1, 32)[:, 0])
    assert_matches(case.image, case.tensors["out.image"])
    loss = logistic_loss(case.judge(case.image, case.tensors["in.fake_labels"]), TRANSITION)
    assert_matches(loss, case.tensors["out.g_loss"])
    case.assert_gradients(loss, "g_loss", "G")


def test_discriminator_output_loss_and_gradients_from_one_stacked_pass(case):
    images = torch.cat([case.image.detach(), case.tensors["in.real"]])
    labels = torch.cat([case.tensors["in.fake_labels"], case.tensors["in.real_labels"]])
    fake, real = case.judge(images, labels, parts=2).chunk(2)
    assert_matches(fake, case.tensors["out.fake_logits"])
    assert_matches(real, case.tensors["out.real_logits"])
    loss = logistic_loss(-fake, TRANSITION) + logistic_loss(real, TRANSITION)
    assert_matches(loss, case.tensors["out.d_loss"])
    case.assert_gradients(loss, "d_loss", "D")


def test_r1_and_its_gradients(case):
    real = case.tensors["in.real"].requires_grad_()
    penalty = r1_penalty(case.judge(real, case.tensors["in.real_labels"])[:, 0], real)
    assert_matches(penalty, case.tensors["out.r1"])
    case.assert_gradients(penalty.mean(), "r1", "D")


def test_path_length_and_its_gradients(case):
    lengths = path_lengths(case.image, case.styles, case.tensors["in.path_noise"])
    assert_matches(lengths, case.tensors["out.path_length"])
    case.assert_gradients(lengths.square().mean(), "path_length", "G")
