"""`Result.diagnostics` reports data that contradict the specified noise or blur."""

import pickle
from unittest.mock import patch

import numpy as np
import pytest
import torch

import firmflow
from firmflow.operators.kernels import make_gaussian_kernel
from firmflow.restoration import diagnostics
from tests.scenes import add_noise, apply_blur, load_cameraman_image

KERNEL = make_gaussian_kernel(2.0)


@pytest.fixture(scope="module")
def blurred_image():
    return add_noise(apply_blur(load_cameraman_image(), KERNEL), 2)


def test_true_kernel_and_noise_give_no_diagnostics(blurred_image):
    assert firmflow.restore(blurred_image, firmflow.Blur(KERNEL), noise=2).diagnostics == ()


def test_wide_kernel_gives_high_misfit_and_kernel_mismatch(blurred_image):
    result = firmflow.restore(blurred_image, firmflow.Blur(make_gaussian_kernel(4.5)), noise=2)
    high_misfit, mismatch = result.diagnostics
    assert high_misfit == firmflow.HighMisfit(0, result.misfit, diagnostics.MISFIT_THRESHOLD, "blur", True)
    assert isinstance(mismatch, firmflow.KernelMismatch)
    assert mismatch.better_blur.parameters == pytest.approx((2.0,), rel=0.2)


def test_unspecified_blur_is_reported_after_pickling_and_overwriting_y(blurred_image):
    y = blurred_image.copy()
    result = firmflow.restore(y)
    y[:] = 0
    (diagnostic,) = pickle.loads(pickle.dumps(result)).diagnostics
    assert diagnostic == firmflow.UnspecifiedBlur(0, firmflow.estimate_blur(blurred_image))


def test_understated_noise_is_checked_in_middle_image():
    stack = np.stack([add_noise(load_cameraman_image()[:64, :64], 20)] * 3)[:, None]
    (diagnostic,) = firmflow.restore(torch.from_numpy(stack), noise=[20, 2, 20]).diagnostics
    assert diagnostic == firmflow.UnderstatedNoise(1, pytest.approx(2), pytest.approx(20, rel=0.15))


def test_kernel_check_runs_once_and_only_on_request(blurred_image):
    with patch.object(diagnostics, "find_better_kernel", return_value=None) as find_better_kernel:
        result = firmflow.restore(blurred_image[:64, :64], firmflow.Blur(KERNEL), noise=2)
        result.compute_diagnostics(check_blur=False)
        find_better_kernel.assert_not_called()
        assert result.diagnostics == result.diagnostics
        find_better_kernel.assert_called_once()
