from dataclasses import replace

import numpy as np
import torch

import firmflow
from firmflow.measurement import Measurement
from firmflow.restoration.kernel_uncertainty import add_kernel_uncertainty


def test_added_std_is_fraction_of_what_deblurring_changed():
    mean = torch.zeros(1, 1, 32, 64)
    mean[..., :32] = torch.tensor([1.0, -1.0]).repeat(16)
    # This kernel erases the stripes, so x − k∗x is ±1 there and 0 in the flat half.
    operator = firmflow.Blur(np.array([[1, 2, 1]]), "periodic").for_data(mean)
    measurement = Measurement(operator.forward(mean), operator, torch.ones(1), operator_error=3)
    std = torch.full_like(mean, 0.1)
    actual = add_kernel_uncertainty(std, mean, measurement)
    np.testing.assert_allclose(actual[..., 8:24], np.hypot(0.1, 0.5), rtol=1e-5)
    np.testing.assert_allclose(actual[..., 40:56], 0.1, rtol=1e-5)
    assert add_kernel_uncertainty(std, mean, replace(measurement, operator_error=1)) is std


def test_enlargement_with_mask_and_unknown_borders_keeps_grid():
    y = torch.rand(1, 3, 20, 24, generator=torch.Generator().manual_seed(0))
    blur = firmflow.Blur(np.ones((5, 3))).compose(firmflow.Downsample(2))
    operator = blur.compose(firmflow.Missing(np.eye(20, 24))).for_data(y)
    mean = torch.rand(1, *operator.shape, generator=torch.Generator().manual_seed(1))
    measurement = Measurement(y, operator, torch.ones(1), operator_error=2)
    actual = add_kernel_uncertainty(torch.zeros_like(mean), mean, measurement)
    assert actual.shape == mean.shape
    assert (actual[(..., *operator.output_region)] > 0).all()
