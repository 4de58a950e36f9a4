"""A window of the blurred image, extended to a periodic domain so that convolutions are products of spectra.

Only the gradients g = ∇y are data, and only where the mask W is 1. The rest, which includes the padding, is
imputed from the current estimates of the kernel k and the sharp image x:

    y ← argmin ‖∇y − (W·g + (1 − W)·k∗∇x)‖²
"""

import math

import numpy as np
import torch
import torch.nn.functional as F
from scipy import fft
from torch import Tensor


class Window:
    """Values are in units of the gradients' root mean square, so thresholds adapt to contrast and noise.

    Arguments:
        image: (h, w), with NaN at missing and saturated pixels.
        padding: The rows and columns that separate opposite borders: at least the kernel's size.

    Attributes:
        unit: The gradients' root mean square, in the units of `image`.
        gradients: g, (2, *shape).
        mask: W, of `shape`.
        laplacian: |∇|² at the frequencies of `rfft2`.
        spectrum: The imputed y's. Its mean is zero.
    """

    def __init__(self, image: Tensor, padding: tuple[int, ...]) -> None:
        height, width = image.shape
        self.shape = get_fft_length(height + padding[0]), get_fft_length(width + padding[1])
        gradients = compute_gradients(
            F.pad(image, (0, self.shape[1] - width, 0, self.shape[0] - height), value=math.nan)
        )
        self.mask = gradients.sum(0).isfinite().float()
        self.gradients = gradients.nan_to_num_(0).mul_(self.mask)
        self.pixel_count = max(1.0, self.mask.sum().item())
        self.unit = math.sqrt(self.gradients.square().sum().item() / (2 * self.pixel_count)) or 1.0
        self.gradients /= self.unit
        rows, columns = torch.fft.fftfreq(self.shape[0]), torch.fft.rfftfreq(self.shape[1])
        self.laplacian = 4 * ((math.pi * rows[:, None]).sin().square() + (math.pi * columns).sin().square())
        self.laplacian[0, 0] = 1
        self.spectrum = self._integrate_gradients(self.gradients)

    def transform_kernel(self, kernel: np.ndarray) -> Tensor:
        return torch.fft.rfft2(torch.from_numpy(wrap_centred(kernel, self.shape)))

    def invert_spectrum(self, spectrum: Tensor) -> Tensor:
        return torch.fft.irfft2(spectrum, self.shape)

    def impute_data(self, predicted: Tensor) -> None:
        """Update `spectrum` from `predicted`, the spectrum of k∗x."""
        residual = self.gradients - compute_gradients(self.invert_spectrum(predicted))
        self.spectrum = predicted + self._integrate_gradients(residual.mul_(self.mask))

    def _integrate_gradients(self, gradients: Tensor) -> Tensor:
        return torch.fft.rfft2(apply_gradient_adjoint(gradients)) / self.laplacian


def get_fft_length(length: int) -> int:
    """The next multiple of 4 with small prime factors."""
    return 4 * fft.next_fast_len(math.ceil(length / 4), real=True)


def wrap_centred(values: np.ndarray, shape: tuple[int, int]) -> np.ndarray:
    """`values`, with odd sides, in a periodic float32 array of `shape` whose origin is their centre."""
    wrapped = np.zeros(shape, np.float32)
    wrapped[get_lag_indices(values.shape)] = values
    return wrapped


def get_lag_indices(shape: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    """The index of the block of `shape` that is centred on a periodic array's origin."""
    rows, columns = (np.arange(length) - length // 2 for length in shape)
    return rows[:, None], columns


def compute_gradients(image: Tensor) -> Tensor:
    """Periodic forward differences, (2, h, w)."""
    return torch.stack([image.roll(-1, 0), image.roll(-1, 1)]).sub_(image)


def apply_gradient_adjoint(gradients: Tensor) -> Tensor:
    vertical, horizontal = gradients
    return vertical.roll(1, 0).sub_(vertical).add_(horizontal.roll(1, 1)).sub_(horizontal)


def compute_squared_magnitude(gradients: Tensor) -> Tensor:
    return gradients[0].square().addcmul_(gradients[1], gradients[1])


def compute_power(spectrum: Tensor) -> Tensor:
    return spectrum.real.square().addcmul_(spectrum.imag, spectrum.imag)
