"""The sharp image under a prior of few edges, by half-quadratic splitting (Xu, Zheng and Jia, 2013):

    x = argmin ‖y − k∗x‖² + λ·‖∇x‖₀

With a large λ, x is piecewise constant and its edges are steps even if k is too narrow. The kernel step then
finds the blur that remains.
"""

import numpy as np
import torch
from torch import Tensor

from firmflow.blind.shake.window import (
    Window,
    apply_gradient_adjoint,
    compute_gradients,
    compute_power,
    compute_squared_magnitude,
)

# The least |∇x|² of an edge in each iteration, which is λ/β for the splitting weight β.
_EDGE_THRESHOLDS = np.geomspace(100, 0.1, 6).tolist()
# All solves but the last serve to impute the border.
_DENSITY_EDGE_COSTS = 3.0, 2.0, 1.0


def estimate_sparse_image(window: Window, kernel: np.ndarray, edge_cost: float) -> Tensor:
    """Return x for λ = `edge_cost`, and impute the window's data from x."""
    transfer = window.transform_kernel(kernel)
    kernel_power, data_term = compute_power(transfer), window.spectrum * transfer.conj()
    sharp = window.invert_spectrum(window.spectrum)
    for threshold in _EDGE_THRESHOLDS:
        beta, edges = edge_cost / threshold, compute_gradients(sharp)
        edges.mul_(compute_squared_magnitude(edges).gt_(threshold))
        spectrum = torch.add(data_term, torch.fft.rfft2(apply_gradient_adjoint(edges)), alpha=beta)
        spectrum.mul_(torch.add(kernel_power, window.laplacian, alpha=beta).reciprocal_())
        sharp = window.invert_spectrum(spectrum)
    window.impute_data(transfer * spectrum)
    return sharp


def measure_edge_density(image: Tensor, kernel: np.ndarray) -> float:
    """ℓ₁/ℓ₂ of |∇x|. Both residual blur and ringing raise it, whereas the objective favours no blur."""
    window = Window(image, kernel.shape)
    for edge_cost in _DENSITY_EDGE_COSTS:
        sharp = estimate_sparse_image(window, kernel, edge_cost)
    squares = compute_squared_magnitude(compute_gradients(sharp)).mul_(window.mask) + 1e-12
    return (squares.sqrt().sum() / squares.sum().sqrt()).item()
