"""Estimate a Gaussian, disc or linear motion blur, and check whether a specified kernel is plausible.

The likelihood of a disc or motion blur has many local optima. Their spectral zeros make a ripple in the log
spectrum that a Gaussian cannot fit, so the cepstrum of the Gaussian's residual has a minimum at the disc's
diameter or at the motion's endpoint.
"""

import math
from operator import attrgetter

import numpy as np
from numpy.typing import ArrayLike

from firmflow.blind.blur_spec import BlurEstimate
from firmflow.blind.likelihood import Likelihood, LikelihoodFit
from firmflow.blind.patches import Image, InsufficientDataError, split_batch
from firmflow.blind.periodogram import Periodogram
from firmflow.errors import InputError

_MIN_PATCH_SIZE = 32
# For each shape: the size that a sharp photograph already has, and the largest size as a fraction of a patch.
_SIZE_LIMITS = {"gaussian": (0.7, 1 / 9), "disk": (1.3, 1 / 4), "motion": (2.7, 1 / 2)}
# A photograph's cost is at most about 1. Far above that, y is a pattern to which the model does not apply.
_MAX_COST = 2
_MAX_WIDTH_RATIO = 1.3


def estimate_parametric_blur(y: Image, noise: float | None = None) -> BlurEstimate:
    """The Gaussian, disc or linear motion that y's spectrum shows, if any. Arguments are `estimate_blur`'s."""
    likelihood = build_likelihood(y, noise)
    return BlurEstimate() if likelihood is None else find_best_blur(likelihood)[0]


def find_better_kernel(y: Image, kernel: ArrayLike, *, distrust_scene: bool = False) -> BlurEstimate | None:
    """A blur that explains y's spectrum much better than `kernel` does, (h, w), if there is one.

    None does not prove the kernel correct. A power spectrum is invariant to rotating the kernel by 180°, and
    an image that is small, constant or mostly missing gives no evidence. A scene can mimic a blur: a smooth one
    a Gaussian, and equal beads a disc. With `distrust_scene`, the blur is not much wider than `kernel`, and must also
    fit better than the two combined.
    """
    k = np.asarray(kernel, float)
    if k.ndim != 2 or not np.isfinite(k).all() or k.sum() == 0:
        raise InputError("`kernel` must be a 2-D array of finite values that do not sum to zero.")
    rows, columns = np.nonzero(np.abs(k) > 1e-5 * np.abs(k).max())
    k = k[rows.min() : rows.max() + 1, columns.min() : columns.max() + 1]
    try:
        likelihood = build_likelihood(y, None, max(k.shape))
    except InsufficientDataError:
        return None
    if likelihood is None:
        return None
    blur, cost = find_best_blur(likelihood)
    kernel_std, specified_cost = _compute_kernel_std(k), likelihood.fit_scene(k / k.sum()).cost
    if blur.shape == "gaussian" and distrust_scene:
        blur = BlurEstimate("gaussian", (min(blur.parameters[0], round(kernel_std, 2)),))
        cost = likelihood.fit_scene(blur.kernel).cost
    model_cost = max(0, cost - likelihood.spectrum.sampling_variance)
    # True kernels, including in JPEG files, are within two thirds of this margin on the validation photographs.
    max_cost = cost + 0.035 + 0.1 * model_cost
    if model_cost > _MAX_COST or specified_cost <= max_cost:
        return None
    if distrust_scene and blur.parameters:
        shape = (np.add(k.shape, blur.kernel.shape) - 1).tolist()
        both = np.fft.irfft2(np.fft.rfft2(k / k.sum(), shape) * np.fft.rfft2(blur.kernel, shape), shape)
        is_too_wide = _compute_kernel_std(blur.kernel) > _MAX_WIDTH_RATIO * kernel_std
        if is_too_wide or likelihood.fit_scene(both).cost <= max_cost:
            return None
    return blur


def _compute_kernel_std(kernel: np.ndarray) -> float:
    """The root mean square of the kernel's standard deviations along the two axes, and at least 0.2."""
    covariance = np.cov(np.indices(kernel.shape).reshape(2, -1), aweights=kernel.clip(0).ravel(), ddof=0)
    return max(0.2, math.sqrt(np.trace(covariance) / 2))


def find_best_blur(likelihood: Likelihood) -> tuple[BlurEstimate, float]:
    """The most likely blur, with rounded parameters, and its cost."""
    fits, sharp_cost = _fit_shapes(likelihood), likelihood.fit_scene(np.ones((1, 1))).cost
    # Where noise hides a disc's first zero, prefer the Gaussian: it fits as well, and a wrong disc would ring.
    shape = min(fits, key=lambda name: fits[name].cost + 0.002 * (name != "gaussian"))
    size, *angle = _build_blur_estimate(
        shape, fits[shape].parameters, likelihood.spectrum.patch_size
    ).parameters
    if size < _SIZE_LIMITS[shape][0] or not 0.01 + 1.05 * fits[shape].cost < min(sharp_cost, _MAX_COST):
        return BlurEstimate(), sharp_cost
    return BlurEstimate(shape, (round(size, 2), *(round(degrees, 1) for degrees in angle))), fits[shape].cost


def build_likelihood(y: Image, noise: float | None, kernel_size: int = 0) -> Likelihood | None:
    """None if y is too small or too uniform to show a blur of `kernel_size` pixels."""
    if noise is not None and not 0 <= noise < math.inf:
        raise InputError(f"`noise` must be finite and non-negative, not {noise}.")
    images, _ = split_batch(y)
    shorter_side = min(images[0].shape[1:])
    patch_size = min(256 if shorter_side >= 1024 or kernel_size > 64 else 128, shorter_side // 16 * 16)
    if (
        patch_size < max(_MIN_PATCH_SIZE, 1.5 * kernel_size)
        or not (spectrum := Periodogram(images, patch_size)).value_range
    ):
        return None
    return Likelihood(spectrum, noise)


def _fit_shapes(likelihood: Likelihood) -> dict[str, LikelihoodFit]:
    """The best fit of each shape."""
    patch_size = likelihood.spectrum.patch_size

    def fit_shape(shape: str, initial_parameters: list[list[float]]) -> LikelihoodFit:
        def make_kernel(parameters: np.ndarray) -> np.ndarray:
            return _build_blur_estimate(shape, parameters, patch_size).kernel

        coarse_fit = min(
            (
                likelihood.fit_kernel(make_kernel, np.array(parameters), iterations=2)
                for parameters in initial_parameters
            ),
            key=attrgetter("cost"),
        )
        return likelihood.fit_kernel(make_kernel, coarse_fit.parameters)

    gaussian = fit_shape("gaussian", [[1.0], [3.0]])
    std = abs(gaussian.parameters[0])
    cepstrum = likelihood.spectrum.compute_cepstrum(gaussian.residual).ravel()
    lags = np.indices((patch_size, patch_size)).reshape(2, -1).T - patch_size // 2
    lengths = np.hypot(*lags.T)
    rings = np.bincount(lengths.round().astype(int), cepstrum)[: patch_size // 2]
    diameter = 3 + (rings[3:] / np.sqrt(np.arange(3, len(rings)))).argmin()
    endpoints: list[list[float]] = []
    is_candidate = (lengths > 2) & (lengths < patch_size / 2) & (lags[:, 1] >= 0)
    for _ in range(3):
        endpoints.append(lags[np.where(is_candidate, cepstrum, np.inf).argmin()].astype(float).tolist())
        is_candidate &= (
            np.minimum(np.hypot(*(lags - endpoints[-1]).T), np.hypot(*(lags + endpoints[-1]).T)) > 2
        )
    return {
        "gaussian": gaussian,
        "disk": fit_shape("disk", [[diameter / 2], [1.7 * std], [2.2 * std]]),
        "motion": fit_shape("motion", endpoints),
    }


def _build_blur_estimate(shape: str, parameters: np.ndarray, patch_size: int) -> BlurEstimate:
    """The blur for fitted `parameters`, limited by `patch_size`. Motion's are its row and column extents."""
    size = float(np.clip(np.linalg.norm(parameters), 0.2, patch_size * _SIZE_LIMITS[shape][1]))
    if shape == "motion":
        return BlurEstimate(shape, (size, math.degrees(math.atan2(-parameters[0], parameters[1])) % 180))
    return BlurEstimate(shape, (size,))
