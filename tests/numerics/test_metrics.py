import pytest
import torch
from skimage.metrics import structural_similarity

from firmflow.numerics import metrics
from tests.scenes import add_noise, load_cameraman_image, sample_normal


def test_psnr_and_ssim_match_references():
    x, y = load_cameraman_image(), add_noise(load_cameraman_image(), 10)
    assert metrics.compute_psnr(torch.tensor(x + 2.55), torch.tensor(x), 255) == pytest.approx(40)
    expected = structural_similarity(x, y, data_range=255, gaussian_weights=True, use_sample_covariance=False)
    assert metrics.compute_ssim(torch.tensor(y)[None], torch.tensor(x)[None], 255) == pytest.approx(
        expected, abs=0.02
    )


@pytest.mark.parametrize("confidence_level", [0.5, 0.9, 0.99])
def test_exact_intervals_attain_confidence_level(confidence_level):
    is_covered = metrics.is_covered(
        torch.tensor(1.0), torch.tensor(3.0), 1 + 3 * sample_normal(10**5), confidence_level
    )
    assert is_covered.float().mean() == pytest.approx(confidence_level, abs=0.005)


def test_edge_mask_selects_steepest_tenth():
    edges = metrics.compute_edge_mask(torch.arange(100.0).square().expand(3, 20, 100))
    assert edges[:, 90:].all() and not edges[:, :90].any()


@pytest.mark.parametrize("std", [0.5, 1, 1.3])
def test_calibration_ratio_is_sample_variance_over_true_variance(std):
    truth, *samples = sample_normal(9, 3, 160, 160)
    variance, bias = metrics.compute_variance_and_bias(std * torch.stack(samples), truth)
    torch.testing.assert_close(variance / bias, torch.full((3,), std**2).double(), rtol=0.08, atol=0)
    assert variance[0] / variance.sum() == pytest.approx(torch.pi / 64, rel=0.05)
