"""The pedestal, centre and pixel size of a measured PSF."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special

from firmflow import Blur, Downsample, InputError, Missing, restore
from firmflow.calibration.pedestal import calibrate_pedestal
from firmflow.calibration.problem import Problem
from firmflow.calibration.psf import calibrate_psf
from firmflow.operators.chain import combine_operators
from firmflow.operators.kernels import make_disk_kernel, make_motion_kernel, rasterise_trajectory
from tests.scenes import add_noise, apply_blur, compute_psnr, load_cameraman_image, sample_normal, to_uint8

RADIUS = np.hypot(*(np.indices((21, 21)) - 10)) + 1e-9


def make_spot(std, side, offset=(0, 0)):
    rows, columns = (np.arange(side) - side // 2 - shift for shift in offset)
    spot = np.exp(-(rows[:, None] ** 2 + columns**2) / (2 * std**2))
    return spot / spot.sum()


def compute_distance(kernel, expected):
    """The L1 distance between two kernels with odd sides."""
    first, second = (np.pad(k, [((101 - side) // 2,) * 2 for side in k.shape]) for k in (kernel, expected))
    return np.abs(first - second).sum()


def test_bead_with_pedestal_restores_as_well_as_the_true_kernel():
    truth, kernel = load_cameraman_image(64), make_spot(1.5, 31)
    y = to_uint8(add_noise(apply_blur(truth, kernel), 2))
    bead = add_noise(3000 * kernel / kernel.max() + 100, 3, seed=1).round()
    result, expected = restore(y, Blur(bead)), restore(y, Blur(make_spot(1.5, 13)))
    assert compute_psnr(result.mean, truth) > compute_psnr(expected.mean, truth) - 0.1
    assert result.notices == (
        "The PSF has a constant background of 3.3 % of its peak, which was subtracted.",
    )


@pytest.mark.parametrize("case", ["offset", "negative offset", "clipped noise", "neighbouring star"])
def test_pedestal_is_subtracted(case):
    kernel = make_spot(1.5, 31)
    bead = add_noise(1000 * kernel / kernel.max(), 3)
    beads = {
        "offset": bead + 2000,
        "negative offset": bead - 5,
        "clipped noise": bead.clip(0),
        "neighbouring star": bead + 100 + 60 * (np.indices(bead.shape).sum(0) == 0),
    }
    (corrected,), notices = calibrate_psf(beads[case][None])
    assert len(notices) == 1
    assert compute_distance(corrected, kernel) < 0.05


def test_faint_single_pixel_is_kept():
    (corrected,), _ = calibrate_psf(add_noise(100 + np.pad([[9.0]], 15), 1, seed=3)[None])
    assert corrected.argmax() == corrected.size // 2
    assert corrected.sum() == pytest.approx(1)


def test_pedestal_is_subtracted_inside_a_list_of_operators():
    kernel, mask = make_spot(1.2, 15), np.eye(16)
    operator = combine_operators([Blur(kernel + 0.01, error=2), Downsample(2), Missing(mask)])
    expected = combine_operators([Blur(kernel), Downsample(2), Missing(mask)])
    y = sample_normal(1, 1, 16, 16).double()
    corrected = calibrate_pedestal(Problem(y, operator)).operator
    actual_image, expected_image = (
        (linear_map := item.for_data(y)).adjoint(y)[..., *linear_map.output_region]
        for item in (corrected, expected)
    )
    assert_allclose(actual_image, expected_image, atol=1e-4)
    assert corrected.error == 2


@pytest.mark.parametrize(
    "kernel",
    [
        np.ones((9, 9)),
        make_spot(3, 9),
        make_spot(10, 15),
        make_spot(1.5, 20, (-0.5, -0.5)),
        make_disk_kernel(6),
        1 / (1 + RADIUS**2),
        (special.j1(RADIUS) / RADIUS) ** 2,
        np.pad(make_motion_kernel(9, 20), ((0, 4), (8, 0))),
        rasterise_trajectory(np.linspace(0, 1, 200)[:, None] ** [6, 9] * [7, -5] - [1.5, -1]),
    ],
    ids=["box", "truncated", "wide", "even", "disc", "Lorentzian", "Airy", "one-sided motion", "shake"],
)
def test_exact_kernel_is_unchanged(kernel):
    (result,), notices = calibrate_psf(kernel[None])
    assert notices == ()
    assert np.array_equal(result, kernel)


def test_library_keeps_the_kernel_origin():
    problem = Problem(sample_normal(1, 1, 32, 32), Blur(make_spot(1.5, 21, (3, -2))))
    assert calibrate_pedestal(problem) is problem


@pytest.mark.parametrize(
    ("kernel", "ratio", "notice_count"),
    [
        (make_spot(1.5, 21, (3, -2)), 1, 1),
        (make_spot(1.5, 24, (-1.4, 0.7)) + 0.002, 1, 2),
        (make_spot(3, 41), 0.5, 1),
        (make_spot(1, 11), 1.5, 1),
        (make_spot(4.5, 64, (5, 3)), 1 / 3, 2),
    ],
)
def test_spot_is_centred_and_resampled(kernel, ratio, notice_count):
    (result,), notices = calibrate_psf(kernel[None], (ratio, ratio))
    assert len(notices) == notice_count
    assert compute_distance(result, make_spot(1.5, 21)) < 0.02


def test_centring_preserves_the_chromatic_shift():
    kernels, _ = calibrate_psf(np.stack([make_spot(1.5, 25, (2, shift)) for shift in (2, 4)]))
    for kernel, shift in zip(kernels, (-1, 1), strict=True):
        assert compute_distance(kernel, make_spot(1.5, 21, (0, shift))) < 0.002


def test_implausible_pixel_size_is_rejected():
    with pytest.raises(InputError, match=r"1e\+03 times"):
        calibrate_psf(make_spot(1.5, 21)[None], (1000, 1000))
