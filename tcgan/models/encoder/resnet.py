"""ResNets for small images: a 3×3 stem and no max-pooling."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.models.resnet import BasicBlock, Bottleneck

from tcgan.config.schema.encoder import ResNetConfig
from tcgan.system.memory_format import laid_out, placed


class _Shortcut(nn.Conv2d):
    """A 1 × 1 convolution that skips pixels itself. With few channels, oneDNN's strided gradient corrupts memory."""

    def forward(self, x: Tensor) -> Tensor:
        return F.conv2d(laid_out(x[:, :, :: self.stride[0], :: self.stride[1]]), self.weight)


class ResNet(nn.Module):
    """Maps images (N, C, size, size) in [-1, 1] to pooled features (N, `features`)."""

    def __init__(self, config: ResNetConfig, channels: int, norm: type[nn.BatchNorm2d] = nn.BatchNorm2d) -> None:
        super().__init__()
        block = Bottleneck if config.depth == 50 else BasicBlock
        current = config.width
        layers = [
            nn.Conv2d(channels, current, 3, padding=1, bias=False),
            norm(current),
            nn.ReLU(inplace=True),
        ]
        for stage, count in enumerate((2, 2, 2, 2) if config.depth == 18 else (3, 4, 6, 3)):
            width = config.width << stage
            outputs = width * block.expansion
            for index in range(count):
                stride = 2 if stage and not index else 1
                shortcut = None
                if current != outputs:
                    shortcut = nn.Sequential(_Shortcut(current, outputs, 1, stride, bias=False), norm(outputs))
                layers.append(block(current, width, stride, shortcut, norm_layer=norm))
                current = outputs
        self.layers = placed(nn.Sequential(*layers), torch.get_default_device())
        self.features = current

    def forward(self, images: Tensor) -> Tensor:
        return self.layers(laid_out(images)).mean(dim=(2, 3))
