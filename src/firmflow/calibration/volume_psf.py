"""Check the axis order of a 3-D PSF, and crop it to the part that matters."""

import numpy as np

from firmflow.errors import InputError

# Cropping removes at most this fraction of the PSF's light along each axis, unless the size limit forces more.
_NEGLIGIBLE_FRACTION = 1e-3
# The central cube in which symmetry is measured has at most this radius.
_CORE_RADIUS = 6
# The relative change under a transposition of Y and X above which they cannot both be lateral axes, and the
# factor by which another pair of axes must be more symmetric.
_MIN_ASYMMETRY = 0.3
_MIN_ASYMMETRY_RATIO = 3.0


def validate_psf_axes(psf: np.ndarray) -> None:
    """Raise `InputError` if the optical axis, about which a microscope's PSF is nearly symmetric, is not the first."""
    peak = np.unravel_index(psf.argmax(), psf.shape)
    radius = min(
        _CORE_RADIUS, *(min(index, side - 1 - index) for index, side in zip(peak, psf.shape, strict=True))
    )
    core = psf[tuple(slice(index - radius, index + radius + 1) for index in peak)] - psf.min()
    # Averaging over reflections removes the effect of a subvoxel offset.
    for axis in range(3):
        core = core + np.flip(core, axis)
    asymmetries = [np.linalg.norm(core - core.swapaxes(*pair)) for pair in ((1, 2), (0, 2), (0, 1))]
    axis = int(np.argmin(asymmetries))
    if asymmetries[0] > max(_MIN_ASYMMETRY * np.linalg.norm(core), _MIN_ASYMMETRY_RATIO * asymmetries[axis]):
        raise InputError(
            f"The PSF's axes appear to be in the wrong order: it has shape {psf.shape}, and its optical axis is axis "
            f"{axis}. The PSF and the volume must both be (Z, Y, X). Reorder them with "
            f"numpy.moveaxis(array, {axis}, 0), or with Reslice in ImageJ."
        )


def crop_psf(psf: np.ndarray, max_radii: tuple[int, ...]) -> tuple[np.ndarray, float]:
    """Return the PSF cropped about its origin and scaled to sum to 1, and the fraction of its light that is lost."""
    region = []
    for axis, (side, max_radius) in enumerate(zip(psf.shape, max_radii, strict=True)):
        profile = np.abs(np.moveaxis(psf, axis, 0)).sum((1, 2))
        enclosed = np.bincount(np.abs(np.arange(side) - side // 2), profile).cumsum()
        radius = min(max_radius, int(np.searchsorted(enclosed, (1 - _NEGLIGIBLE_FRACTION) * enclosed[-1])))
        region.append(slice(side // 2 - radius, side // 2 + radius + 1))
    cropped = psf[tuple(region)]
    if (retained_fraction := cropped.sum() / psf.sum()) < 0.05:
        raise InputError(
            f"Only {100 * retained_fraction:.1f} % of the PSF's light lies in the central {cropped.shape} voxels "
            f"of its {psf.shape}. Centre it and subtract its background."
        )
    return cropped / cropped.sum(), float(1 - retained_fraction)
