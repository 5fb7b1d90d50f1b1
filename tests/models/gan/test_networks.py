import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck

from tcgan.config.schema.gan import StyleGan2
from tcgan.config.shape import ImageShape
from tcgan.models.gan import ops
from tcgan.models.gan.layers import append_minibatch_std
from tcgan.models.gan.stylegan2 import Discriminator, Generator


def parameter_counts(config, resolution, classes):
    with torch.device("meta"):
        networks = (
            Generator(config, ImageShape.of(resolution, 3), classes),
            Discriminator(config, ImageShape.of(resolution, 3), classes),
        )
    return [sum(weight.numel() for weight in network.parameters()) for network in networks]


@pytest.mark.parametrize(
    ("resolution", "unconditional", "transitional"),
    [
        (32, [19_947_539, 21_507_073], [20_220_947, 23_881_729]),
        (64, [22_243_608, 23_407_361], [22_517_016, 25_782_017]),
        (128, [22_949_277, 23_882_369], [23_222_685, 26_257_025]),
    ],
)
def test_parameter_counts_are_the_authors(resolution, unconditional, transitional):
    assert parameter_counts(StyleGan2(), resolution, 0) == unconditional
    assert parameter_counts(StyleGan2(), resolution, 20) == transitional
    stock = parameter_counts(StyleGan2(conditioning="stock"), resolution, 20)
    assert stock == [transitional[0] - 512, transitional[1] - 513]


@pytest.mark.parametrize(
    "operation", [ops.upsample, ops.downsample, lambda x: ops.blur(x, 2), lambda x: ops.blur(x, 1, gain=4.0)]
)
def test_resampling_has_correct_first_and_second_derivatives(operation):
    x = torch.randn(2, 2, 4, 4, dtype=torch.float64, requires_grad=True)
    assert gradcheck(operation, x)
    assert gradgradcheck(lambda x: operation(x).square(), x)


@pytest.mark.parametrize(("stride", "padding", "transposed"), [(1, 1, False), (2, 0, False), (2, 0, True)])
def test_a_gradient_penalty_through_convolve_equals_one_through_torch(stride, padding, transposed):
    inputs = [torch.randn(shape, requires_grad=True) for shape in [(2, 3, 5, 5), (3, 3, 3, 3), (3,)]]

    def penalty_gradients(output):
        (gradient,) = torch.autograd.grad(output.sin().sum(), inputs[0], create_graph=True)
        return torch.autograd.grad(gradient.square().sum(), inputs)

    plain = torch.nn.functional.conv_transpose2d if transposed else torch.nn.functional.conv2d
    ours = penalty_gradients(ops.convolve(*inputs, stride, padding, transposed))
    torch.testing.assert_close(ours, penalty_gradients(plain(*inputs, stride, padding)), rtol=1e-3, atol=1e-3)


def test_labels_have_no_effect_until_the_transition_starts():
    mapping = Generator(StyleGan2(channel_max=4, latent_dim=8), ImageShape.of(16, 1), classes=2).mapping
    z, labels = torch.randn(1, 8).expand(2, -1), torch.tensor([0, 1])
    assert torch.allclose(*mapping(z, labels))
    mapping.transition.fill_(0.1)
    assert not torch.allclose(*mapping(z, labels))


@pytest.mark.parametrize(("count", "group"), [(1, 1), (7, 1), (10, 2), (6, 3)])
def test_minibatch_std_takes_the_largest_group_that_fits(count, group):
    x = torch.randn(count, 2, 4, 4)
    expected = (x.view(group, -1, 32).var(dim=0, correction=0) + 1e-8).sqrt().mean(dim=1).repeat(group)
    torch.testing.assert_close(append_minibatch_std(x, 4, parts=1)[:, -1, 0, 0], expected)
