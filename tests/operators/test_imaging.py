"""Blur, downsampling and masks against SciPy and Pillow, and their input validation."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from scipy import ndimage

from firmflow.errors import InputError
from firmflow.operators import kernels
from firmflow.operators.base import LinearMap
from firmflow.operators.chain import Operators, bind_operator, combine_operators
from firmflow.operators.imaging import Blur, Downsample, Missing
from firmflow.operators.linear import Linear
from firmflow.operators.radon import Radon

deterministic_settings = settings(max_examples=30, derandomize=True, database=None, deadline=None)
shapes = st.tuples(st.integers(1, 6), st.integers(1, 6))


def to_batch(image: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(image)[None, None]


def build_map(operator: Operators, height: int, width: int) -> LinearMap:
    return bind_operator(combine_operators(operator), torch.zeros(1, 1, height, width, dtype=torch.float64))


def sample_scene(a: LinearMap) -> np.ndarray:
    return np.random.default_rng(1).random(a.shape[1:])


def make_ramp_kernel(*shape: int) -> np.ndarray:
    kernel = np.arange(1.0, 1 + np.prod(shape)).reshape(shape)
    return kernel / kernel.sum()


@pytest.mark.parametrize("shape", [(4, 4), (4, 5)])
@pytest.mark.parametrize("border", ["periodic", "unknown"])
def test_blur_of_impulse_matches_scipy(shape: tuple[int, int], border: str) -> None:
    impulse = np.zeros((9, 11))
    impulse[4, 6] = 1
    a = build_map(Blur(255 * make_ramp_kernel(*shape), border), 9, 11)
    x = torch.zeros(1, *a.shape, dtype=torch.float64)
    x[0, 0][a.output_region] = torch.from_numpy(impulse)
    np.testing.assert_allclose(
        a.forward(x)[0, 0], ndimage.convolve(impulse, make_ramp_kernel(*shape)), atol=1e-14
    )


@deterministic_settings
@given(kernel=shapes, extra=shapes, factor=st.integers(1, 4), border=st.sampled_from(["periodic", "unknown"]))
def test_downsample_matches_scipy_convolution_and_decimation(kernel, extra, factor, border) -> None:
    a = build_map(Downsample(factor, make_ramp_kernel(*kernel), border), *np.add(kernel, extra) - 1)
    x = sample_scene(a)
    # With unknown borders, what lies beyond the grid must not matter.
    blurred = ndimage.convolve(
        x, make_ramp_kernel(*kernel), mode="wrap" if border == "periodic" else "constant", cval=9
    )
    np.testing.assert_allclose(
        a.forward(to_batch(x))[0, 0], blurred[a.output_region][::factor, ::factor], atol=1e-12
    )


@deterministic_settings
@given(first=shapes, second=shapes, factors=st.tuples(st.integers(1, 3), st.integers(1, 3)))
def test_merged_operators_match_sequential_application(first, second, factors) -> None:
    steps = [
        Downsample(f, make_ramp_kernel(*k), "periodic") for f, k in zip(factors, (first, second), strict=True)
    ]
    full_map = build_map(steps, 6, 7)
    x = y = to_batch(sample_scene(full_map))
    for step in steps:
        y = step.for_image(y).forward(y)
    torch.testing.assert_close(full_map.forward(x), y)


@pytest.mark.parametrize("factor", [2, 3, 4])
def test_default_downsample_matches_pillow(factor: int) -> None:
    a = build_map(Downsample(factor), 9, 11)
    x = sample_scene(a)
    expected = Image.fromarray(x[a.output_region].astype(np.float32)).resize(
        (11, 9), Image.Resampling.BICUBIC
    )
    np.testing.assert_allclose(
        a.forward(to_batch(x))[0, 0, 2:-2, 2:-2], np.array(expected)[2:-2, 2:-2], atol=1e-6
    )


@pytest.mark.parametrize("operator", [Blur(make_ramp_kernel(4, 5)), Downsample(3), Missing(np.eye(9, 11))])
def test_initial_estimate_of_constant_image_is_constant(operator: Operators) -> None:
    estimate = build_map(operator, 9, 11).compute_initial_estimate(
        torch.full((1, 1, 9, 11), 0.7, dtype=torch.float64)
    )
    torch.testing.assert_close(estimate, torch.full_like(estimate, 0.7))


@pytest.mark.parametrize(
    "operator", [Blur(make_ramp_kernel(4, 5), "periodic"), Downsample(2, border="periodic")]
)
def test_spectrum_is_exact_on_fixed_grid_and_independent_of_size(operator: Operators) -> None:
    a = build_map(operator, 48, 48)
    impulse = torch.zeros(1, 1, 48, 48, dtype=torch.float64)
    impulse[..., 0, 0] = 1
    values = torch.fft.fft2(a.apply_gram(impulse)).real.flatten()
    torch.testing.assert_close(a.spectrum.values[0].sort().values, values.sort().values)
    assert float(a.spectrum.weights.sum()) == pytest.approx(48**2 / np.prod(a.shape))
    assert build_map(operator, 9, 11).spectrum.values.equal(a.spectrum.values)


def test_crop_to_region_matches_region_of_full_map() -> None:
    missing_mask = np.random.default_rng(0).random((14, 16)) < 0.3
    full_map = build_map([Downsample(2, make_ramp_kernel(4, 5)), Missing(missing_mask)], 14, 16)
    cropped_map, x = full_map.crop_to_region(np.s_[2:7, 3:9], full_map.like), to_batch(sample_scene(full_map))
    crop = x[..., 4 : 4 + cropped_map.shape[1], 6 : 6 + cropped_map.shape[2]]
    torch.testing.assert_close(cropped_map.forward(crop), full_map.forward(x)[..., 2:7, 3:9])


def test_sampling_density_is_diagonal_of_normal_matrix() -> None:
    a = build_map([Blur(make_ramp_kernel(2, 3)), Missing(np.eye(5, 6))], 5, 6)
    columns = a.forward(torch.eye(np.prod(a.shape), dtype=torch.float64).view(-1, *a.shape))
    diagonal = columns.square().sum((1, 2, 3)) / (make_ramp_kernel(2, 3) ** 2).sum()
    torch.testing.assert_close(a.sampling_density.flatten(), diagonal)


@pytest.mark.parametrize(
    "missing_mask", [np.eye(4, dtype=bool), np.eye(4, dtype=np.uint8) * 255, torch.eye(4)[None]]
)
def test_any_nonzero_value_marks_missing_pixel(missing_mask: np.ndarray) -> None:
    assert (
        build_map(Missing(missing_mask), 4, 4).valid_mask[0, 0].equal(1 - torch.eye(4, dtype=torch.float64))
    )


@pytest.mark.parametrize("operator", [None, Blur(make_ramp_kernel(3, 3)), Radon(np.arange(0, 180, 20), 9)])
def test_nan_is_missing_and_its_replacement_is_ignored(operator: Operators) -> None:
    y = to_batch(np.random.default_rng(0).random((9, 9)))
    y[..., 2, 3] = torch.nan
    a = bind_operator(combine_operators(operator), y)
    assert a.valid_mask.equal(y.isfinite().double())
    z, rho = torch.zeros(1, *a.shape).double(), torch.tensor([0.1]).double()
    assert a.solve(z, y.nan_to_num(0), rho).equal(a.solve(z, y.nan_to_num(1e6), rho))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Blur(np.zeros((3, 3))), "all zero"),
        (lambda: Blur([[1, np.nan]]), "NaN"),
        (lambda: Blur([[1, -1]]), "sums to zero"),
        (lambda: Blur(np.ones((3, 3, 3, 3))), "shape"),
        (lambda: Blur("kernel.png"), "array of numbers"),
        (lambda: Blur(np.ones((9, 3))), "larger than the image"),
        (lambda: Downsample(2, np.ones((17, 3))), "larger than the image"),
        (lambda: Blur(np.fft.ifftshift(kernels.make_gaussian_kernel(0.7))), "unshifted FFT"),
        (lambda: Blur([[1]], "reflect"), "border"),
        (lambda: Downsample(1.5), "an integer"),
        (lambda: Downsample(0), "an integer"),
        (lambda: Missing(np.eye(7)), "7×7"),
        (lambda: Missing(np.ones((8, 8))), "Every pixel of an image is missing"),
        (lambda: [Missing(np.eye(8)), Missing(np.eye(7))], "differ in size"),
        (lambda: [Linear(lambda x: x, (8, 8)), Blur(np.ones((3, 3)))], "Only the first"),
        (lambda: np.ones((3, 3)), "must be Blur"),
    ],
)
def test_imaging_operators_reject_invalid_input(build, message: str) -> None:
    with pytest.raises(InputError, match=message):
        build_map(build(), 8, 8)


def test_each_image_and_channel_has_its_own_kernel():
    rng = np.random.default_rng(0)
    x, kernels = rng.random((2, 3, 8, 9)), rng.random((2, 3, 3, 4))
    batch = torch.from_numpy(x)
    y = Blur(kernels, "periodic", per_channel=True).for_image(batch).forward(batch)
    for index in np.ndindex(2, 3):
        expected = ndimage.convolve(x[index], kernels[index] / kernels[index].sum(), mode="wrap")
        np.testing.assert_allclose(y[index], expected)
    with pytest.raises(InputError, match=r"of 3 channel\(s\); the data have 2 of 1"):
        Blur(kernels, per_channel=True).for_data(batch[:, :1])
    with pytest.raises(InputError, match=r"must be \(C, h, w\)"):
        Blur(kernels[0, 0], per_channel=True)
