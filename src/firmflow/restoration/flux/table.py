"""The table that `Result.measure` returns."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from itertools import product

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from firmflow.blind.image_photons import estimate_image_photons
from firmflow.errors import InputError
from firmflow.measurement.noise import GaussianNoise, Photons
from firmflow.numerics.broadcast import select_broadcast
from firmflow.numerics.metrics import compute_interval_half_width
from firmflow.operators.chain import bind_operator
from firmflow.operators.convolution import StridedConvolution
from firmflow.operators.imaging import ConvolutionOperator
from firmflow.operators.volume import VolumeOperator
from firmflow.restoration.flux.estimator import (
    RestoredImage,
    measure_convolved_regions,
    measure_mapped_regions,
)
from firmflow.restoration.flux.observation import Observation
from firmflow.restoration.flux.regions import Regions, validate_labels

CONFIDENCE_LEVEL = 0.9


def make_flux_table(
    columns: dict[str, np.ndarray],
    area: np.ndarray,
    flux: np.ndarray,
    variance: np.ndarray,
    is_clipped: np.ndarray,
) -> np.recarray:
    """Return a table whose first `columns` identify each row."""
    std = np.sqrt(variance)
    half_width = compute_interval_half_width(CONFIDENCE_LEVEL) * std
    columns = columns | {
        "area": area.round().astype(np.int64),
        "flux": flux,
        "flux_std": std,
        "low": flux - half_width,
        "high": flux + half_width,
        "is_clipped": is_clipped,
    }
    return np.rec.fromarrays(list(columns.values()), names=list(columns))


@torch.no_grad()
def measure_fluxes(
    observation: Observation | None,
    user_mean: np.ndarray | Tensor,
    user_std: np.ndarray | Tensor | None,
    labels: ArrayLike | Tensor,
) -> np.recarray:
    """Return one row for each image, channel and region, for a mean and std in the user's layout."""
    if observation is None:
        raise InputError("This result does not hold its data. Call `measure` on a result of `restore`.")
    if user_std is None:
        raise InputError(
            "Measuring needs `std`, which the published estimator gives only with 2 or more samples."
        )
    mean, std = (_convert_to_batch(values, observation.output_shape) for values in (user_mean, user_std))
    image_count, _, *size = observation.output_shape
    label_images = validate_labels(labels, image_count, tuple(size))
    parts = []
    for index, label_image in enumerate(label_images):
        if not label_image.any():
            continue
        regions = Regions.from_label_image(label_image)
        image_indices = range(image_count) if len(label_images) == 1 else range(index, index + 1)
        for (image_index, channel), fluxes in _measure_planes(observation, mean, std, regions, image_indices):
            identifiers = (np.full(len(regions.labels), value) for value in (image_index, channel))
            is_clipped = _find_clipped_regions(observation, image_index, channel, regions)
            parts.append((*identifiers, regions.labels, *fluxes.numpy().T, is_clipped))
    columns = [np.concatenate(column) for column in zip(*parts, strict=True)]
    return make_flux_table(dict(zip(("image", "channel", "label"), columns, strict=False)), *columns[3:])


def _convert_to_batch(values: np.ndarray | Tensor, shape: tuple[int, ...]) -> Tensor:
    if isinstance(values, Tensor):
        return values.cpu().reshape(shape)
    return torch.from_numpy(values).reshape(shape[0], *shape[2:], shape[1]).movedim(-1, 1)


def _measure_planes(
    observation: Observation, mean: Tensor, std: Tensor, regions: Regions, image_indices: range
) -> Iterator[tuple[tuple[int, int], Tensor]]:
    """Yield each image's and channel's index, and its regions' area, flux and variance, (R, 3)."""
    operator, channels = observation.operator.load_operator(), range(mean.shape[1])
    if isinstance(operator, VolumeOperator):
        origin = tuple(side // 2 for side in operator.psf.shape)
        convolution, mask = StridedConvolution(torch.from_numpy(operator.psf)[None], origin), None
    elif isinstance(operator, ConvolutionOperator):
        convolution, mask = operator.convolution, operator.for_data(observation.y).mask
    else:
        like = torch.empty(0, device=observation.device)
        for index in image_indices:
            linear_map = bind_operator(operator, observation.y[index : index + 1], like)
            fluxes = measure_mapped_regions(linear_map, regions, _select_image(observation, mean, std, index))
            yield from zip(product([index], channels), fluxes, strict=True)
        return
    # Planes with the same kernel and mask share their solves.
    counts = np.maximum(convolution.kernel_grid.shape[:2], 1 if mask is None else mask.shape[:2])
    planes_by_operator = defaultdict(list)
    for index, channel in product(image_indices, channels):
        planes_by_operator[index % counts[0], channel % counts[1]].append((index, channel))
    for planes in planes_by_operator.values():
        selection = tuple(slice(index, index + 1) for index in planes[0])
        valid_mask = None if mask is None else select_broadcast(mask, selection)[0]
        images = [
            _select_image(observation, mean, std, index, slice(channel, channel + 1))
            for index, channel in planes
        ]
        if observation.is_noise_estimated:
            images = [_add_noise_floor(image, valid_mask) for image in images]
        fluxes = measure_convolved_regions(
            convolution.select_kernels(*selection), valid_mask, regions, images
        )
        yield from zip(planes, fluxes, strict=True)


def _add_noise_floor(image: RestoredImage, valid_mask: Tensor | None) -> RestoredImage:
    """An estimated map does not resolve a small bright spot's photon noise, but a regression on the intensity does."""
    photons = estimate_image_photons(
        image.y[0].numpy(), None if valid_mask is None else valid_mask[0].numpy()
    )
    return replace(image, noise_floor=photons)


def _select_image(
    observation: Observation, mean: Tensor, std: Tensor, index: int, channels: slice = slice(None)
) -> RestoredImage:
    y = observation.y[index, channels]
    noise_model = observation.noise_models[index] if observation.noise_models else None
    # The noise of data that are not restored by channel has one level for all channels.
    channel = channels.start or 0
    variance = observation.white_variance[index, channel]
    if isinstance(noise_model, GaussianNoise):
        map_std = noise_model.select((slice(None), channels)).std
        variance = variance + torch.as_tensor(map_std).cpu().square()
    octave_variance = observation.octave_variances.get((index, channel))
    mean, std = mean[index, channels], std[index, channels]
    return RestoredImage(
        y,
        torch.cat([mean.real, mean.imag]) if mean.is_complex() else mean,
        std,
        variance.expand(1, *y.shape)[0],
        noise_model if isinstance(noise_model, Photons) else None,
        None if octave_variance is None else octave_variance.sqrt(),
    )


def _find_clipped_regions(observation: Observation, index: int, channel: int, regions: Regions) -> np.ndarray:
    if observation.clip_limits is None:
        return np.zeros(len(regions.keys), bool)
    y, (low, high) = observation.y[index, channel].numpy(), observation.clip_limits[index].tolist()
    factor = len(regions.key_image) // len(y)
    positions = np.nonzero((y <= low) | (y >= high))
    return np.isin(regions.keys, regions.key_image.numpy()[*(factor * position for position in positions)])
