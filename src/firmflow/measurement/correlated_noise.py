"""The Gaussian noise that a map of `noise_bands` describes: η = Σ_b σ_b·P_b·n, for white noise n.

P_b projects onto the frequencies of octave b, and σ_b is that octave's level at each pixel.
"""

import torch
from torch import Tensor
from torch.fft import fftfreq, irfft2, rfft2, rfftfreq

from firmflow.measurement.noise_bands import OCTAVE_COUNT


def correlate_noise(white_noise: Tensor, octave_std: Tensor) -> Tensor:
    """Return η for n, (…, H, W). `octave_std` is σ_b, broadcastable to (octaves, …, H, W)."""
    return (octave_std * _project_onto_octaves(white_noise[None])).sum(0)


def apply_noise_adjoint(weights: Tensor, octave_std: Tensor) -> Tensor:
    """Return Σ_b P_b·σ_b·g for g, (…, H, W). Its squared norm is the variance of gᵀη."""
    return _project_onto_octaves(octave_std * weights).sum(0)


def _project_onto_octaves(values: Tensor) -> Tensor:
    """Apply P_b to `values[b]`, broadcasting the first axis."""
    height, width = values.shape[-2:]
    frequency = fftfreq(height)[:, None].abs().maximum(rfftfreq(width))
    octave = (-frequency.log2() - 1).floor().clamp(0, OCTAVE_COUNT - 1)
    masks = octave == torch.arange(OCTAVE_COUNT).view(-1, *[1] * (values.ndim - 1))
    return irfft2(rfft2(values) * masks.to(values), s=(height, width))
