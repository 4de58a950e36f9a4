"""Prepare a PSF from a file: subtract its pedestal, centre it, and resample it to the image's pixel size.

`Blur` has a documented origin and no pixel size, so only the jobs, which read the files, apply the last two.
"""

import math

import numpy as np

from firmflow.calibration.pedestal import subtract_pedestal
from firmflow.errors import InputError
from firmflow.operators.kernels import compute_centroid, crop_zero_margins

_LANCZOS_RADIUS = 4
# An even-sized PSF that is symmetric about the middle of its array is 0.5 pixels from the origin.
_MAX_CENTRED_OFFSET = 0.55
# Entries below this fraction of the peak do not affect the centre.
_CORE_THRESHOLD = 0.2
# A spot is nearly unchanged by a rotation through 180°, has its maximum near its centre, and is not elongated.
_MIN_SYMMETRY = 0.9
_MAX_AXIS_RATIO = 2.0
# The distance from the core's centroid to the whole kernel's, relative to the core's width. A tail raises it.
_MAX_SKEW = 0.15
_PIXEL_SIZE_TOLERANCE = 0.02
_MAX_PIXEL_SIZE_RATIO = 32
_MAX_RESAMPLED_SIDE = 4096


def calibrate_psf(
    kernels: np.ndarray, pixel_size_ratio: tuple[float, ...] = (1, 1)
) -> tuple[np.ndarray, tuple[str, ...]]:
    """Return the corrected 2-D or 3-D `kernels`, (N, …), and one notice for each correction.

    All are shifted equally, which preserves the chromatic shift between channels.

    Arguments:
        pixel_size_ratio: The size of the PSF's pixels along each axis, in those of the restored image.
    """
    notices = []
    if correction := subtract_pedestal(kernels):
        kernels, notice = correction
        notices.append(notice)
    if not (kernels.reshape(len(kernels), -1).sum(1) > 0).all():
        return kernels, tuple(notices)
    offset = _find_spot_offset(kernels)
    if offset.any():
        axis_names = ("planes", "rows", "columns")[-len(offset) :]
        *first, last = (f"{value:+.1f} {name}" for value, name in zip(offset, axis_names, strict=True))
        notices.append(
            f"The PSF's centre is {', '.join(first)} and {last} from the middle of its file, so it was centred."
        )
    ratio = np.array(pixel_size_ratio, float)
    if np.abs(ratio - 1).max() > _PIXEL_SIZE_TOLERANCE:
        ratio_texts = [f"{value:.3g}" for value in ratio]
        ratio_text = " × ".join(ratio_texts if len(set(ratio_texts)) > 1 else ratio_texts[:1])
        element = "voxel" if len(ratio) == 3 else "pixel"
        description = f"The PSF's {element} size is {ratio_text} times the restored image's"
        if (
            np.maximum(ratio, 1 / ratio).max() > _MAX_PIXEL_SIZE_RATIO
            or (ratio * kernels.shape[1:]).max() > _MAX_RESAMPLED_SIDE
            or (ratio * kernels.shape[1:]).prod() > 4 * _MAX_RESAMPLED_SIDE**2
        ):
            raise InputError(f"{description}, which is implausible. Correct the {element} size in the files.")
        notices.append(f"{description}, so it was resampled.")
    elif offset.any():
        ratio = np.ones_like(ratio)
    else:
        return kernels, tuple(notices)
    return _resample_kernels(kernels, offset, ratio), tuple(notices)


def _find_spot_offset(kernels: np.ndarray) -> np.ndarray:
    """The rows and columns from the origin to the mean centre; zero unless each kernel is an off-centre spot.

    The position of any other kernel, such as a camera shake's trajectory, is part of its definition.
    """
    cores = [(kernel - _CORE_THRESHOLD * kernel.max()).clip(0) for kernel in kernels]
    offset = np.mean(list(map(compute_centroid, cores)), 0) - np.array(kernels.shape[1:]) // 2
    is_off_centre = np.abs(offset).max() > _MAX_CENTRED_OFFSET and all(
        map(_is_spot, kernels, cores, strict=True)
    )
    return offset if is_off_centre else np.zeros_like(offset)


def _is_spot(kernel: np.ndarray, core: np.ndarray) -> bool:
    if kernel.ndim == 3:
        # A 3-D PSF is always a spot, but aberrations skew its core, so one that peaks at its origin stays there.
        return bool(kernel[tuple(side // 2 for side in kernel.shape)] < kernel.max())
    centre = compute_centroid(core)
    offsets = np.indices(core.shape).reshape(2, -1) - centre[:, None]
    # Each pixel has a variance of 1/12.
    variances = np.linalg.eigvalsh(offsets * core.ravel() @ offsets.T / core.sum()) + 1 / 12
    (centred,) = _resample_kernels(kernel[None], centre - np.array(kernel.shape) // 2, np.ones(2))
    skew = np.abs(compute_centroid(kernel) - centre).max()
    return bool(
        skew < _MAX_SKEW * math.sqrt(1 + variances[1])
        and variances[1] < _MAX_AXIS_RATIO**2 * variances[0]
        and (centred * centred[::-1, ::-1]).sum() > _MIN_SYMMETRY * np.square(centred).sum()
        and centred[len(centred) // 2, len(centred.T) // 2] > centred.max() / 2
    )


def _resample_kernels(kernels: np.ndarray, offset: np.ndarray, ratio: np.ndarray) -> np.ndarray:
    """Odd-sized kernels whose origin is the point at `offset` from the old one, with pixels 1/`ratio` as large.

    The Lanczos filter keeps the transfer function below the Nyquist frequency of the coarser grid.
    """
    resampled, axes = kernels, tuple(range(1, kernels.ndim))
    for matrix in map(_make_resampling_matrix, kernels.shape[1:], offset, ratio, strict=True):
        resampled = np.tensordot(resampled, matrix, (1, 1))
    resampled[np.abs(resampled) < 1e-6 * resampled.max(axes, keepdims=True)] = 0
    return crop_zero_margins(resampled / resampled.sum(axes, keepdims=True))


def _make_resampling_matrix(side: int, offset: float, ratio: float) -> np.ndarray:
    positions = (np.arange(side) - side // 2 - offset) * ratio
    radius = math.ceil(np.abs(positions).max())
    distance = (np.arange(-radius, radius + 1)[:, None] - positions) / max(1, ratio)
    return np.sinc(distance) * np.sinc(distance / _LANCZOS_RADIUS) * (np.abs(distance) < _LANCZOS_RADIUS)
