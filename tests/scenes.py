"""Images and measurements for tests, built without firmflow's own operators."""

import numpy as np
import torch
from scipy import ndimage
from skimage import data


def load_cat_image(size=96):
    return data.chelsea()[70 : 70 + size, 130 : 130 + size].astype(float)


def load_cameraman_image(size=96):
    return data.camera()[100 : 100 + size, 190 : 190 + size].astype(float)


def add_noise(image, sigma, seed=0):
    return image + np.random.default_rng(seed).normal(0, sigma, image.shape)


def apply_blur(image, kernel, mode="reflect"):
    return ndimage.convolve(image, kernel.reshape(kernel.shape + (1,) * (image.ndim - 2)), mode=mode)


def to_uint8(image):
    return image.round().clip(0, 255).astype(np.uint8)


def compute_psnr(estimate, truth, peak=255):
    return 10 * np.log10(peak**2 / np.mean(np.abs(np.asarray(estimate) - truth) ** 2))


def sample_normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))
