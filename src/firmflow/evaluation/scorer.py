"""Restore one measurement with the public `restore`, and score the result against its ground truth.

`firmflow evaluate` and the benchmarks both use this module. Images are NumPy arrays, (H, W) or (H, W, C).
"""

import math
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from firmflow.numerics import metrics
from firmflow.operators.chain import Operators
from firmflow.restoration import Result, restore

CONFIDENCE_LEVELS = 0.5, 0.9, 0.99


@dataclass(frozen=True)
class Coverage:
    """The number of true values in a region, and how many lie in the interval of each confidence level."""

    value_count: int
    covered_counts: Mapping[float, int]

    def get_fraction(self, confidence_level: float) -> float:
        return self.covered_counts[confidence_level] / self.value_count


@dataclass(frozen=True, kw_only=True, eq=False)
class GroundTruth:
    """A clean image, and the protocol for comparing an estimate with it.

    PSNR and SSIM are computed after `postprocess`. Coverage and the sample statistics use the raw values.

    Attributes:
        truth: The clean image, real or complex.
        peak: The value range that PSNR and SSIM refer to.
        clip_range: (low, high) for `postprocess`.
        round_to_8_bits: Whether `postprocess` rounds to multiples of `peak` / 255.
        scored_region: The rows and columns that every score is restricted to.
        region_masks: Boolean (H, W) masks whose coverage is reported in addition to "all" and "edges".
    """

    truth: np.ndarray
    peak: float = 1.0
    clip_range: tuple[float, float] = -math.inf, math.inf
    round_to_8_bits: bool = False
    scored_region: tuple[slice, slice] = slice(None), slice(None)
    region_masks: Mapping[str, np.ndarray] = field(default_factory=dict)

    def align_truth(self, estimate: np.ndarray) -> np.ndarray:
        """Return the image to compare `estimate` with. Override it if `truth` is not registered to y."""
        return self.truth

    def postprocess(self, image: np.ndarray) -> np.ndarray:
        """Take the magnitude of a complex `image`, clip to `clip_range`, and round if `round_to_8_bits`."""
        image = convert_to_real(image).clip(*self.clip_range)
        return np.round(255 / self.peak * image) * self.peak / 255 if self.round_to_8_bits else image

    def compute_psnr(self, estimate: np.ndarray, mask: np.ndarray | None = None) -> float:
        """Return the PSNR in dB, over the pixels of the boolean (H, W) `mask` if one is given."""
        actual, expected = self._postprocess_pair(estimate)
        if mask is not None:
            actual, expected = (image[:, self._crop_mask(mask)] for image in (actual, expected))
        return metrics.compute_psnr(actual, expected, self.peak)

    def compute_ssim(self, estimate: np.ndarray) -> float:
        return metrics.compute_ssim(*self._postprocess_pair(estimate), self.peak)

    def compute_coverage(self, mean: np.ndarray, std: np.ndarray) -> dict[str, Coverage]:
        """Return the coverage of each non-empty region. Real and imaginary parts count as separate values."""
        truth = self.align_truth(mean)
        mean_tensor, std_tensor, truth_tensor = map(self._crop_to_tensor, (mean, std, truth))
        is_covered = {
            level: metrics.is_covered(mean_tensor, std_tensor, truth_tensor, level)
            for level in CONFIDENCE_LEVELS
        }
        edge_mask = metrics.compute_edge_mask(self._crop_to_tensor(convert_to_real(truth)))
        masks = {"all": torch.ones_like(edge_mask), "edges": edge_mask}
        masks |= {name: self._crop_mask(mask) for name, mask in self.region_masks.items()}
        return {
            name: Coverage(
                value_count=len(mean_tensor) * int(mask.sum()),
                covered_counts={level: int(flags[:, mask].sum()) for level, flags in is_covered.items()},
            )
            for name, mask in masks.items()
            if mask.any()
        }

    def compute_sample_psnr(self, samples: np.ndarray) -> list[float]:
        """Return the PSNR of each sample, without `postprocess`."""
        stacked, truth = self._stack_samples(samples)
        return [metrics.compute_psnr(sample, truth, self.peak) for sample in stacked]

    def compute_variance_and_bias(self, samples: np.ndarray) -> Tensor:
        """Return the calibration ratio's V and B in each frequency band, (2, 3), in units of `peak`²."""
        stacked, truth = self._stack_samples(samples)
        return metrics.compute_variance_and_bias(stacked / self.peak, truth / self.peak)

    def _postprocess_pair(self, estimate: np.ndarray) -> tuple[Tensor, Tensor]:
        actual, expected = self.postprocess(estimate), self.postprocess(self.align_truth(estimate))
        return self._crop_to_tensor(actual), self._crop_to_tensor(expected)

    def _stack_samples(self, samples: np.ndarray) -> tuple[Tensor, Tensor]:
        stacked = torch.stack([self._crop_to_tensor(sample) for sample in samples])
        return stacked, self._crop_to_tensor(self.align_truth(samples.mean(0)))

    def _crop_to_tensor(self, image: np.ndarray) -> Tensor:
        """Return `scored_region` of `image` as (C, H, W). A complex image gives two channels."""
        tensor = torch.tensor(np.atleast_3d(image)[self.scored_region])
        return (torch.view_as_real(tensor).flatten(2) if tensor.is_complex() else tensor).movedim(-1, 0)

    def _crop_mask(self, mask: np.ndarray) -> Tensor:
        return torch.tensor(mask[self.scored_region])


@dataclass(frozen=True, eq=False)
class ImageScore:
    """The scores of one restoration.

    Attributes:
        scalars: "psnr", "ssim", "misfit" and "seconds"; with samples, also "sample_misfit", "steps" and
            "sample_psnr".
        coverage: By region name. Empty if the model predicts no standard deviation.
        variance_and_bias: From `GroundTruth.compute_variance_and_bias`; None with fewer than two samples.
    """

    scalars: Mapping[str, float]
    coverage: Mapping[str, Coverage]
    variance_and_bias: Tensor | None


def convert_to_real(image: np.ndarray) -> np.ndarray:
    """Return the magnitude of a complex `image`, or a real `image` unchanged."""
    return np.abs(image) if np.iscomplexobj(image) else image


def restore_and_score(
    y: np.ndarray, operator: Operators, ground_truth: GroundTruth, **restore_options: Any
) -> tuple[Result, ImageScore]:
    """Call `restore(y, operator, **restore_options)` on one image, and score the result."""
    start_time = time.perf_counter()
    result = restore(y, operator, **restore_options)
    seconds = time.perf_counter() - start_time

    scalars = {
        "psnr": ground_truth.compute_psnr(result.mean),
        "ssim": ground_truth.compute_ssim(result.mean),
        "misfit": float(result.misfit),
        "seconds": seconds,
    }
    if len(result.samples):
        scalars |= {
            "sample_misfit": float(np.mean(result.sample_misfit, dtype=float)),
            "steps": result.steps,
            "sample_psnr": float(np.mean(ground_truth.compute_sample_psnr(result.samples))),
        }
    return result, ImageScore(
        scalars,
        {} if result.std is None else ground_truth.compute_coverage(result.mean, result.std),
        ground_truth.compute_variance_and_bias(result.samples) if len(result.samples) > 1 else None,
    )
