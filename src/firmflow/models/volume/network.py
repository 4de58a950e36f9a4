"""A small 3-D U-Net. Each block convolves the planes as a batch, then mixes neighbouring planes along z.

Features are (Z, Y, X, C) and contiguous, so both convolutions are 2-D and channels-last without a copy.
A volume is a list of slabs of consecutive planes, which keeps temporaries small and changes no result.
"""

import math
from collections.abc import Iterable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from firmflow.models.unet import zero_parameters

type Factors = tuple[int, int, int]

# The downsampling before each level.
_LEVEL_FACTORS: tuple[Factors, ...] = ((1, 2, 2), (2, 2, 2), (2, 2, 2))
STRIDE = tuple(map(math.prod, zip(*_LEVEL_FACTORS, strict=True)))


def _unshuffle(x: Tensor, factors: Factors) -> Tensor:
    blocks = x.unflatten(2, (-1, factors[2])).unflatten(1, (-1, factors[1])).unflatten(0, (-1, factors[0]))
    return blocks.permute(0, 2, 4, 1, 3, 5, 6).flatten(3)


def _shuffle(x: Tensor, factors: Factors) -> Tensor:
    blocks = x.unflatten(3, (*factors, -1)).permute(0, 3, 1, 4, 2, 5, 6)
    return blocks.flatten(4, 5).flatten(2, 3).flatten(0, 1)


class _Block(nn.Module):
    def __init__(self, width: int, embedding_width: int) -> None:
        super().__init__()
        self.lateral_conv = nn.Conv2d(width, width, 3, padding=1, bias=False)
        self.axial_conv = zero_parameters(nn.Conv2d(width, width, (3, 1), bias=False))
        self.modulation = zero_parameters(nn.Linear(embedding_width, 2 * width))

    def forward(self, slabs: list[Tensor], embedding: Tensor) -> list[Tensor]:
        """Replace each entry of `slabs` by its result, which frees the old one, and return the list."""
        # The modulation is folded into the weights, which are much smaller than the features.
        gain, bias = self.modulation(embedding).chunk(2)
        weight = self.lateral_conv.weight * (1 + gain).view(-1, 1, 1, 1)
        hidden = (
            F.conv2d(x.permute(0, 3, 1, 2), weight, bias, padding=1).relu_().permute(0, 2, 3, 1)
            for x in slabs
        )
        current = next(hidden)
        previous = zeros = torch.zeros_like(current[:1])
        for index, x in enumerate(slabs):
            following = next(hidden, zeros)
            planes = torch.cat([previous[-1:], current, following[:1]]).flatten(1, 2)[None]
            slabs[index] = x + self.axial_conv(planes.permute(0, 3, 1, 2)).permute(0, 2, 3, 1).reshape(
                x.shape
            )
            previous, current = current, following
        return slabs


class VolumeUNet(nn.Module):
    """Maps slabs of (Z, Y, X, input_count) to (Z, Y, X, output_count). Sizes are multiples of `STRIDE`."""

    def __init__(
        self, input_count: int, output_count: int, widths: tuple[int, ...], embedding_width: int
    ) -> None:
        super().__init__()
        ratios = [math.prod(factors) for factors in _LEVEL_FACTORS]
        fine_widths = list(zip(ratios[1:], widths, widths[1:], strict=False))
        self.input_layer = nn.Linear(ratios[0] * input_count, widths[0])
        self.encoder = nn.ModuleList(_Block(width, embedding_width) for width in widths)
        self.down = nn.ModuleList(nn.Linear(n * fine, coarse, bias=False) for n, fine, coarse in fine_widths)
        self.up = nn.ModuleList(nn.Linear(coarse, n * fine, bias=False) for n, fine, coarse in fine_widths)
        self.decoder = nn.ModuleList(_Block(width, embedding_width) for width in widths[:-1])
        self.output_block = _Block(widths[0], embedding_width)
        self.output_layer = zero_parameters(nn.Linear(widths[0], ratios[0] * output_count))

    def forward(self, inputs: Iterable[Tensor], embedding: Tensor) -> Iterator[Tensor]:
        slabs = [self.input_layer(_unshuffle(x, _LEVEL_FACTORS[0])) for x in inputs]
        levels = [self.encoder[0](slabs, embedding)]
        for level, down in enumerate(self.down, 1):
            slabs = [down(_unshuffle(x, _LEVEL_FACTORS[level])) for x in levels[-1]]
            levels.append(self.encoder[level](slabs, embedding))
        for level in reversed(range(len(self.up))):
            for index, x in enumerate(levels.pop()):
                levels[-1][index] = levels[-1][index] + _shuffle(self.up[level](x), _LEVEL_FACTORS[level + 1])
            self.decoder[level](levels[-1], embedding)
        return (
            _shuffle(self.output_layer(x), _LEVEL_FACTORS[0]) for x in self.output_block(levels[0], embedding)
        )
