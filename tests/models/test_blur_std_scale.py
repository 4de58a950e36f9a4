"""The factor that enlarges the standard deviation under a blur."""

import numpy as np
import pytest
import torch

from firmflow import Blur, Downsample, Missing
from firmflow.measurement import Measurement
from firmflow.models.corrections import blur_std_scale
from firmflow.models.fused import DETAIL_PRECISION
from firmflow.operators import kernels

Y, SIGMA = torch.zeros(1, 1, 40, 40), torch.tensor([0.03])


def compute_factor(operator, t=0.0, weight=(1.0, 2.0), bias=-0.1):
    layer = blur_std_scale.BlurStdScale().requires_grad_(False)
    layer.weight += torch.tensor(weight)
    layer.bias += bias
    return layer(Measurement(Y, operator.for_data(Y), SIGMA), torch.tensor([t])).item()


def test_null_features_of_flat_and_half_plane_responses():
    flat = blur_std_scale.compute_null_features(torch.full((1, 1, 64, 64), 3 * 0.03**2), SIGMA)
    torch.testing.assert_close(flat, torch.tensor([[0.25, 0.0]]))
    half = 1e6 * (torch.fft.fftfreq(63)[:, None] + 0.01 * torch.fft.fftfreq(63) > 0)
    torch.testing.assert_close(
        blur_std_scale.compute_null_features(half[None, None], SIGMA),
        torch.full((1, 2), 0.5),
        atol=0.01,
        rtol=0,
    )


def test_motion_blur_is_anisotropic_and_wide_disk_attenuates_low_band():
    motion, gaussian, disk = (
        blur_std_scale.compute_null_features(Blur(kernel).for_data(Y).power_response, SIGMA)[0]
        for kernel in (
            kernels.make_motion_kernel(11, 30),
            kernels.make_gaussian_kernel(1.5),
            kernels.make_disk_kernel(10),
        )
    )
    assert motion[1] > 2 * gaussian[1] and disk[0] > 2 * motion[0] > 2 * gaussian[0]


def test_factor_applies_only_to_blur_and_decreases_with_t():
    motion = Blur(kernels.make_motion_kernel(11, 30))
    sqrt_precision = DETAIL_PRECISION**0.5
    assert compute_factor(motion) > 1.2 and compute_factor(
        motion, sqrt_precision / (1 + sqrt_precision)
    ) == pytest.approx(compute_factor(motion) ** 0.5)
    assert compute_factor(motion, bias=-5) == compute_factor(motion, weight=(0.0, 0.0), bias=0) == 1
    assert compute_factor(Downsample(2), bias=1) == compute_factor(Missing(np.eye(40)), bias=1) == 1


def test_initial_weights_receive_gradients():
    layer = blur_std_scale.BlurStdScale()
    layer(Measurement(Y, Blur(np.eye(5)).for_data(Y), SIGMA), torch.zeros(1)).backward()
    assert layer.weight.grad.all() and layer.bias.grad == 1
