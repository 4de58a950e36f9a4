"""CT scans for tests, simulated by scikit-image."""

from functools import cache

import numpy as np
from scipy import ndimage
from skimage import data, transform

from tests.scenes import add_noise

SIDE = 64
ANGLES = np.arange(40) * 4.5
NOISE_STD = 0.1


@cache
def make_phantom(side=SIDE):
    """The Shepp–Logan phantom, reduced so that it stays within the detector if the axis is displaced."""
    return np.pad(transform.resize(data.shepp_logan_phantom(), (side * 7 // 8,) * 2), side // 16)


def make_sinogram(angles=ANGLES, seed=0):
    return add_noise(transform.radon(make_phantom(), angles), NOISE_STD, seed)


def measure_displaced_scan(shift_in_halves, angles=ANGLES):
    """An image, and its sinogram with the axis moved by this many half detectors, from a grid twice as fine."""
    fine_image, binomial = make_phantom(2 * SIDE), np.array([1, 2, 1]) / 4
    fine_sinogram = ndimage.convolve1d(transform.radon(fine_image, angles), binomial / 2, 0)
    image = ndimage.convolve(fine_image, np.outer(binomial, binomial))[::2, ::2]
    return image, add_noise(np.roll(fine_sinogram, shift_in_halves, 0)[::2], NOISE_STD)
