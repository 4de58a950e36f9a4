"""The level of white noise in an image, from the high-frequency coefficients of its smoothest patches.

In an orthonormal basis the coefficients of white noise are independent. So patches can be selected by the mean
power t of their low-frequency coefficients, and σ² estimated without bias from the mean power r of the others:

    σ² = Σ r / Σ g   over the patches with t ≤ g·σ²,

where g is the fraction of the variance that remains after clipping. Chroma has the least texture, and so gives
the best estimate, unless compression has removed its noise.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from firmflow.blind import clipping, patch_transforms
from firmflow.blind.patch_transforms import BLOCK_SIZE, GROUP_SIZE, RADII, TransformedPatches
from firmflow.blind.patches import (
    LUMINANCE_WEIGHTS,
    Image,
    InsufficientDataError,
    sample_patches,
    split_batch,
)
from firmflow.errors import InputError

_OPPONENT_BASIS = np.array([LUMINANCE_WEIGHTS, [1, 0, -1], [1, -2, 1]])
_OPPONENT_BASIS /= np.linalg.norm(_OPPONENT_BASIS, axis=1, keepdims=True)
_MAX_BLOCK_COUNT = 3072
_MAX_GROUP_COUNT = 640
_MIN_PIXEL_COUNT = 32
# If there are enough patches, an estimate uses at least this many coefficients, which gives σ to 2 %.
_MIN_COEFFICIENT_COUNT = 1500
# Patches whose `texture_ratio` is below the first are mostly noise, and those above the second are scene.
_MAX_NOISE_TEXTURE_RATIO = 0.95
_MIN_SCENE_TEXTURE_RATIO = 5.0
_LOW_BAND = (RADII > 0) & (RADII < 2.9)
_MIDDLE_BAND = (RADII > 2.9) & (RADII < 5.1)
# The lower quartile of |a − b| for independent standard normal a and b.
_DIFFERENCE_QUARTILE = 0.4506


class NoiseEstimate(NamedTuple):
    """σ, and t/σ² in the patches that gave it: about 0.8 for pure noise, and more for texture."""

    sigma: float
    texture_ratio: float


def estimate_noise(y: Image, lost: Image | None = None) -> float | np.ndarray:
    """Estimate the standard deviation of white noise in y, in y's units and before any clipping.

    Arguments:
        y: A NumPy image (H, W) or (H, W, C), or a tensor (C, H, W) or (B, C, H, W). NaN marks a missing value.
        lost: True at the pixels to ignore, (H, W).

    Returns:
        A float, or for a batch an array (B,). It is 0 if y has fewer than 32 pixels.
    """
    images, batched = split_batch(y)
    if lost is not None:
        lost = lost if hasattr(lost, "detach") else np.asarray(lost)
        if tuple(lost.shape) != (size := tuple(images[0].shape[1:])):
            raise InputError(f"The mask has shape {tuple(lost.shape)}, but the image is {size[0]}×{size[1]}.")
    sigmas = [estimate_image_noise(image, lost) for image in images]
    return np.array(sigmas) if batched else sigmas[0]


def estimate_image_noise(image: Image, missing_mask: Image | None = None) -> float:
    """Estimate σ of one image, (C, H, W)."""
    if (
        math.prod(image.shape[1:]) < _MIN_PIXEL_COUNT
        or (patches := _transform_image(image, missing_mask)) is None
    ):
        return 0.0
    estimate = _estimate_from_patches(*patches)
    if estimate.texture_ratio > _MAX_NOISE_TEXTURE_RATIO:
        # A sinogram with few views is smooth only along its columns.
        strips = sample_patches(image, (GROUP_SIZE, 1), _MAX_BLOCK_COUNT // 2, missing_mask)
        strips = strips[~np.isnan(strips).any((1, 2, 3))]
        if len(strips) >= 16 and (patches := patch_transforms.transform_groups(strips)):
            column_estimate = _estimate_from_patches(*patches)
            if column_estimate.texture_ratio < _MAX_NOISE_TEXTURE_RATIO:
                estimate = min(estimate, column_estimate)
    return estimate.sigma


def _transform_image(image: Image, missing_mask: Image | None) -> TransformedPatches | None:
    """Transform complete blocks if there are enough of them, or else groups of neighbouring measured pixels."""
    blocks = sample_patches(image, (BLOCK_SIZE, BLOCK_SIZE), _MAX_BLOCK_COUNT, missing_mask)
    is_complete = ~np.isnan(blocks[:, 0]).any((1, 2))
    if blocks.shape[2:] == (BLOCK_SIZE, BLOCK_SIZE) and is_complete.sum() >= min(
        _MAX_GROUP_COUNT, len(blocks) / 2
    ):
        return patch_transforms.transform_blocks(blocks[is_complete])
    for window_size, max_count in ((16, _MAX_GROUP_COUNT), (64, 128)):
        windows = sample_patches(image, (window_size, window_size), max_count, missing_mask)
        if patches := patch_transforms.transform_groups(windows):
            return patches
    if np.isnan(windows).mean() > 0.99:
        raise InsufficientDataError(
            "Over 99 % of the pixels are missing, so the noise cannot be estimated. Specify `noise`."
        )
    return None


def _estimate_from_patches(values: np.ndarray, coefficients: np.ndarray) -> NoiseEstimate:
    basis = _OPPONENT_BASIS if values.shape[1] == 3 else np.eye(values.shape[1])
    power, margins, differences = (
        np.square(basis @ coefficients),
        clipping.compute_margins(values),
        np.diff(values),
    )
    # The percentiles exclude a fill value such as 10³⁷ from the range.
    value_range = float(
        min(np.ptp(values), 1e6 * np.ptp(np.percentile(values[:, 0, 0], [1, 99])) or math.inf)
    )

    def estimate_subset(subset: np.ndarray | slice) -> NoiseEstimate:
        sigma, texture_ratio = _PatchPowers(
            power[subset], margins[:, subset], basis, value_range
        ).select_estimate()
        sigma *= sigma > 1e-12 * value_range  # A smaller value is the transform's rounding error.
        sigma = _limit_if_sparse(sigma, differences[subset], margins[:, subset], value_range)
        return NoiseEstimate(sigma, texture_ratio)

    # Borders and saturated regions have no noise. They are skipped if the remainder resembles noise. The
    # more of them there are, the more probable it is that the remainder is the edges of a clean graphic.
    is_nonconstant = ((differences == 0).mean(2) < 0.5).all(1)
    if 16 <= is_nonconstant.sum() < len(is_nonconstant):
        estimate = estimate_subset(is_nonconstant)
        if estimate.texture_ratio <= 1 + (_MIN_SCENE_TEXTURE_RATIO - 1) * is_nonconstant.mean() ** 2:
            return estimate
    return estimate_subset(slice(None))


def _limit_if_sparse(sigma: float, differences: np.ndarray, margins: np.ndarray, value_range: float) -> float:
    """Return `sigma`, or less if a quarter of the differences between pixels are far too small for it.

    Small text has a white spectrum and no smooth patch, but it is not Gaussian.
    """
    is_unclipped = margins.min(0) >= 0.8 * min(sigma, value_range / 4)
    if is_unclipped.mean() < 0.05:
        return sigma
    magnitudes = np.abs(differences[is_unclipped][:: 1 + is_unclipped.sum() // 512])
    quartile, quantisation_step = (
        np.quantile(magnitudes, 0.25),
        magnitudes[magnitudes > 0].min(initial=value_range),
    )
    # Quantisation can also make differences that small, unless the image has only a few distinct values.
    tolerance = quantisation_step * (quantisation_step < value_range / 20)
    is_sparse = quartile + tolerance < 0.25 * _DIFFERENCE_QUARTILE * sigma
    return float(quartile / _DIFFERENCE_QUARTILE) if is_sparse else sigma


@dataclass(frozen=True)
class _PatchPowers:
    """Squared coefficients (n, P, k) and clipping margins (2, n, C), in the P planes of `basis`, (P, C)."""

    power: np.ndarray
    margins: np.ndarray
    basis: np.ndarray
    value_range: float

    def select_estimate(self) -> NoiseEstimate:
        """Return the estimate from the plane and band that are least affected by texture and compression."""
        rank = np.arange(self.power.shape[2])
        high_band = rank >= 0.55 * len(rank)
        estimates = [
            self.estimate_plane(i, (rank > 0) & ~high_band, high_band) for i in range(len(self.basis))
        ]
        is_colour = len(estimates) == 3
        luminance = estimates[0] if is_colour else _pool_estimates(estimates)
        chroma = _pool_estimates(estimates[1:]) if is_colour else luminance
        lowest = min(luminance, chroma)
        if is_colour and 0.5 < chroma.texture_ratio < 1.2:  # The chroma is white, so it was not compressed.
            return lowest
        # Compression removes chroma noise. If the noise is weak, it also removes the finest luminance noise,
        # and only a coarser band stays white. A strong signal that is not white up to Nyquist is texture.
        is_white, weak_sigma = luminance.texture_ratio < _MAX_NOISE_TEXTURE_RATIO, 0.05 * self.value_range
        if len(rank) == len(RADII):
            halves = _MIDDLE_BAND & (rank % 2 == 0), _MIDDLE_BAND & (rank % 2 == 1)
            coarse = _pool_estimates(
                [self.estimate_plane(0, (_LOW_BAND | _MIDDLE_BAND) & ~h, h) for h in halves]
            )
            # A grey image has no chroma to indicate compression, so its band must be whiter.
            max_ratio, max_fraction = (_MAX_NOISE_TEXTURE_RATIO, 0.25) if is_colour else (0.85, 0.7)
            is_compressed = coarse.texture_ratio < max_ratio and chroma.sigma < max_fraction * coarse.sigma
            if is_compressed and (is_white or coarse.sigma < weak_sigma):
                return min(coarse, luminance) if is_white else coarse
        is_plausible = luminance.texture_ratio < (
            _MIN_SCENE_TEXTURE_RATIO if luminance.sigma < weak_sigma else 1.5
        )
        return luminance if is_plausible and 8 * chroma.sigma < luminance.sigma else lowest

    def estimate_plane(self, plane: int, selection_band: np.ndarray, noise_band: np.ndarray) -> NoiseEstimate:
        """Solve the module's equation. The two bands are masks of the coefficients for t and for r."""
        t, r = (self.power[:, plane] @ (mask / mask.sum()) for mask in (selection_band, noise_band))
        min_count = min(
            math.ceil(_MIN_COEFFICIENT_COUNT / noise_band.sum()),
            max(len(r) // 12, min(16, math.ceil(0.8 * len(r)))),
        )
        variance = np.median(r)
        for _ in range(12):
            g = clipping.get_variance_fraction(self.margins, math.sqrt(variance)) @ self.basis[plane] ** 2
            order = (t / g).argsort()
            textures, variances = (t / g)[order], r[order].cumsum() / g[order].cumsum()
            count = max(min_count, np.flatnonzero(textures <= variances).max(initial=0) + 1)
            previous_variance, variance = variance, variances[count - 1]
            if abs(variance - previous_variance) <= 0.01 * variance:
                break
        return NoiseEstimate(math.sqrt(variance), textures[:count].mean() / variance if variance else 0.0)


def _pool_estimates(estimates: list[NoiseEstimate]) -> NoiseEstimate:
    sigmas, texture_ratios = np.array(estimates).T
    return NoiseEstimate(math.sqrt(np.square(sigmas).mean()), texture_ratios.mean())
