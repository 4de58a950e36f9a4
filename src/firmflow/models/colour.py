"""The kinds of image that a network has layers for, and the basis in which colour is restored."""

import torch
from torch import Tensor

from firmflow.operators.base import LinearMap

CHANNELS_BY_KIND = {"grey": 1, "complex": 2, "colour": 3}

_BASIS = torch.nn.functional.normalize(torch.tensor([[1, 1, 1], [1, 0, -1], [1, -2, 1]], dtype=torch.float64))


def get_image_kind(operator: LinearMap) -> str:
    """Real images with other than three channels pass through the network as separate grey planes."""
    return "complex" if operator.is_complex else "colour" if operator.shape[0] == 3 else "grey"


def to_opponent(x: Tensor) -> Tensor:
    """Convert (B, 3, …) from RGB to orthonormal luminance and chroma. Other channel counts are unchanged."""
    return _mix_channels(_BASIS, x)


def from_opponent(x: Tensor) -> Tensor:
    return _mix_channels(_BASIS.T, x)


def rotate_phase(x: Tensor, phase: Tensor) -> Tensor:
    """Multiply a complex image, held as two real channels, by the complex `phase`."""
    rotated = torch.complex(*x.split(1, 1)) * phase
    return torch.cat([rotated.real, rotated.imag], 1)


def _mix_channels(matrix: Tensor, x: Tensor) -> Tensor:
    return torch.bmm(matrix.to(x).expand(len(x), 3, 3), x.flatten(2)).view(x.shape) if x.shape[1] == 3 else x
