"""An image's power spectrum, averaged over windowed patches, and a kernel's under the same window."""

import math

import numpy as np

from firmflow.blind.patches import LUMINANCE_WEIGHTS, Image, InsufficientDataError, sample_patches

_MAX_PIXELS = 2**20
_MAX_FREQUENCIES = 3500


class Periodogram:
    """The spectrum of the images' luminance at a bounded number of frequencies.

    Attributes:
        power: Scaled so that white noise of variance v in the luminance has the power v, (m,).
        frequencies: Vertical and horizontal, in cycles per pixel, (2, m). Their density falls as 1/|f|, so
            that all scales have equal weight.
        noise_gain: The luminance's noise variance over one value's.
        sampling_variance: The variance of log `power` that the finite number of patches causes.
        value_range: The range of the luminance, without its outliers.
    """

    def __init__(self, images: list[Image], patch_size: int) -> None:
        self.patch_size = patch_size
        max_count = max(1, _MAX_PIXELS // patch_size**2 // len(images))
        luminances, gains = zip(
            *(_sample_luminance(image, patch_size, max_count) for image in images), strict=True
        )
        patches, self.noise_gain = np.concatenate(luminances), gains[0]
        self.sampling_variance = 1 / len(patches) + (math.pi**2 / 6 - 1) / len(patches) ** 2
        low, high = np.percentile(patches[:, ::3, ::3], [0.5, 99.5])
        self.value_range = float(high - low)
        # A hot pixel has a white spectrum, which would mask the scene's.
        patches = patches.clip(low - self.value_range, high + self.value_range)

        window_profile = np.sin(np.pi * (np.arange(patch_size) + 0.5) / patch_size) ** 2
        window = np.outer(window_profile, window_profile) / (window_profile @ window_profile)
        patches -= (patches * window).sum((1, 2), keepdims=True) / window.sum()
        self._window_autocorrelation = np.fft.irfft2(
            _compute_power(np.fft.rfft2(window)), (patch_size, patch_size)
        )

        row_frequency, column_frequency = np.meshgrid(
            np.fft.fftfreq(patch_size), np.fft.rfftfreq(patch_size), indexing="ij"
        )
        radius = np.hypot(row_frequency, column_frequency)
        # The axes hold the ridges of horizons, walls, borders and JPEG's blocks.
        is_usable = (
            (np.minimum(np.abs(row_frequency), column_frequency) > 0.5 / patch_size)
            & (radius > 2.5 / patch_size)
            & (radius < 0.5)
        )
        bins = np.flatnonzero(is_usable)
        priorities = np.random.default_rng(0).random(len(bins)) * radius.flat[bins]
        self._bins = np.sort(bins[priorities.argsort()[:_MAX_FREQUENCIES]])
        self.frequencies = np.stack([row_frequency.flat[self._bins], column_frequency.flat[self._bins]])
        self.power = _compute_power(np.fft.rfft2(patches * window)).mean(0).flat[self._bins]

    def compute_kernel_power(self, kernel: np.ndarray) -> np.ndarray:
        """|K|² at `frequencies`, with its zeros partly filled in as the window fills in the image's."""
        size = self.patch_size, self.patch_size
        correlation = np.fft.irfft2(_compute_power(np.fft.rfft2(kernel, size)), size)
        return np.fft.rfft2(correlation * self._window_autocorrelation).real.flat[self._bins].clip(1e-14)

    def compute_cepstrum(self, log_values: np.ndarray) -> np.ndarray:
        """The inverse transform of values at `frequencies`, (patch_size, patch_size), with zero lag in the middle."""
        plane = np.zeros((self.patch_size, self.patch_size // 2 + 1))
        plane.flat[self._bins] = log_values
        return np.fft.fftshift(np.fft.irfft2(plane, (self.patch_size, self.patch_size)))


def _compute_power(spectrum: np.ndarray) -> np.ndarray:
    return spectrum.real**2 + spectrum.imag**2


def _sample_luminance(image: Image, patch_size: int, max_count: int) -> tuple[np.ndarray, float]:
    """The most complete patches, (n, size, size), and the sum of the squared weights of their channels."""
    patches = sample_patches(image, (patch_size, patch_size), max_count)
    channel_count = patches.shape[1]
    weights = LUMINANCE_WEIGHTS if channel_count == 3 else np.full(channel_count, 1 / channel_count)
    luminance = np.einsum("nchw,c->nhw", patches, weights)
    missing_fraction = np.isnan(luminance).mean((1, 2))
    if missing_fraction.min() > 0.1:
        raise InsufficientDataError("Too many pixels are missing to estimate the blur. Specify the kernel.")
    return fill_missing(luminance[missing_fraction <= min(np.median(missing_fraction), 0.1)]), float(
        weights @ weights
    )


def fill_missing(patches: np.ndarray) -> np.ndarray:
    """Each NaN replaced by the mean of its known neighbours, from the boundary of a hole inwards."""
    padded = np.pad(patches, ((0, 0), (1, 1), (1, 1)), constant_values=math.nan)
    stride, flat = padded.shape[2], padded.reshape(-1)
    missing_indices = np.flatnonzero(np.pad(np.isnan(patches), ((0, 0), (1, 1), (1, 1))))
    while len(missing_indices):
        neighbours = flat[missing_indices[:, None] + [-stride, -1, 1, stride]]
        known_count = (~np.isnan(neighbours)).sum(1)
        flat[missing_indices[known_count > 0]] = (
            np.nansum(neighbours[known_count > 0], 1) / known_count[known_count > 0]
        )
        missing_indices = missing_indices[known_count == 0]
    return padded[:, 1:-1, 1:-1]
