"""The networks that we define ourselves: an anchor-free detector and a U-Net."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

DISTANCE_BINS = 16


def conv_unit(
    inputs: int, outputs: int, kernel: int = 1, stride: int = 1, activation: type[nn.Module] = nn.SiLU
) -> nn.Sequential:
    conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs), activation())


def enlarge_and_join(coarse: Tensor, fine: Tensor) -> Tensor:
    return torch.cat([functional.interpolate(coarse, scale_factor=2.0), fine], 1)


class CrossStage(nn.Module):
    """Half of the channels pass through a chain of bottlenecks, and every step's result is kept."""

    def __init__(self, inputs: int, outputs: int, depth: int = 1, residual: bool = False) -> None:
        super().__init__()
        self.width = outputs // 2
        self.residual = residual
        self.enter = conv_unit(inputs, outputs)
        self.chain = nn.ModuleList(
            nn.Sequential(conv_unit(self.width, self.width, 3), conv_unit(self.width, self.width, 3))
            for _ in range(depth)
        )
        self.leave = conv_unit((2 + depth) * self.width, outputs)

    def forward(self, x: Tensor) -> Tensor:
        kept, x = self.enter(x).split([self.width, self.width], 1)
        parts = [kept, x]
        for bottleneck in self.chain:
            x = x + bottleneck(x) if self.residual else bottleneck(x)
            parts.append(x)
        return self.leave(torch.cat(parts, 1))


class PoolPyramid(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.enter = conv_unit(channels, channels // 2)
        self.pool = nn.MaxPool2d(5, 1, 2)
        self.leave = conv_unit(2 * channels, channels)

    def forward(self, x: Tensor) -> Tensor:
        levels = [self.enter(x)]
        for _ in range(3):
            levels.append(self.pool(levels[-1]))
        return self.leave(torch.cat(levels, 1))


def head_branch(inputs: int, width: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(conv_unit(inputs, width, 3), conv_unit(width, width, 3), nn.Conv2d(width, outputs, 1))


class Detector(nn.Module):
    """A detector of YOLOv8's class (the size of its "s" at width 32), with box decoding and without NMS.

    Boxes and scores are separate outputs, so that a check on pixels cannot hide wrong scores.
    """

    def __init__(self, side: int, width: int = 32, classes: int = 80) -> None:
        super().__init__()
        fine, middle, coarse = 4 * width, 8 * width, 16 * width
        self.to_fine = nn.Sequential(
            conv_unit(3, width, 3, 2),
            conv_unit(width, 2 * width, 3, 2),
            CrossStage(2 * width, 2 * width, 1, True),
            conv_unit(2 * width, fine, 3, 2),
            CrossStage(fine, fine, 2, True),
        )
        self.to_middle = nn.Sequential(conv_unit(fine, middle, 3, 2), CrossStage(middle, middle, 2, True))
        self.to_coarse = nn.Sequential(
            conv_unit(middle, coarse, 3, 2), CrossStage(coarse, coarse, 1, True), PoolPyramid(coarse)
        )
        self.up_middle = CrossStage(coarse + middle, middle)
        self.up_fine = CrossStage(middle + fine, fine)
        self.shrink_fine = conv_unit(fine, fine, 3, 2)
        self.down_middle = CrossStage(fine + middle, middle)
        self.shrink_middle = conv_unit(middle, middle, 3, 2)
        self.down_coarse = CrossStage(middle + coarse, coarse)
        levels = (fine, middle, coarse)
        self.box_heads = nn.ModuleList(head_branch(level, 2 * width, 4 * DISTANCE_BINS) for level in levels)
        self.class_heads = nn.ModuleList(head_branch(level, fine, classes) for level in levels)

        centres, strides = [], []
        for stride in (8, 16, 32):
            steps = torch.arange(side // stride) + 0.5
            centres.append(torch.stack(torch.meshgrid(steps, steps, indexing="xy")).flatten(1))
            strides.append(torch.full((len(steps) ** 2,), float(stride)))
        self.register_buffer("centres", torch.cat(centres, 1))
        self.register_buffer("strides", torch.cat(strides))
        self.register_buffer("bins", torch.arange(float(DISTANCE_BINS)).view(-1, 1))

    def forward(self, image: Tensor) -> tuple[Tensor, Tensor]:
        fine = self.to_fine(image)
        middle = self.to_middle(fine)
        coarse = self.to_coarse(middle)
        middle = self.up_middle(enlarge_and_join(coarse, middle))
        fine = self.up_fine(enlarge_and_join(middle, fine))
        middle = self.down_middle(torch.cat([self.shrink_fine(fine), middle], 1))
        coarse = self.down_coarse(torch.cat([self.shrink_middle(middle), coarse], 1))

        levels = (fine, middle, coarse)
        odds = torch.cat([head(x).flatten(2) for head, x in zip(self.box_heads, levels, strict=True)], 2)
        logits = torch.cat([head(x).flatten(2) for head, x in zip(self.class_heads, levels, strict=True)], 2)
        odds = odds.reshape(image.shape[0], 4, DISTANCE_BINS, -1)
        distances = (odds.softmax(2) * self.bins).sum(2)
        corners = torch.cat([self.centres - distances[:, :2], self.centres + distances[:, 2:]], 1)
        return corners * self.strides, logits.sigmoid()


def double_conv(inputs: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(
        conv_unit(inputs, outputs, 3, activation=nn.ReLU), conv_unit(outputs, outputs, 3, activation=nn.ReLU)
    )


class UNet(nn.Module):
    def __init__(self, widths: Sequence[int], classes: int = 2) -> None:
        super().__init__()
        self.stem = double_conv(3, widths[0])
        self.down = nn.ModuleList(nn.Sequential(nn.MaxPool2d(2), double_conv(*pair)) for pair in pairwise(widths))
        rising = list(pairwise(reversed(widths)))
        self.enlarge = nn.ModuleList(nn.ConvTranspose2d(wide, narrow, 2, 2) for wide, narrow in rising)
        self.up = nn.ModuleList(double_conv(2 * narrow, narrow) for _, narrow in rising)
        self.head = nn.Conv2d(widths[0], classes, 1)

    def forward(self, image: Tensor) -> Tensor:
        x = self.stem(image)
        skips = []
        for down in self.down:
            skips.append(x)
            x = down(x)
        for enlarge, up in zip(self.enlarge, self.up, strict=True):
            x = up(torch.cat([skips.pop(), enlarge(x)], 1))
        return self.head(x)
