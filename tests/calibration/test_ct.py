"""CT scans that differ from the specified operator, restored with default settings."""

from functools import cache

import numpy as np
import pytest
import torch
from scipy import ndimage
from skimage import data, transform

from firmflow import InputError, Radon, restore
from firmflow.calibration import Problem, calibrate_problem
from firmflow.calibration.ct import field_of_view
from tests.ct_scans import ANGLES, NOISE_STD, SIDE, make_phantom, make_sinogram, measure_displaced_scan
from tests.scenes import add_noise, compute_psnr

RADII = np.hypot(*np.indices((SIDE, SIDE)) - SIDE // 2)
PHOTOGRAPH = transform.resize(data.camera(), (SIDE, SIDE))
EXACT_IMAGES = {
    "phantom": make_phantom(),
    "negative": -make_phantom(),
    "fills the detector": PHOTOGRAPH * (RADII <= SIDE // 2),
    "not zero outside the circle": PHOTOGRAPH,
    "concentric rings": (RADII < 28) * (1 + np.cos(1.5 * RADII) / 2),
    "tube": 1.0 * (np.abs(RADII - 20) < 1),
    "wire on the axis": 0.1 * (RADII < 26) + 3 * (RADII == 0),
    "soft edge": np.exp(-(RADII**2) / 200) * (RADII < SIDE // 2),
    "empty": np.zeros((SIDE, SIDE)),
}


def calibrate_sinogram(sinogram, operator=None):
    problem = calibrate_problem(Problem(torch.from_numpy(sinogram)[None, None], operator or Radon(ANGLES)))
    return problem.y[0, 0].numpy(), problem.operator, problem.notices


def measure_psnr(sinogram, truth=None):
    return compute_psnr(restore(sinogram, Radon(ANGLES)).mean, make_phantom() if truth is None else truth, 1)


@cache
def measure_exact_psnr():
    return measure_psnr(make_sinogram())


def measure_coverage(result, truth):
    return np.mean((np.abs(result.mean - truth) <= 1.645 * result.std)[truth > 0.01])


@pytest.mark.filterwarnings("ignore:Radon transform")
@pytest.mark.parametrize("image", EXACT_IMAGES.values(), ids=EXACT_IMAGES)
@pytest.mark.parametrize("circle", [True, False])
def test_exact_sinograms_are_unchanged(image, circle):
    for angles in ANGLES, np.arange(9) * 20.0, np.arange(SIDE) * 2.0:
        clean = transform.radon(image, angles, circle=circle)
        for relative_noise in 0.003, 0.03:
            sinogram = add_noise(clean, relative_noise * (np.abs(clean).max() or 1))
            y, operator, notices = calibrate_sinogram(sinogram, Radon(angles, SIDE))
            assert notices == () and np.array_equal(y, sinogram) and operator.centre is None


@pytest.mark.parametrize("shift_in_halves", [5, -1])
def test_displaced_axis_is_within_2_db_of_the_centred_scan(shift_in_halves):
    image, sinogram = measure_displaced_scan(shift_in_halves)
    assert calibrate_sinogram(sinogram)[1].centre == pytest.approx(32 + shift_in_halves / 2, abs=0.05)
    assert measure_psnr(sinogram, image) > measure_psnr(measure_displaced_scan(0)[1], image) - 2


def test_interpolated_sinogram_is_modelled_as_interpolated():
    sinogram = add_noise(ndimage.shift(transform.radon(make_phantom(), ANGLES), (2.5, 0)), NOISE_STD)
    assert calibrate_sinogram(sinogram)[1].is_resampled
    assert not calibrate_sinogram(measure_displaced_scan(5)[1])[1].is_resampled
    centred = ndimage.shift(sinogram, (-2.5, 0))
    assert measure_psnr(sinogram) > measure_psnr(centred) + 2


def test_specified_centre_is_not_fitted():
    _, operator, notices = calibrate_sinogram(measure_displaced_scan(4)[1], Radon(ANGLES, centre=33))
    assert operator.centre == 33 and not any("axis" in notice for notice in notices)


def test_truncated_object_is_better_than_back_projection_and_covered():
    wide_image = transform.resize(data.shepp_logan_phantom(), (88, 88))
    sinogram, truth = (
        add_noise(transform.radon(wide_image, ANGLES)[12:76], NOISE_STD),
        wide_image[12:76, 12:76],
    )
    result = restore(sinogram, Radon(ANGLES))
    assert (
        compute_psnr(result.mean, truth, 1) > compute_psnr(transform.iradon(sinogram, ANGLES), truth, 1) + 4
    )
    assert measure_coverage(result, truth) >= 0.8
    displaced = add_noise(transform.radon(wide_image, ANGLES)[9:73], NOISE_STD)
    assert calibrate_sinogram(displaced)[1].centre == pytest.approx(35, abs=0.3)


@pytest.mark.parametrize("first_angle", [0, 50])
def test_intervals_cover_the_object_at_limited_angles(first_angle):
    angles = first_angle + np.arange(40) * 3.0
    result = restore(make_sinogram(angles), Radon(angles))
    assert 0.85 <= measure_coverage(result, make_phantom()) < 0.995


@pytest.mark.parametrize("offset", [0.8, -0.3])
def test_constant_offset_is_subtracted(offset):
    y, _, (notice,) = calibrate_sinogram(make_sinogram() + offset)
    np.testing.assert_allclose(y, make_sinogram(), atol=0.02)
    assert "offset" in notice and measure_psnr(make_sinogram() + offset) > measure_exact_psnr() - 0.2


def test_detector_offsets_are_subtracted():
    offsets = add_noise(np.zeros((SIDE, 1)), 0.3, seed=1)
    y, _, _ = calibrate_sinogram(make_sinogram() + offsets)
    assert np.diff(y - make_sinogram(), axis=0).std() < 0.4 * np.diff(offsets, axis=0).std()


def test_bad_detectors_count_as_missing():
    sinogram = make_sinogram()
    sinogram[20], sinogram[41:43], sinogram[25] = 0, 30, 1.5 * sinogram[25]
    y, _, _ = calibrate_sinogram(sinogram)
    assert np.flatnonzero(np.isnan(y).any(1)).tolist() == [20, 25, 41, 42]
    assert measure_psnr(sinogram) > measure_exact_psnr() - 2


def test_unsteady_source_costs_under_1_db():
    assert measure_psnr(make_sinogram() + add_noise(np.zeros(len(ANGLES)), 0.2, 1)) > measure_exact_psnr() - 1


def test_raw_intensities_become_line_integrals():
    intensities = (3e4 * np.exp(-make_sinogram() / 10)).round().astype(np.uint16)
    intensities[30, 5] = 0
    y, _, _ = calibrate_sinogram(intensities)
    assert np.isnan(y[30, 5]) and np.nanmax(np.abs(y - make_sinogram() / 10)) < 0.003
    with pytest.raises(InputError, match="raw intensities"):
        restore(intensities, Radon(ANGLES), noise=100)


@pytest.mark.parametrize("view_count", [40, SIDE])
def test_transposed_sinogram_is_transposed_back(view_count):
    angles = np.arange(view_count) * 180 / view_count
    y, _, (notice,) = calibrate_sinogram(make_sinogram(angles).T, Radon(angles, SIDE))
    assert np.array_equal(y, make_sinogram(angles)) and "(views, detectors)" in notice


def test_noise_map_applies_to_a_transposed_sinogram(tiny_model):
    result = restore(make_sinogram().T, Radon(ANGLES), noise=np.tile([1.0, 7.0], (40, 32)), model=tiny_model)
    assert result.noise == pytest.approx(5)


@pytest.mark.parametrize(
    ("true_angles", "specified_angles"),
    [
        (ANGLES, np.deg2rad(ANGLES)),
        (2 * ANGLES, ANGLES),
        (np.linspace(0, 360, 40), ANGLES),
        (ANGLES / 36, ANGLES / 36),
    ],
    ids=["radians", "full turn", "full turn with both ends", "five degrees"],
)
def test_angles_are_read_correctly(true_angles, specified_angles):
    _, operator, _ = calibrate_sinogram(make_sinogram(true_angles), Radon(specified_angles))
    np.testing.assert_allclose(operator.angles, true_angles, atol=1e-9)


def test_smaller_size_and_matrix_limit_crop_the_detectors(monkeypatch):
    sinogram = add_noise(np.pad(transform.radon(make_phantom(), ANGLES), ((20, 16), (0, 0))), NOISE_STD)
    y, operator, _ = calibrate_sinogram(sinogram, Radon(ANGLES, SIDE))
    assert np.array_equal(y, sinogram[20:84]) and operator.centre == pytest.approx(32, abs=0.05)
    monkeypatch.setattr(field_of_view, "MAX_PIXEL_VIEWS", 80**2 * len(ANGLES))
    assert 54 < calibrate_sinogram(sinogram)[1].size[0] < 70


def test_large_stack_is_restored_in_parts_with_the_same_result():
    stack = torch.from_numpy(np.stack([make_sinogram(), 3 * make_sinogram(seed=1)]))[:, None]
    stack[1, 0, 20] = 0
    progress = []
    in_parts = restore(stack, Radon(ANGLES), tile=SIDE, progress=progress.append).mean
    assert progress == [0.5, 1]
    torch.testing.assert_close(in_parts, restore(stack, Radon(ANGLES)).mean, atol=0.01, rtol=0)
