"""Conversion of a kernel between pixel sizes."""

import math

import numpy as np


def resize_kernel(kernel: np.ndarray, factor: float) -> np.ndarray:
    """Resample about the centre with a triangle filter, whose width is the larger of the two pixel sizes."""

    def build_matrix(length: int) -> np.ndarray:
        radius = math.ceil((length // 2 + 1) * factor)
        offsets = np.arange(-radius, radius + 1)[:, None] - factor * (np.arange(length) - length // 2)
        return (1 - np.abs(offsets) / max(1, factor)).clip(0).astype(kernel.dtype)

    resized = build_matrix(kernel.shape[0]) @ kernel @ build_matrix(kernel.shape[1]).T
    return resized / resized.sum()
