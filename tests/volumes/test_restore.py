"""`restore` on volumes."""

import pickle
from itertools import islice

import numpy as np
import pytest
import torch
from scipy import ndimage

import firmflow
from benchmarks.volumes import make_richardson_lucy
from firmflow import Blur, InputError, Stack, restore
from firmflow.blind.photons import CellStatistics
from firmflow.models.volume import estimator
from firmflow.operators.volume import compute_grid_size
from firmflow.restoration.volume.tiling import MAX_GRID_VOXELS, split_volume
from tests.volumes.specimens import (
    NOISE,
    add_photon_noise,
    compute_gain,
    make_helices,
    make_psf,
    simulate_volume,
)

PSF = make_psf()
Y, TRUTH = simulate_volume(PSF)


@pytest.fixture(scope="module")
def default_result():
    return restore(Y, Blur(PSF))


@pytest.fixture(scope="module", params=[None, NOISE], ids=["estimated", "specified"])
def scored_result(request):
    """The result, the truth, and the gain in dB over the best Richardson–Lucy iterate."""
    y, truth = simulate_volume(PSF, (20, 40, 40))
    result = restore(y, Blur(PSF), noise=request.param)
    iterates = islice(make_richardson_lucy(y - NOISE.offset, PSF, 4.5, accelerate=True), 40)
    return result, truth, min(compute_gain(result.mean, x + NOISE.offset, truth) for x in iterates)


def test_beats_best_richardson_lucy_iterate_and_covers_truth(scored_result):
    result, truth, gain = scored_result
    assert gain > 0
    assert np.mean(np.abs(result.mean - truth) < 1.645 * result.std) > 0.85
    assert result.misfit < 1.6 and not result.diagnostics and not result.notices


@pytest.mark.xfail(strict=True, reason="The bundled weights gain 0.3 to 0.7 dB on dense helices.")
def test_gain_over_richardson_lucy_exceeds_1_db(scored_result):
    assert scored_result[2] > 1


@pytest.mark.xfail(strict=True, reason="The bundled weights cover 96 to 97 % of dense helices.")
def test_intervals_cover_less_than_95_percent(scored_result):
    result, truth, _ = scored_result
    assert np.mean(np.abs(result.mean - truth) < 1.645 * result.std) < 0.95


def test_stack_denoising_uses_neighbouring_planes():
    photons = 10 * ndimage.gaussian_filter(make_helices((12, 32, 32)), (2, 1, 1))
    y, truth = add_photon_noise(photons), NOISE.gain * photons + NOISE.offset
    planes = restore(torch.from_numpy(y.astype(np.float32))[:, None]).mean[:, 0].numpy()
    assert compute_gain(restore(y, Stack()).mean, planes, truth) > 1


@pytest.mark.parametrize(("gain", "read", "offset"), [(2, 3, 100), (0.3, 0, 0), (40, 20, 500)])
def test_photon_fit_gives_true_variance(gain, read, offset):
    rng = np.random.default_rng(0)
    photons = 100 * ndimage.gaussian_filter(make_helices((24, 64, 64)), 1.5) * np.linspace(0.1, 2, 64)
    y = gain * rng.poisson(photons) + rng.normal(offset, read, photons.shape)
    fitted = CellStatistics.from_volume(torch.from_numpy(y)).fit_photons()
    levels = torch.tensor([5.0, 40.0]) * gain + offset
    expected = firmflow.Photons(gain, read, offset).compute_variance(levels)
    np.testing.assert_allclose(fitted.compute_variance(levels), expected, rtol=0.1)


@pytest.mark.parametrize("gain", [1e-30, 1e30])
def test_result_is_equivariant_to_scale(default_result, gain):
    result = restore(Y * gain, Blur(PSF))
    np.testing.assert_allclose(result.mean / gain, default_result.mean, atol=0.05)
    np.testing.assert_allclose(result.std / gain, default_result.std, rtol=0.01)


def test_leading_axes_are_independent_volumes(default_result):
    fractions = []
    result = restore(torch.from_numpy(np.stack([Y, 3 * Y])), Blur(PSF), progress=fractions.append)
    np.testing.assert_array_equal(result.mean[0], default_result.mean)
    np.testing.assert_allclose(result.noise, [default_result.noise, 3 * default_result.noise], rtol=1e-4)
    assert fractions == [0.5, 1] and result.samples.shape == (0, 2, *Y.shape)


def test_constant_noise_map_equals_noise_level():
    from_map, from_level = (restore(Y, Blur(PSF), noise=noise) for noise in (np.full(Y.shape, 9.0), 9))
    np.testing.assert_allclose(from_map.mean, from_level.mean, atol=0.01)
    assert from_level.noise == pytest.approx(9, rel=0.01)


@pytest.mark.parametrize("operator", [Blur(PSF), Stack()])
@pytest.mark.parametrize("value", [0, -7.5, 60000])
def test_constant_volume_is_unchanged(operator, value):
    result = restore(np.full((5, 7, 9), value, np.float32), operator)
    np.testing.assert_allclose(result.mean, value, atol=0.01)
    assert np.isfinite(result.std).all()


def test_slabs_change_no_result(default_result, monkeypatch):
    monkeypatch.setattr(estimator, "_SLAB_VOXELS", 1)
    np.testing.assert_allclose(restore(Y, Blur(PSF)).mean, default_result.mean, atol=0.01)


@pytest.mark.parametrize("size", [(90, 16, 16), (8, 90, 16), (8, 16, 90)])
def test_tiles_match_whole_volume(size):
    y, truth = simulate_volume(PSF, size)
    assert len(split_volume(size, PSF.shape, 64)) == 2
    whole, tiled = (restore(y, Blur(PSF), tile=tile).mean for tile in (1152, 64))
    assert (
        np.std(tiled - whole) < 0.25 * np.std(whole - truth) and abs(compute_gain(tiled, whole, truth)) < 0.1
    )


@pytest.mark.parametrize("size", [(64, 2048, 2048), (700, 700, 700), (4, 9000, 9000), (100000, 16, 16)])
def test_tiles_fit_memory_budget_and_weights_sum_to_one(size):
    tiles = split_volume(size, (65, 97, 97), 1152)
    shapes = {tuple(map(len, tile.axis_weights)) for tile in tiles}
    assert max(np.prod(compute_grid_size(shape, (65, 97, 97))) for shape in shapes) <= MAX_GRID_VOXELS
    for axis, side in enumerate(size):
        total = torch.zeros(side)
        for span, weights in {tile.region[axis]: tile.axis_weights[axis] for tile in tiles}.items():
            total[span] += weights
        np.testing.assert_allclose(total, 1, atol=1e-6)


def test_psf_pedestal_is_subtracted():
    psf = np.pad(PSF, 4)
    result = restore(Y, Blur(psf + 0.05 * psf.max()))
    assert "background of 5 %" in result.notices[0]
    np.testing.assert_allclose(result.mean, restore(Y, Blur(psf)).mean, atol=2)


def test_psf_with_smaller_voxels_gives_notice():
    y, _ = simulate_volume(PSF, photons=2000)
    result = restore(y, Blur(make_psf(5.4, 3.6, 12)))
    assert isinstance(result.diagnostics[0], firmflow.HighMisfit) and "voxel size" in result.notices[0]


@pytest.mark.parametrize("axis", [1, 2])
def test_psf_with_wrong_axis_order_is_rejected(axis):
    with pytest.raises(InputError, match=f"optical axis is axis {axis}"):
        restore(Y, Blur(np.moveaxis(make_psf(3, 1.2), 0, axis)))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: restore(Y[0], Blur(PSF)), r"must be a volume \(Z, Y, X\)"),
        (lambda: restore(Y[..., :3], Blur(PSF[..., 4:7])), "per_channel"),
        (lambda: Blur(np.fft.ifftshift(PSF)), "fftshift"),
        (lambda: Blur(0 * PSF), "all zero"),
        (lambda: Blur(PSF, "wrap"), "border"),
        (lambda: restore(Y[0], [Blur(PSF), firmflow.Missing(Y[0] < 0)]), "only operator"),
        (lambda: restore(Y, Blur(PSF), samples=2), "`samples` must be 0"),
        (lambda: restore(np.where(Y > 200, np.nan, Y), Blur(PSF)), "NaN"),
        (lambda: restore(Y, Blur(PSF), noise=np.ones((3, 5))), r"shape \(3, 5\)"),
        (lambda: restore(Y, Blur(PSF), noise=-np.ones(Y.shape)), "at least 0"),
        (lambda: restore(np.broadcast_to(np.uint8(0), (500, 1000, 1000)), Blur(PSF)), "limit"),
    ],
)
def test_invalid_input_is_rejected(call, message):
    with pytest.raises(InputError, match=message):
        call()


def test_image_model_is_rejected(tiny_model):
    with pytest.raises(InputError, match="2-D images"):
        restore(Y, Blur(PSF), model=tiny_model)


def test_blurs_can_be_pickled():
    image_blur, volume_blur = pickle.loads(pickle.dumps([Blur(PSF[5]), Blur(PSF)]))
    assert image_blur.kernel_shape == (11, 11)
    np.testing.assert_allclose(volume_blur.psf, PSF)
