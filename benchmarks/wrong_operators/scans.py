"""CT and MRI cases at 128², from the CT slices and the brain slices, scored inside the object.

Sinograms are simulated by scikit-image on a finer grid than the tomogram's. Back-projection is given the true
axis and the line integrals, and the better of the ramp and Hann filters.
"""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy import ndimage
from skimage.transform import iradon, radon, resize

import firmflow
from benchmarks.case import make_rng
from benchmarks.scan_tasks import measure_kspace
from benchmarks.tasks import list_files, read_image
from benchmarks.wrong_operators.case import SCORED_MASK, WrongOperatorCase

CASES_PER_KIND = 4
_SIDE = 128
_VIEW_COUNTS = 24, 40, 60, 90
# As fractions of the sinogram's peak.
_NOISE_STDS = 0.002, 0.005, 0.003, 0.01
_BINOMIAL = np.array([1, 2, 1]) / 4


class CtErrors(NamedTuple):
    """How a scan departs from `Radon`. Offsets and the beam hardening are fractions of the sinogram's peak."""

    axis_shift: float = 0
    constant_offset: float = 0
    detector_offset_std: float = 0
    bad_detector_count: int = 0
    open_beam_counts: float | None = None
    beam_hardening: float = 0
    view_offset_std: float = 0
    angle_error_std: float = 0
    object_width: float = 0.88
    angular_range: float = 180


_CT_ERRORS: dict[str, Callable[[np.random.Generator], CtErrors]] = {
    "ct-axis": lambda rng: CtErrors(axis_shift=rng.uniform(-5, 5)),
    "ct-offsets": lambda rng: CtErrors(
        constant_offset=rng.uniform(-0.05, 0.05), detector_offset_std=rng.uniform(0.005, 0.02)
    ),
    "ct-bad-detectors": lambda rng: CtErrors(bad_detector_count=int(rng.integers(2, 6))),
    "ct-raw": lambda rng: CtErrors(open_beam_counts=10 ** rng.uniform(3.5, 5), axis_shift=rng.uniform(-3, 3)),
    "ct-beam-hardening": lambda rng: CtErrors(beam_hardening=rng.uniform(0.05, 0.2)),
    "ct-unsteady": lambda rng: CtErrors(
        view_offset_std=rng.uniform(0.003, 0.015), angle_error_std=rng.uniform(0.1, 0.5)
    ),
    "ct-truncated": lambda rng: CtErrors(object_width=rng.uniform(1.2, 2)),
    "ct-limited-angles": lambda rng: CtErrors(angular_range=rng.uniform(100, 150)),
}
KINDS = (*_CT_ERRORS, "mri-echo", "mri-corner", "mri-coil-maps", "mri-ghost")


def generate_cases(data_directory: Path, kind: str) -> Iterator[WrongOperatorCase]:
    rng, is_ct = make_rng(kind), kind in _CT_ERRORS
    paths = (
        list_files(data_directory / "ct", "*.npy") if is_ct else list_files(data_directory / "mri" / "brain")
    )
    for index, path_index in enumerate(rng.permutation(len(paths))[:CASES_PER_KIND]):
        path = paths[path_index]
        if is_ct:
            yield simulate_ct_case(kind, path.stem, (np.load(path) + 1024.0).clip(0), index, rng)
        else:
            yield simulate_mri_case(
                kind, path.stem, resize(read_image(path, "L"), (_SIDE, _SIDE)), index, rng
            )


def simulate_ct_case(
    kind: str, name: str, scene: np.ndarray, index: int, rng: np.random.Generator
) -> WrongOperatorCase:
    errors, view_count = _CT_ERRORS[kind](rng), _VIEW_COUNTS[index]
    fine_scene = _make_fine_scene(scene, errors.object_width)
    start = len(fine_scene) // 2 - _SIDE
    smoothed = ndimage.convolve(fine_scene, np.outer(_BINOMIAL, _BINOMIAL))
    truth = smoothed[start : start + 2 * _SIDE : 2, start : start + 2 * _SIDE : 2]
    angles = np.arange(view_count) * errors.angular_range / view_count
    true_angles = angles + rng.normal(0, errors.angle_error_std, view_count)
    sinogram = _project_scene(fine_scene, true_angles, errors.axis_shift)
    if errors.open_beam_counts is None:
        y = sinogram = _add_errors(sinogram, errors, _NOISE_STDS[index], rng)
    else:
        attenuation = 2.5 / sinogram.max()
        counts = rng.poisson(errors.open_beam_counts * np.exp(-attenuation * sinogram))
        y, truth, sinogram = counts.T, attenuation * truth, np.log(errors.open_beam_counts / counts)
    centred = ndimage.shift(sinogram, (-errors.axis_shift, 0), mode="nearest")
    is_object = ndimage.binary_fill_holes(truth > 0.1 * truth.mean())
    is_scored = is_object & (np.hypot(*np.indices(truth.shape) - _SIDE // 2) < _SIDE // 2)
    back_projections = (iradon(centred, angles, filter_name=window) for window in ("ramp", "hann"))
    return WrongOperatorCase(
        kind=kind,
        name=name,
        y=y,
        operator=firmflow.Radon(angles, _SIDE),
        trivial_answer=min(back_projections, key=lambda x: np.square(x - truth)[is_scored].sum()),
        truth=truth,
        peak=float(truth.max()),
        region_masks={SCORED_MASK: is_scored},
    )


def _make_fine_scene(scene: np.ndarray, object_width: float) -> np.ndarray:
    """The scene's inscribed disc at twice the resolution, `object_width` detectors wide."""
    radius = round(object_width * _SIDE)
    is_inside = np.hypot(*np.indices((2 * radius, 2 * radius)) - radius) < radius
    return np.pad(resize(scene, is_inside.shape) * is_inside, max(0, _SIDE - radius))


def _project_scene(fine_scene: np.ndarray, angles: np.ndarray, axis_shift: float) -> np.ndarray:
    fine_views = ndimage.convolve1d(radon(fine_scene, angles), _BINOMIAL, 0) / 2
    positions = 2 * (np.arange(_SIDE) - _SIDE // 2 - axis_shift) + len(fine_views) // 2
    return np.stack([ndimage.map_coordinates(view, [positions]) for view in fine_views.T], 1)


def _add_errors(
    sinogram: np.ndarray, errors: CtErrors, noise_std: float, rng: np.random.Generator
) -> np.ndarray:
    peak = sinogram.max()
    # A scanner is calibrated so that beam hardening leaves the mean attenuation correct.
    hardened = sinogram * (1 - errors.beam_hardening * sinogram / peak)
    y = hardened * sinogram.sum() / hardened.sum() + peak * (
        rng.normal(errors.constant_offset, noise_std, sinogram.shape)
        + rng.normal(0, errors.detector_offset_std, (_SIDE, 1))
        + rng.normal(0, errors.view_offset_std, sinogram.shape[1])
    )
    for index, detector in enumerate(rng.choice(_SIDE, errors.bad_detector_count, replace=False)):
        y[detector] = (0, y[detector] * rng.uniform(1.2, 1.5), peak)[index % 3]
    return y


def simulate_mri_case(
    kind: str, name: str, magnitude: np.ndarray, index: int, rng: np.random.Generator
) -> WrongOperatorCase:
    offsets = np.arange(_SIDE) - _SIDE // 2
    measured_rows = (np.abs(offsets) < 8) | (rng.random(_SIDE) < 0.25 + 0.1 * index)
    mask = np.tile(measured_rows[:, None], _SIDE)
    exact = measure_kspace(name, magnitude, mask, phase_std=0.3)
    y, operator, zero_filled = exact.y, exact.operator, _invert_kspace(exact.y)
    if kind in ("mri-echo", "mri-corner"):
        shifts = rng.integers(3, 14, 2) * (index % 2, 1) if kind == "mri-echo" else (_SIDE // 2,) * 2
        y, operator = np.roll(y, shifts, (0, 1)), firmflow.Fourier(np.roll(mask, shifts, (0, 1)))
    elif kind == "mri-ghost":
        # Small movements give each row a phase error.
        y = y * np.exp(1j * rng.normal(0, rng.uniform(0.02, 0.08), (_SIDE, 1)))
        zero_filled = _invert_kspace(y)
    else:
        # The subject has moved by up to three pixels since the coil maps were measured.
        true_maps, maps = (_make_coil_maps(offsets + shift) for shift in (0, rng.uniform(1, 3)))
        kspace = np.fft.fft2(np.fft.ifftshift(true_maps * exact.truth, (1, 2)), norm="ortho")
        y = mask * (np.fft.fftshift(kspace, (1, 2)) + rng.normal(0, exact.noise, (*maps.shape, 2)) @ [1, 1j])
        operator, zero_filled = firmflow.Fourier(mask, maps), (_invert_kspace(y) * maps.conj()).sum(0)
    return WrongOperatorCase(
        kind=kind,
        name=name,
        y=y,
        operator=operator,
        trivial_answer=zero_filled,
        truth=exact.truth,
        peak=exact.peak,
        region_masks={SCORED_MASK: ndimage.binary_fill_holes(magnitude > 0.05 * exact.peak)},
    )


def _invert_kspace(kspace: np.ndarray) -> np.ndarray:
    return np.fft.fftshift(np.fft.ifft2(np.fft.ifftshift(kspace, (-2, -1)), norm="ortho"), (-2, -1))


def _make_coil_maps(offsets: np.ndarray) -> np.ndarray:
    """Four coils around the head, whose squared magnitudes sum to 1."""
    positions = (offsets[:, None] + 1j * offsets) / _SIDE
    distances = np.abs(positions - 0.6 * 1j ** np.arange(4)[:, None, None])
    maps = np.exp(-3 * distances**2 + 2j * distances)
    return maps / np.linalg.norm(maps, axis=0)
