"""Accuracy and calibration metrics. Images are (C, H, W).

The calibration ratio is V/B. V is the unbiased variance of M samples, and B the squared error of their
mean minus V/M, each summed over images. It is 1 for an exact sampler.
"""

import math
from statistics import NormalDist

import torch
from torch import Tensor

FREQUENCY_BANDS = {"low": 0.0, "middle": 1 / 8, "high": 1 / 4}
"""The lower edge of each spatial frequency band, in cycles per pixel."""


def compute_psnr(estimate: Tensor, truth: Tensor, peak: float) -> float:
    return (10 * (peak**2 / (estimate - truth).double().square().mean()).log10()).item()


def compute_ssim(estimate: Tensor, truth: Tensor, peak: float) -> float:
    """With an 11×11 Gaussian window; NaN for an image that is smaller."""
    from torchmetrics.functional.image import structural_similarity_index_measure

    if min(truth.shape[1:]) < 11:
        return math.nan
    return float(structural_similarity_index_measure(estimate[None], truth[None], data_range=peak))  # type: ignore[arg-type]


def compute_interval_half_width(confidence_level: float) -> float:
    """The half-width of the central Gaussian interval at `confidence_level`, in standard deviations."""
    return NormalDist().inv_cdf((1 + confidence_level) / 2)


def is_covered(mean: Tensor, std: Tensor, truth: Tensor, confidence_level: float) -> Tensor:
    """Whether each true value lies in the central Gaussian interval at `confidence_level`."""
    return (mean - truth).abs() <= compute_interval_half_width(confidence_level) * std


def compute_edge_mask(truth: Tensor) -> Tensor:
    """The tenth of the pixels with the steepest gradient, (H, W); or (B, H, W) for a batch."""
    intensity = truth.mean(-3)
    gradients = [torch.gradient(intensity, dim=axis)[0] for axis in (-2, -1) if intensity.shape[axis] > 1]
    squared_magnitude = sum(
        (gradient.square() for gradient in gradients), torch.zeros_like(intensity)
    ).flatten(-2)
    threshold = squared_magnitude.kthvalue(math.ceil(0.9 * squared_magnitude.shape[-1]), keepdim=True).values
    return (squared_magnitude > threshold).view(intensity.shape)


def compute_variance_and_bias(samples: Tensor, truth: Tensor) -> Tensor:
    """V and B of `samples` (M, C, H, W) in each of the `FREQUENCY_BANDS`, (2, 3)."""
    errors = torch.fft.fft2((samples - truth).double(), norm="ortho")
    variance = errors.var(0).sum(0)
    bias = errors.mean(0).abs().square().sum(0) - variance / len(samples)
    rows, columns = (torch.fft.fftfreq(side) for side in truth.shape[1:])
    band = torch.bucketize(
        rows[:, None].hypot(columns), torch.tensor([*FREQUENCY_BANDS.values()][1:]), right=True
    )
    return torch.stack(
        [band.flatten().bincount(part.flatten(), len(FREQUENCY_BANDS)) for part in (variance, bias)]
    )
