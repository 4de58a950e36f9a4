"""The kernel for a given sharp image x:

    k ← argmin over k ≥ 0 of ‖W·(g − k∗u)‖² + c·(‖k‖² + ‖∇k‖²) + s·Σ log(k + ε)

u is ∇x at its strong edges, and zero elsewhere. The weak gradients hold the ringing that lets x explain the
data with the current kernel, so including them would keep that kernel. The norms weight frequencies by
|∇|^(−1/2), between the image's and its gradient's.
"""

import numpy as np
import torch
from scipy import fft
from torch import Tensor

from firmflow.blind.shake.window import (
    Window,
    compute_gradients,
    compute_power,
    compute_squared_magnitude,
    get_fft_length,
    get_lag_indices,
    wrap_centred,
)

_ITERATION_COUNT = 18
_RIDGE = 0.005
# ε, as a fraction of the kernel's peak.
_SPARSITY_KNEE = 0.1


def update_kernel(
    window: Window, sharp: Tensor, kernel: np.ndarray, edge_threshold: float, sparsity: float = 0
) -> np.ndarray:
    """The next kernel, with the shape of `kernel`. It is `kernel` if `sharp` has no edge that fits the data.

    Arguments:
        sharp: x, on the window's periodic domain.
        edge_threshold: The least |∇x|² of a strong edge.
        sparsity: s, as the fraction of the peak by which it lowers an isolated faint entry.
    """
    edges = compute_gradients(sharp)
    edge_spectra = torch.fft.rfft2(edges.mul_(compute_squared_magnitude(edges).gt_(edge_threshold)))
    transfer = window.transform_kernel(kernel)
    residuals = (window.gradients - window.invert_spectrum(edge_spectra * transfer)).mul_(window.mask)
    weight = (window.laplacian + 0.1).rsqrt_().sqrt_()
    penalty = _RIDGE * window.pixel_count * (1 + window.laplacian)
    # The gradient is exact. The Hessian without W is an upper bound, and is a convolution.
    products = torch.fft.rfft2(residuals).mul_(edge_spectra.conj())
    descent = window.invert_spectrum((products[0] + products[1] - penalty * transfer) * weight).numpy()
    hessian = window.invert_spectrum((compute_power(edge_spectra).sum(0) + penalty) * weight).numpy()
    peak = kernel.max()
    shrinkage = sparsity * peak * hessian[0, 0] / (1 + kernel / (_SPARSITY_KNEE * peak))
    updated = _minimise_quadratic(
        hessian[get_lag_indices(tuple(2 * length - 1 for length in kernel.shape))],
        descent[get_lag_indices(kernel.shape)] - shrinkage,
        kernel,
    )
    return updated / updated.sum() if updated.any() else kernel


def _minimise_quadratic(hessian: np.ndarray, descent: np.ndarray, start: np.ndarray) -> np.ndarray:
    """argmin over k ≥ 0 of ½·d·(hessian∗d) − descent·d, with d = k − start, by accelerated projected gradient."""
    height, width = start.shape
    shape = get_fft_length(hessian.shape[0]), get_fft_length(hessian.shape[1])
    response = fft.rfft2(wrap_centred(hessian, shape)).real
    response, descent = response / response.max(), descent / response.max()
    current = extrapolated = start
    for index in range(_ITERATION_COUNT):
        curvature = fft.irfft2(response * fft.rfft2(extrapolated - start, shape), shape)[:height, :width]
        previous, current = current, np.maximum(extrapolated + descent - curvature, 0)
        extrapolated = current + index / (index + 3) * (current - previous)
    return current
