"""Filtered back-projection from scikit-image, and total variation with firmflow's Radon operator."""

from functools import partial

import numpy as np
import torch
from skimage.transform import iradon
from torch import Tensor
from torch.fft import irfft, rfft, rfftfreq

from benchmarks.baselines.baseline import Baseline
from benchmarks.scan_tasks import CtCase

WATER_ATTENUATION = 1000


def _back_project(case: CtCase, window: str) -> np.ndarray:
    return iradon(case.y, case.angles, len(case.truth), window, circle=False)


def _apply_gradient(x: Tensor) -> Tensor:
    return torch.stack([x.roll(-1, -2) - x, x.roll(-1, -1) - x])


def _apply_gradient_adjoint(g: Tensor) -> Tensor:
    return g[0].roll(1, -2) - g[0] + g[1].roll(1, -1) - g[1]


@torch.inference_mode()
def solve_total_variation(case: CtCase, weight: float, iterations: int = 150) -> np.ndarray:
    """Return the x ≥ 0 that minimises ½‖y − Ax‖² + weight·Σ|∇x|, with x in units of water's attenuation.

    This is Chambolle and Pock's primal–dual method. The dual step of the data term is the ramp filter S,
    which flattens the spectrum of AᵀSA and thus speeds up convergence.
    """
    y = torch.from_numpy(case.y / WATER_ATTENUATION)[None, None]
    operator, detector_count = case.operator.for_data(y), y.shape[2]

    def apply_filter(sinogram: Tensor, response: Tensor) -> Tensor:
        return irfft(rfft(sinogram, dim=2) * response, detector_count, dim=2)

    ramp = rfftfreq(detector_count)[:, None].clamp(0.5 / detector_count, y.shape[3] / detector_count)
    probe = torch.randn(1, *operator.shape, generator=torch.Generator().manual_seed(0))
    for _ in range(15):
        probe = operator.adjoint(apply_filter(operator.forward(probe / probe.norm()), ramp))
    # The steps must satisfy τ·‖AᵀSA + s·∇ᵀ∇‖ ≤ 1. Each term takes half, and ‖∇ᵀ∇‖ = 8.
    tau = 3e-3
    data_step, gradient_step = ramp / (2.1 * tau * probe.norm()), 1 / (16 * tau)

    x = x_extrapolated = torch.zeros_like(probe)
    p, q = torch.zeros_like(y), _apply_gradient(x)
    for _ in range(iterations):
        p = apply_filter(
            p + apply_filter(operator.forward(x_extrapolated) - y, data_step), 1 / (1 + data_step)
        )
        q += gradient_step * _apply_gradient(x_extrapolated)
        q /= (torch.hypot(*q) / weight).clamp_min(1)
        x_previous, x = x, (x - tau * (operator.adjoint(p) + _apply_gradient_adjoint(q))).relu_()
        x_extrapolated = 2 * x - x_previous
    return WATER_ATTENUATION * x[0, 0].numpy()


BASELINES = [
    Baseline("fbp", partial(_back_project, window="ramp")),
    Baseline("fbp-hann", partial(_back_project, window="hann")),
    Baseline("tv", solve_total_variation, 8),
]
