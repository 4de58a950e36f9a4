"""The last iteration's image, minus gated fractions of the residuals of a few edge-aware filters.

    z′ = z − Σₖ gₖ·(z − filterₖ(z))

A briefly trained network leaves noise along strong edges, chroma that does not follow the luminance, and
variance in flat regions. Averaging along an edge and regressing on the luminance remove these, but both
multiply the image by a function of itself, which convolutions are slow to learn. Gradients treat the edge
directions, the regression slopes and the residuals' power as constants.
"""

from collections.abc import Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from firmflow.numerics import filters

_TANGENT_RADII = 1.3, 3.0, 6.0
_NORMAL_RADIUS = 1.2
_OCTAVE_COUNT = 3
_FILTER_COUNT = 2 + len(_TANGENT_RADII) + _OCTAVE_COUNT
_HIDDEN_WIDTH = 32
_CONTRAST_THRESHOLD = 300
# Multiplies the learning rate of these few weights, which tolerate a higher filtered than the U-Net's.
_WEIGHT_SCALE = 6.0
# A local variance below the square of this is lost to float32 rounding.
_MIN_STD = 3e-4


class EdgeAwarePostFilter(nn.Module):
    """The gates come from the network's finest features, of this `width`, and from the residuals' own power."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.hidden, self.gates = (
            nn.Linear(width + 2 * _FILTER_COUNT, _HIDDEN_WIDTH),
            nn.Linear(_HIDDEN_WIDTH, 2 * _FILTER_COUNT),
        )
        bound = self.hidden.in_features**-0.5 / _WEIGHT_SCALE
        nn.init.uniform_(self.hidden.weight, -bound, bound)
        for weight in (self.hidden.bias, *self.gates.parameters()):
            nn.init.zeros_(weight)

    def forward(self, z: Tensor, h: Tensor, std: Tensor) -> Tensor:
        """z, (B, C, H, W), has its luminance first. `h` is at half resolution, and `std` is its error s."""
        parts = [residual.tensor_split([1], 1) for residual in compute_filter_residuals(z, std)]
        with torch.no_grad():
            squares = [
                filters.downsample(part.square().sum(1, keepdim=True), 2) for pair in parts for part in pair
            ]
            power = filters.box_filter(torch.cat(squares, 1)) / filters.downsample(std, 2).square()
            # Limits the change to about s, and suppresses it where the detail far exceeds s.
            total = power[:, 0::2] + power[:, 1::2]
            bound = (
                ((1 + 3 * total) * (1 + (total[:, :1] / _CONTRAST_THRESHOLD).square()))
                .rsqrt()
                .repeat_interleave(2, 1)
            )
        features = h[..., : power.shape[2], : power.shape[3]], (power + 2e-3).log() / 2 + 1.2
        hidden = self.hidden(torch.cat([part.movedim(1, -1) for part in features], -1))
        gates = _WEIGHT_SCALE * self.gates(F.silu(_WEIGHT_SCALE * hidden)).movedim(-1, 1)
        pairs = (filters.upsample(pair, 2, z) for pair in (bound * gates).contiguous().split(2, 1))
        luminance, chroma = z.tensor_split([1], 1)
        for (luminance_residual, chroma_residual), pair in zip(parts, pairs, strict=True):
            luminance = torch.addcmul(luminance, luminance_residual, pair[:, :1], value=-1)
            chroma = torch.addcmul(chroma, chroma_residual, pair[:, 1:], value=-1)
        return torch.cat([luminance, chroma], 1)


def compute_filter_residuals(z: Tensor, std: Tensor) -> Iterator[Tensor]:
    """Yield z minus each filtered z: a box, means along and across the edges, and a guided filter of each octave."""
    yield (detail := z - (mean := filters.box_filter(z)))
    # This compensates for the blur of bilinear sampling, on average.
    sharpened, (dy, dx) = z.add(detail, alpha=1 / 4), _compute_edge_tangents(z[:, :1].detach())
    for means in (
        _average_opposite_samples(sharpened, dy, dx, _TANGENT_RADII),
        _average_opposite_samples(sharpened, dx, -dy, [_NORMAL_RADIUS]),
    ):
        yield from (z - filtered for filtered in means)
    yield _compute_guided_residual(z, mean, std / 4)
    for factor in (2**octave for octave in range(1, _OCTAVE_COUNT)):
        coarse, regulariser_std = (
            filters.downsample(z, factor),
            filters.downsample(std, factor) / (4 * factor),
        )
        yield filters.upsample(
            _compute_guided_residual(coarse, filters.box_filter(coarse), regulariser_std), factor, z
        )


def _compute_edge_tangents(image: Tensor) -> tuple[Tensor, Tensor]:
    """Return the unit vector, each component (B, H, W), in which the image changes least, from its structure tensor."""
    padded = F.pad(image, (1, 1, 1, 1), mode="replicate")
    dy, dx = padded[..., 2:, 1:-1] - padded[..., :-2, 1:-1], padded[..., 1:-1, 2:] - padded[..., 1:-1, :-2]
    double_angle = filters.box_filter(filters.downsample(torch.cat([2 * dx * dy, dx * dx - dy * dy], 1), 2))
    angle = torch.atan2(*filters.upsample(double_angle, 2, image).unbind(1)) / 2
    return angle.cos(), -angle.sin()


def _average_opposite_samples(x: Tensor, dy: Tensor, dx: Tensor, radii: Sequence[float]) -> Iterator[Tensor]:
    """For each radius, yield the mean of x at that multiple of this offset from each pixel and at its opposite."""
    height, width = x.shape[2:]
    rows, columns = ((2 * torch.arange(side).to(x) + 1) / side - 1 for side in (height, width))
    grid = torch.stack(torch.meshgrid(columns, rows, indexing="xy"), -1)
    offset = torch.stack([dx * (2 / width), dy * (2 / height)], -1)
    for radius in radii:
        forward, backward = (
            F.grid_sample(
                x, grid.add(offset, alpha=signed_radius), padding_mode="border", align_corners=False
            )
            for signed_radius in (radius, -radius)
        )
        yield forward.lerp(backward, 0.5)


def _compute_guided_residual(x: Tensor, mean: Tensor, regulariser_std: Tensor) -> Tensor:
    """Return x minus its guided filter (He, Sun and Tang, 2010), given its box `mean`. Channel 0 is the guide."""
    guide = x[:, :1]
    with torch.no_grad():
        covariance = torch.addcmul(filters.box_filter(guide * x), mean[:, :1], mean, value=-1)
        slope = covariance / (covariance[:, :1].clamp_min(0) + regulariser_std.clamp_min(_MIN_STD).square())
    intercept = filters.box_filter(torch.addcmul(mean, slope, mean[:, :1], value=-1))
    return x - torch.addcmul(intercept, filters.box_filter(slope), guide)
