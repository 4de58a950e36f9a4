"""A user-defined local operator that implements `Tileable` and does not preserve constants."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from skimage import data

from firmflow import restore
from firmflow.operators.base import LinearMap, Operator
from tests.scenes import add_noise, compute_psnr

SCENE = data.camera()[100:164].astype(float)
NOISE_STD = 2


class BinningMap(LinearMap):
    """The mean of each block of `scale_factor`² pixels, times that block's gain."""

    is_local = True
    data_domain = "image"

    def __init__(self, gain, scale_factor):
        self.like = self.gain = gain
        self.halo = self.scale_factor = scale_factor
        self.data_shape = (1, *gain.shape)
        self.shape = (1, *(scale_factor * size for size in gain.shape))

    def forward(self, x):
        return self.gain * F.avg_pool2d(x, self.scale_factor)

    def adjoint(self, y):
        return F.interpolate(self.gain * y, scale_factor=self.scale_factor) / self.scale_factor**2

    def crop_to_region(self, region, like):
        return BinningMap(self.gain[region].to(like), self.scale_factor)


class Binning(Operator):
    def __init__(self, scale_factor):
        height, width = (size // scale_factor for size in SCENE.shape)
        self.gain, self.scale_factor = torch.linspace(0.5, 0.9, width).expand(height, -1), scale_factor

    def for_data(self, y):
        return BinningMap(self.gain.to(y), self.scale_factor)

    for_image = for_data

    def simulate_data(self, image):
        x = torch.from_numpy(image)[None, None]
        return add_noise(self.for_image(x).forward(x)[0, 0].numpy(), NOISE_STD)


def restore_tiled(y, operator):
    fractions = []
    result = restore(y, operator, noise=NOISE_STD, tile=64, progress=fractions.append)
    assert len(fractions) >= 3
    return result


@pytest.mark.parametrize(("scale_factor", "has_nan"), [(1, False), (2, False), (1, True)])
def test_tiled_result_matches_untiled(scale_factor, has_nan):
    operator = Binning(scale_factor)
    y = operator.simulate_data(SCENE)
    if has_nan:
        y[::7, ::11] = np.nan
    tiled, untiled = restore_tiled(y, operator), restore(y, operator, noise=NOISE_STD)
    assert compute_psnr(tiled.mean, SCENE) == pytest.approx(compute_psnr(untiled.mean, SCENE), abs=0.1)
    assert compute_psnr(tiled.mean, untiled.mean) > compute_psnr(untiled.mean, SCENE) + 15
    assert tiled.misfit == pytest.approx(untiled.misfit, rel=0.05)


def test_offset_is_subtracted_through_operator():
    operator = Binning(1)
    reference, shifted = (
        restore_tiled(operator.simulate_data(SCENE + offset), operator) for offset in (0, 5000)
    )
    assert compute_psnr(reference.mean, SCENE) > 38
    assert compute_psnr(shifted.mean - 5000, reference.mean) > 55
