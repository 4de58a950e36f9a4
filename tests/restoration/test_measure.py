"""`Result.measure`: flux, its variance and its inputs."""

import copy
import pickle
from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy import ndimage

import firmflow
from benchmarks.flux import BACKGROUND, SIGMA, apply_blur, make_spots
from firmflow.measurement.correlated_noise import apply_noise_adjoint, correlate_noise
from firmflow.operators.convolution import StridedConvolution
from firmflow.restoration.flux import windows
from firmflow.restoration.flux.estimator import RestoredImage, measure_convolved_regions
from firmflow.restoration.flux.regions import Regions

Z_90 = 1.6448536


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def labels():
    """Regions at a corner, in the interior, and in two separate parts."""
    labels = np.zeros((24, 32), int)
    labels[:3, :4], labels[8:16, 10:20], labels[20, 2], labels[1, 30] = 2, 5, 9, 9
    return labels


def sum_regions(image, labels):
    return ndimage.sum_labels(image, labels, np.unique(labels[labels > 0]))


def test_denoised_flux_is_the_sum_of_the_data(tiny_model, labels, rng):
    y = rng.normal(100, 5, labels.shape)
    table = firmflow.restore(y, noise=5, model=tiny_model).measure(labels)
    assert table.label.tolist() == [2, 5, 9] and table.area.tolist() == [12, 80, 2]
    assert table.flux == pytest.approx(sum_regions(y, labels))
    assert table.flux_std == pytest.approx(5 * np.sqrt(table.area))
    assert table.high - table.flux == pytest.approx(Z_90 * table.flux_std)
    assert table.flux - table.low == pytest.approx(Z_90 * table.flux_std)


def test_variance_follows_a_noise_map(tiny_model, labels, rng):
    std = rng.uniform(1, 9, labels.shape)
    table = firmflow.restore(rng.normal(100, std), noise=std, model=tiny_model).measure(labels)
    assert table.flux_std**2 == pytest.approx(sum_regions(std**2, labels))


def test_variance_follows_photon_counts(tiny_model, labels, rng):
    y = 10.0 + 2 * rng.poisson(np.where(labels == 5, 4000, 400))
    result = firmflow.restore(y, noise=firmflow.Photons(2, 3, 10), model=tiny_model)
    expected = sum_regions(2 * (result.mean - 10) + 9, labels)
    assert result.measure(labels).flux_std ** 2 == pytest.approx(expected)


@pytest.mark.parametrize("blur_std", [0, 1.6])
def test_faint_spots_keep_their_flux(blur_std, rng):
    image, labels, peaks = make_spots(6, rng)
    signal, operator = apply_blur(image, blur_std)
    noise = rng.normal(0, SIGMA, image.shape)
    # Opposite noise cancels the noise term of the estimate, and leaves its bias.
    tables = [
        firmflow.restore(signal + sign * noise, operator, noise=SIGMA).measure(labels) for sign in (1, -1)
    ]
    flux = np.mean([table.flux - BACKGROUND * table.area for table in tables], 0)
    truth = sum_regions(image - BACKGROUND, labels)
    for peak in np.unique(peaks):
        assert flux[peaks == peak].sum() == pytest.approx(truth[peaks == peak].sum(), rel=0.05)


def measure_with_flat_mean(y, kernel, labels, noise_std, valid_mask=None):
    """Return area, flux and variance for a mean that has missed every object."""
    y, zeros = torch.from_numpy(y).float()[None], torch.zeros(1, *y.shape)
    convolution = StridedConvolution(
        torch.from_numpy(kernel)[None], tuple(side // 2 for side in kernel.shape)
    )
    image = RestoredImage(y, zeros, zeros, torch.full_like(y, noise_std**2))
    return (
        measure_convolved_regions(convolution, valid_mask, Regions.from_label_image(labels), [image])[0]
        .numpy()
        .T
    )


@pytest.mark.parametrize("blur_std", [1, 1.3, 1.6, 2])
def test_point_source_is_recovered_without_the_prior(blur_std):
    image = np.zeros((41, 41))
    image[20, 20] = 1
    y, operator = apply_blur(image, blur_std)
    disc = (np.hypot(*np.indices(image.shape) - 20) <= 4).astype(int)
    _, flux, _ = measure_with_flat_mean(y, operator.convolution.kernel[0].numpy(), disc, 1)
    assert flux == pytest.approx([1], abs=0.05)


def test_intervals_under_blur_cover_90_percent(rng):
    image, labels, _ = make_spots(24, rng)
    signal, operator = apply_blur(image - BACKGROUND, 1.3)
    kernel = operator.convolution.kernel[0].numpy()
    _, flux, variance = measure_with_flat_mean(rng.normal(signal, SIGMA), kernel, labels, SIGMA)
    errors = flux - sum_regions(image - BACKGROUND, labels)
    assert 0.85 < np.mean(abs(errors) < Z_90 * np.sqrt(variance)) < 0.95


def test_estimated_noise_covers_bright_photon_spots(rng):
    image, labels, _ = make_spots(14, rng)
    counts = 4 + (image - BACKGROUND) / 5
    table = firmflow.restore(rng.poisson(counts).astype(np.float32)).measure(labels)
    truth = sum_regions(counts, labels)
    assert 0.85 < np.mean((table.low < truth) & (truth < table.high)) < 0.95


def test_large_region_is_split_without_changing_its_estimate(monkeypatch, rng):
    labels = (np.hypot(*np.indices((150, 170)) - 70) < 75).astype(int)
    y, operator = apply_blur(rng.uniform(0, 2, labels.shape), 1)
    arguments = y, operator.convolution.kernel[0].numpy(), labels, 1
    whole = measure_with_flat_mean(*arguments)
    monkeypatch.setattr(windows, "_MAX_CORE_VALUE_COUNT", 40**2)
    area, flux, variance = measure_with_flat_mean(*arguments)
    assert area == labels.sum()
    assert flux == pytest.approx(whole[1], rel=0.01) and variance == pytest.approx(whole[2], rel=0.03)


def test_missing_pixels_are_compensated():
    valid_mask = torch.arange(64).view(1, 8, 8) % 4 == 0
    y = np.where(valid_mask[0], 3.0, np.nan)
    estimates = measure_with_flat_mean(y, np.ones((1, 1)), np.ones((8, 8), int), 2, valid_mask)
    assert estimates[:, 0] == pytest.approx([64, 3 * 64, 16 * 4**2 * 2**2])


def test_downsampled_flux_is_on_the_output_grid(labels):
    result = firmflow.restore(np.full((12, 16), 7.0), firmflow.Downsample(2), noise=0.01)
    table = result.measure(labels)
    assert table.flux == pytest.approx(7 * table.area, rel=0.01)
    with pytest.raises(firmflow.InputError, match="factor of 2"):
        result.measure(labels[::2, ::2])


def test_general_operator_propagates_noise(tiny_model, labels, rng):
    x = rng.uniform(0, 100, labels.shape)
    operator = firmflow.Linear(lambda image: image.flip(-1) / 4, labels.shape)
    result = firmflow.restore(x[:, ::-1] / 4, operator, noise=1, model=tiny_model)
    table = result.measure(labels)
    assert table.flux == pytest.approx(sum_regions(x, labels), rel=0.01)
    assert table.flux_std == pytest.approx(4 * np.sqrt(table.area), rel=0.05)
    assert copy.deepcopy(result).measure(labels).tolist() == table.tolist()
    restored = pickle.loads(pickle.dumps(result))
    assert (restored.mean == result.mean).all()
    with pytest.raises(firmflow.InputError, match="pickled without its operator"):
        restored.measure(labels)


def test_complex_image_gives_its_magnitude(labels):
    x = np.where(labels == 5, 30, 10) * np.exp(1j)
    kspace = np.fft.fftshift(np.fft.fft2(np.fft.ifftshift(x), norm="ortho"))
    table = firmflow.restore(kspace, firmflow.Fourier(np.ones(x.shape, bool)), noise=0.1).measure(labels)
    assert table.flux == pytest.approx(sum_regions(abs(x), labels), rel=0.01)


def test_result_is_independent_of_the_input_and_survives_pickling(tiny_model, labels, rng):
    y = rng.normal(100, 5, labels.shape)
    result = firmflow.restore(y, firmflow.Blur(np.ones((3, 3))), model=tiny_model)
    expected = result.measure(labels).tolist()
    y[:] = 0
    assert pickle.loads(pickle.dumps(result)).measure(labels).tolist() == expected


def test_batch_has_rows_for_each_image_and_channel(tiny_model, labels, rng):
    y = torch.from_numpy(rng.normal(100, 5, (2, 3, *labels.shape)))
    result = firmflow.restore(y, noise=[5, 7], model=tiny_model)
    label_stack = np.stack([labels, 2**40 * (labels == 5)])
    for image_labels, row_count in (labels, 18), (label_stack, 12):
        table = result.measure(image_labels)
        masks = np.broadcast_to(image_labels, label_stack.shape)
        expected = [y[row.image, row.channel].numpy()[masks[row.image] == row.label].sum() for row in table]
        assert len(table) == row_count and table.flux == pytest.approx(expected)
        assert table.flux_std == pytest.approx((5 + 2 * table.image) * np.sqrt(table.area))


def test_saturated_region_is_flagged(tiny_model, labels, rng):
    y = rng.normal(100 + 150 * (labels == 5), 9).clip(0, 255).astype(np.uint8)
    table = firmflow.restore(y, noise=9, model=tiny_model).measure(labels)
    assert table.is_clipped.tolist() == [False, True, False]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda labels: labels[:-1], r"shape \(23, 32\).*\(24, 32\)"),
        (lambda labels: labels.T, "transposed"),
        (lambda labels: np.stack([labels] * 3, -1), "colour channels"),
        (lambda labels: labels / 2, "integers"),
        (lambda labels: labels - 1, "span -1"),
        (lambda labels: 0 * labels, "no region"),
        (lambda labels: "labels.tif", "array of integers"),
    ],
)
def test_invalid_labels_are_rejected(tiny_model, labels, change, message):
    result = firmflow.restore(labels, noise=1, model=tiny_model)
    with pytest.raises(firmflow.InputError, match=message):
        result.measure(change(labels))


def test_intensity_image_as_labels_is_rejected(rng):
    with pytest.raises(firmflow.InputError, match="not an intensity image"):
        measure_with_flat_mean(np.zeros((600, 600)), np.ones((1, 1)), rng.integers(5000, size=(600, 600)), 1)


def test_result_without_std_is_rejected(tiny_model, labels):
    result = replace(firmflow.restore(labels, noise=1, model=tiny_model), std=None)
    with pytest.raises(firmflow.InputError, match="needs `std`"):
        result.measure(labels)


def test_correlated_noise_has_the_predicted_variance():
    generator = torch.Generator().manual_seed(0)
    white_noise, weights = torch.randn(2, 20, 24, generator=generator, dtype=torch.float64)
    octave_std = torch.rand(4, 20, 24, generator=generator, dtype=torch.float64)
    expected = (weights * correlate_noise(white_noise, octave_std)).sum()
    assert (apply_noise_adjoint(weights, octave_std) * white_noise).sum() == pytest.approx(expected)
    assert torch.allclose(correlate_noise(white_noise, torch.full((4, 1, 1), 3.0)), 3 * white_noise)
