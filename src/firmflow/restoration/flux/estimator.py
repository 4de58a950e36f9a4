"""The flux wᵀx of a region w, from the posterior mean m and the residual:

    F = wᵀm + α·gᵀ(y − Am),    F − wᵀx = α·gᵀη + dᵀ(m − x),    d = w − α·Aᵀg

g = (AVAᵀ + ρI)⁻¹AVw minimises ‖w − Aᵀg‖² under pixel weights V, plus ρ‖g‖². α makes Vd sum to zero, which
compensates for ρ and for missing pixels.

The prior's bias enters only through d, the part of w that A does not measure. The variance is that of α·gᵀη, plus
that of the last term by the posterior's std. These hold for any g, so g needs neither an exact solve nor all of y.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from firmflow.errors import InputError
from firmflow.measurement.correlated_noise import apply_noise_adjoint
from firmflow.measurement.noise import Photons
from firmflow.measurement.noise_bands import CELL_SIZE
from firmflow.numerics.broadcast import expand_for_broadcast
from firmflow.operators import cg
from firmflow.operators.base import LinearMap, Shape
from firmflow.operators.convolution import ConvolutionMap, StridedConvolution
from firmflow.restoration.flux.regions import Regions
from firmflow.restoration.flux.windows import BATCH_VALUE_COUNT, Grids, WindowBatch, plan_windows

# ρ over the mean eigenvalue of AAᵀ. A smaller value gives less bias and wider intervals.
_CONVOLUTION_RHO = 0.3
_GENERAL_RHO = 0.03
_SOLVE_TOLERANCE = 0.01
_INTERIOR_EMPHASIS = 100
_DEPTH_EXPONENT = 8
# Bounds α for a region whose pixels are nearly all missing.
_MAX_ALPHA = 10.0
# The wavelength, in pixels, above which the spectrum of the posterior's error is flat.
_CORRELATION_LENGTH = 16
# How far g extends past a region, in root mean square radii of the squared kernel.
_REACH = 6
# Gives correlated noise a window that resolves its octaves.
_MIN_MARGIN = 4
_MAX_SOLVED_VALUE_COUNT = 2**30
_MAX_WINDOW_OVERLAP = 200


@dataclass(frozen=True, eq=False)
class RestoredImage:
    """Data and their restoration, without a batch axis.

    Attributes:
        mean, std: (C, *size).
        noise_variance: Of independent noise, with y's shape.
        photons: Further independent noise.
        octave_std: Of further, correlated noise, for each cell of a 2-D y, (octaves, h, w).
        noise_floor: A second estimate of all the noise, which applies where it gives a region more variance.
    """

    y: Tensor
    mean: Tensor
    std: Tensor
    noise_variance: Tensor
    photons: Photons | None = None
    octave_std: Tensor | None = None
    noise_floor: Photons | None = None


class _Weights(NamedTuple):
    """w, α·g and the scaled d for a batch of regions, each zero outside its window's core."""

    region: Tensor
    data: Tensor
    unmeasured: Tensor


def measure_convolved_regions(
    convolution: StridedConvolution,
    valid_mask: Tensor | None,
    regions: Regions,
    images: Sequence[RestoredImage],
) -> Tensor:
    """Return each region's area, F and its variance, (len(`images`), R, 3).

    Arguments:
        valid_mask: True where y is measured, (1, *y's size); None if all of it is.
        images: Single-channel images with any number of axes. They share their solves.
    """
    data_size, factor, like = images[0].y.shape[1:], convolution.factor, images[0].mean
    convolution = replace(convolution, kernel=convolution.kernel.to(like), periodic=False)
    central_convolution, radii = _crop_to_reach(convolution)
    margins = [max(_MIN_MARGIN, math.ceil(radius / factor)) for radius in radii]
    boxes = (regions.boxes + np.array([0, factor - 1])) // factor
    _validate_cost(len(boxes), int(np.diff(boxes)[..., 0].prod(1, dtype=float).sum()), math.prod(data_size))
    rho = _CONVOLUTION_RHO * convolution.kernel.square().sum()
    sums = torch.zeros(len(images), len(boxes), 3, dtype=torch.float64)
    for windows in plan_windows(boxes, data_size, margins):
        y_grids = Grids(windows.starts, windows.size)
        window_mask = None if valid_mask is None else y_grids.gather_values(valid_mask)
        window_map, x_grids, region, emphasis = _build_window_problem(
            central_convolution, windows, window_mask, regions
        )
        data_weights = _solve_data_weights(window_map, region, rho, emphasis)
        if central_convolution is not convolution:
            window_map, x_grids, region, emphasis = _build_window_problem(
                convolution, windows, window_mask, regions
            )
        measured = window_map.adjoint(data_weights)
        total = _sum_values(emphasis * region).clamp_min(1)
        alpha = total / _sum_values(emphasis * measured).maximum(total / _MAX_ALPHA)
        alpha = expand_for_broadcast(alpha, region).to(like)
        x_core = x_grids.compute_box_mask(factor * windows.cores)
        weights = _Weights(
            region * x_core,
            alpha * data_weights * y_grids.compute_box_mask(windows.cores),
            _scale_by_correlation((region - alpha * measured) * x_core),
        )
        areas = _sum_values(weights.region)
        for image, image_sums in zip(images, sums, strict=True):
            estimates = _estimate_fluxes(window_map, weights, image, x_grids, y_grids.gather_values)
            image_sums.index_add_(0, windows.region_indices, torch.stack([areas, *estimates], 1))
    return sums


def measure_mapped_regions(linear_map: LinearMap, regions: Regions, image: RestoredImage) -> Tensor:
    """Return (C, R, 3) for any operator, by one solve on the whole image for each region and channel, with α = 1.

    A complex image has one channel: its component along the mean's phase, which for the mean is its magnitude.
    """
    like, value_count, region_count = linear_map.like, math.prod(linear_map.shape), len(regions.keys)
    _validate_cost(region_count, region_count * value_count, value_count)
    x_grids = Grids(torch.tensor([[-span.start for span in linear_map.output_region]]), linear_map.shape[1:])
    if linear_map.is_complex:
        directions = torch.nn.functional.normalize(x_grids.gather_values(image.mean), eps=1e-30).to(like)
    else:
        directions = torch.eye(linear_map.shape[0])[..., None, None].to(like)
    rho = _GENERAL_RHO * linear_map.spectrum.gain.square()
    # The posterior's errors lie in the directions that A does not measure.
    probe = torch.randn(1, *linear_map.shape, generator=torch.Generator().manual_seed(0)).to(like)
    unmeasured_probe = probe - linear_map.adjoint(_solve_data_weights(linear_map, probe, rho))
    sums = []
    for direction in directions:
        for indices in torch.arange(region_count).split(max(1, BATCH_VALUE_COUNT // value_count)):
            masks = regions.compute_masks(indices, x_grids)
            region = masks.to(like) * direction
            data_weights = _solve_data_weights(linear_map, region, rho)
            measured = linear_map.adjoint(data_weights)
            weights = _Weights(
                region, data_weights, _scale_by_correlation(region - measured, unmeasured_probe)
            )
            estimates = _estimate_fluxes(linear_map, weights, image, x_grids, lambda values: values[None])
            sums.append(torch.stack([_sum_values(masks), *estimates], 1))
    return torch.cat(sums).unflatten(0, (len(directions), -1))


def _validate_cost(region_count: int, solved_value_count: int, image_value_count: int) -> None:
    if solved_value_count > max(_MAX_SOLVED_VALUE_COUNT, _MAX_WINDOW_OVERLAP * image_value_count):
        raise InputError(
            f"The {region_count:,} regions need solves on {solved_value_count:,} values in total, and the limit is "
            f"{_MAX_SOLVED_VALUE_COUNT:,} or {_MAX_WINDOW_OVERLAP} times the image's. Check that the labels are "
            "a segmentation and not an intensity image, or measure fewer regions at a time."
        )


def _crop_to_reach(convolution: StridedConvolution) -> tuple[StridedConvolution, list[int]]:
    """Return the centre of the kernel, which suffices to find g, and how far g extends on each axis of x.

    A widefield PSF has most of its volume in a faint haze.
    """
    kernel = convolution.kernel[0]
    power, radii = kernel.square() / kernel.square().sum(), []
    for axis, origin in enumerate(convolution.origin):
        squared_distances = (torch.arange(kernel.shape[axis]) - origin).to(power).square()
        radii.append(math.ceil(_REACH * (power.movedim(axis, -1) @ squared_distances).sum().sqrt()))
    spans = [
        slice(max(0, origin - radius), origin + radius + 1)
        for origin, radius in zip(convolution.origin, radii, strict=True)
    ]
    if kernel[*spans].shape == kernel.shape:
        return convolution, radii
    cropped_origin = tuple(
        origin - span.start for origin, span in zip(convolution.origin, spans, strict=True)
    )
    return replace(convolution, kernel=kernel[None, *spans], origin=cropped_origin), radii


def _build_window_problem(
    convolution: StridedConvolution, windows: WindowBatch, valid_mask: Tensor | None, regions: Regions
) -> tuple[ConvolutionMap, Grids, Tensor, Tensor]:
    """Return A, x's grids, w and V.

    With a uniform V, Aᵀg rings, and errs by up to 20 % at the centre of a disc, where a point source lies. So V
    rises from 1 outside a region to `_INTERIOR_EMPHASIS` where the region is deepest.
    """
    data_shape = cast(Shape, (1, *windows.size))
    window_map = ConvolutionMap(convolution, data_shape, valid_mask)
    starts = convolution.factor * windows.starts - torch.tensor([before for before, _ in convolution.margins])
    x_grids = Grids(starts, window_map.shape[1:])
    region = regions.compute_masks(windows.region_indices, x_grids).to(window_map.like)
    unmasked_map = window_map if window_map.mask is None else ConvolutionMap(convolution, data_shape)
    depth = unmasked_map.apply_normal(region).clamp_min(0) * region
    depth = depth / expand_for_broadcast(depth.flatten(1).amax(1), depth).clamp_min(1e-30)
    return window_map, x_grids, region, 1 + _INTERIOR_EMPHASIS * depth**_DEPTH_EXPONENT


def _solve_data_weights(
    linear_map: LinearMap, region: Tensor, rho: Tensor, emphasis: Tensor | float = 1
) -> Tensor:
    """Return g. Without a blur it is w at the measured pixels, which needs no regularisation."""
    if linear_map.is_unfiltered:
        return linear_map.forward(region)
    rho = rho.expand(len(region))
    return cg.solve_system(
        lambda g: linear_map.forward(emphasis * linear_map.adjoint(g)),
        linear_map.forward(emphasis * region),
        rho,
        tolerance=_SOLVE_TOLERANCE,
        precondition=linear_map.make_preconditioner(rho),
    )


def _scale_by_correlation(unmeasured: Tensor, error_sample: Tensor | None = None) -> Tensor:
    """Scale d so that ‖d·std‖² is the variance of dᵀ(m − x), if that error has an image's 1/f² spectrum.

    `error_sample` is white noise restricted to the directions in which the error lies; None for all directions.
    """
    size = unmeasured.shape[2:]
    frequencies = torch.meshgrid([torch.fft.fftfreq(length) for length in size], indexing="ij")
    spectrum = 1 / (torch.stack(frequencies).square().sum(0).to(unmeasured) + _CORRELATION_LENGTH**-2)

    def average_spectrum(values: Tensor) -> Tensor:
        power = torch.view_as_real(torch.fft.fftn(values, size)).square().sum(-1)
        return _sum_values(power * spectrum) / _sum_values(power).clamp_min(1e-300)

    reference = spectrum.mean().item() if error_sample is None else average_spectrum(error_sample)
    return unmeasured * expand_for_broadcast(
        (average_spectrum(unmeasured) / reference).sqrt(), unmeasured
    ).to(unmeasured)


def _estimate_fluxes(
    linear_map: LinearMap,
    weights: _Weights,
    image: RestoredImage,
    x_grids: Grids,
    gather_data: Callable[..., Tensor],
) -> tuple[Tensor, Tensor]:
    """Return F and its variance, each (N,). Squares use float64, because the user's units can have any scale."""
    like = linear_map.like
    mean, std = (x_grids.gather_values(values).to(like) for values in (image.mean, image.std))
    predicted = linear_map.forward(mean)
    residual = linear_map.zero_missing_values(gather_data(image.y).to(like) - predicted)
    data_weights = weights.data.double()
    variance = gather_data(image.noise_variance).to(like.device)
    if image.photons is not None:
        variance = variance + image.photons.compute_variance(predicted.double())
    squared_weights = data_weights.square()
    noise_variance = _sum_values(variance * squared_weights)
    if image.octave_std is not None:
        octave_std = gather_data(image.octave_std, CELL_SIZE).movedim(1, 0)[:, :, None]
        noise_variance += _sum_values(apply_noise_adjoint(data_weights, octave_std).square())
    if image.noise_floor is not None:
        floor = image.noise_floor.compute_variance(predicted.double())
        noise_variance = noise_variance.maximum(_sum_values(floor * squared_weights))
    flux = _sum_values(weights.region * mean) + _sum_values(data_weights * residual)
    return flux, noise_variance + _sum_values((weights.unmeasured * std).double().square())


def _sum_values(batch: Tensor) -> Tensor:
    return batch.flatten(1).sum(1, dtype=torch.float64).cpu()
