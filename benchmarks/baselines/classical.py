"""scikit-image's deconvolution and inpainting methods, applied to each channel separately."""

from collections.abc import Callable

import numpy as np
from skimage import restoration

from benchmarks.baselines.baseline import Baseline
from benchmarks.tasks import PhotographCase


def _apply_per_channel(method: Callable[[np.ndarray], np.ndarray], image: np.ndarray) -> np.ndarray:
    return np.stack([method(channel) for channel in np.moveaxis(image, -1, 0)], -1)


def _run_wiener(case: PhotographCase, balance: float) -> np.ndarray:
    return _apply_per_channel(lambda y: restoration.wiener(y, case.kernel, balance, clip=False), case.y)


def _run_richardson_lucy(case: PhotographCase, iterations: float) -> np.ndarray:
    # The method assumes positive data and zero padding. Periodic padding keeps its ringing outside the image.
    margin = 2 * max(case.kernel.shape)
    wrapped = np.pad(case.y.clip(1e-3), [(margin, margin), (margin, margin), (0, 0)], mode="wrap")
    x = _apply_per_channel(lambda y: restoration.richardson_lucy(y, case.kernel, round(iterations)), wrapped)
    return x[margin:-margin, margin:-margin]


def _run_biharmonic(case: PhotographCase) -> np.ndarray:
    return restoration.inpaint_biharmonic(case.y, case.missing_mask, channel_axis=-1)


WIENER = Baseline("wiener", _run_wiener, 0.008)
RICHARDSON_LUCY = Baseline("richardson-lucy", _run_richardson_lucy, 16)
BIHARMONIC = Baseline("biharmonic", _run_biharmonic)
