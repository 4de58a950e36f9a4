"""The noise map of whole images of any size, from the learnt estimator."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from firmflow.measurement import OUTLIER_THRESHOLD, tiling
from firmflow.measurement.noise_bands import BAND_COUNT, CELL_SIZE
from firmflow.models.noise_estimator import NOISE_FLOOR, NoiseConditions, NoiseEstimator
from firmflow.numerics import filters
from firmflow.numerics.broadcast import expand_for_broadcast
from firmflow.numerics.statistics import MEDIAN_TO_STD

_TILE_SIZE = 1152
_TILE_OVERLAP = 32
_MIN_REPEATED_FRACTION = 0.7
_MIN_CHECKED_SIDE = 48
# Ratios of variances.
_MIN_SOURCE_RATIO = 5.0
_MAX_WHITE_RATIO = 2.5
_MIN_ISOLATED_FRACTION = 0.002


def estimate_log_noise(
    network: NoiseEstimator,
    y: Tensor,
    valid_mask: Tensor | None,
    offset: Tensor,
    scale: Tensor,
    conditions: NoiseConditions,
) -> Tensor:
    """Return log σ of each band and cell, in units of `scale`, as (B, 8, h, w) on y's device.

    Arguments:
        y: (B, 1 or 3, H, W), of any real dtype.
        valid_mask: True where y is measured, (B or 1, C or 1, H, W).
        offset, scale: The intensity normalisation of each image, (B,).
    """
    height, width = y.shape[2:]
    log_noise = torch.zeros(
        len(y), BAND_COUNT, math.ceil(height / CELL_SIZE), math.ceil(width / CELL_SIZE), device=y.device
    )
    if height * width < CELL_SIZE**2 // 2:
        # So few pixels cannot distinguish noise from signal.
        return log_noise + math.log(NOISE_FLOOR)
    reference = conditions.compressed
    for tile in tiling.split_into_tiles((height, width), _TILE_SIZE, _TILE_OVERLAP, CELL_SIZE):
        values = y[(..., *tile.region)].double()
        values = ((values - expand_for_broadcast(offset, y)) / expand_for_broadcast(scale, y)).to(reference)
        is_valid = (values.abs() <= OUTLIER_THRESHOLD).all(1, keepdim=True)
        if valid_mask is not None:
            is_valid = is_valid & valid_mask[(..., *tile.region)].to(reference.device)
        if is_valid.all():
            estimate = network(values.contiguous(), conditions)
        else:
            estimate = network(values.where(is_valid, 0).contiguous(), conditions, is_valid.to(reference))
        is_noiseless = _find_repeated_cells(y[(..., *tile.region)], is_valid.to(y.device)).to(
            reference.device
        )
        is_lossless = expand_for_broadcast(conditions.compressed == 0, estimate)
        estimate = estimate.masked_fill(is_noiseless & is_lossless, math.log(NOISE_FLOOR))
        rows, columns = (
            slice(span.start // CELL_SIZE, math.ceil(span.stop / CELL_SIZE)) for span in tile.region
        )
        weights = filters.downsample(tile.compute_weights()[None], CELL_SIZE)
        log_noise[..., rows, columns] += estimate.to(y.device) * weights.to(y.device)
    return log_noise if valid_mask is None else _fill_unmeasured_cells(log_noise, valid_mask.to(y.device))


def _fill_unmeasured_cells(log_noise: Tensor, valid_mask: Tensor) -> Tensor:
    """Give cells with no measured pixel the root mean square of the others, so that they do not bias σ."""
    weight = filters.downsample(valid_mask.any(1, keepdim=True).float(), CELL_SIZE)
    variance = ((2 * log_noise).exp() * weight).sum((2, 3), keepdim=True) / weight.sum((2, 3), keepdim=True)
    return log_noise.where((weight > 0) | variance.isnan(), variance.log() / 2)


def has_mistaken_point_sources(variance: Tensor, image: Tensor) -> bool:
    """Whether the map's `variance`, (8, h, w), is highest where `image`, (C, H, W), has stars rather than noise.

    The background's noise is then white and correctly estimated, but the noisiest cells' pixels are mostly smooth.
    """
    if min(image.shape[1:]) < _MIN_CHECKED_SIDE:
        return False
    cells = image.unfold(1, CELL_SIZE, CELL_SIZE).unfold(2, CELL_SIZE, CELL_SIZE)
    estimated = variance[0, : cells.shape[1], : cells.shape[2]].flatten()

    def compute_ratio(indices: Tensor) -> float:
        rows, columns = torch.unravel_index(indices, cells.shape[1:3])
        values = torch.stack([cells[:, i, j] for i, j in zip(rows.tolist(), columns.tolist(), strict=True)])
        # Second differences along both axes multiply white noise by 6.
        detail = values.double().diff(2, -1).diff(2, -2).flatten(1) / 6
        return (estimated[indices] / (MEDIAN_TO_STD * detail.abs().median(1).values).square()).median().item()

    order = estimated.argsort()
    typical, noisiest = order[:: math.ceil(len(order) / 64)], order[-min(64, math.ceil(len(order) / 50)) :]
    if not estimated[noisiest].median() > _MIN_SOURCE_RATIO * estimated.median():
        return False
    typical_ratio = compute_ratio(typical)
    return typical_ratio < _MAX_WHITE_RATIO and compute_ratio(noisiest) > _MIN_SOURCE_RATIO * typical_ratio


def _find_repeated_cells(y: Tensor, is_valid: Tensor) -> Tensor:
    """Mask the cells in which most pixels exactly equal their neighbours, as in text and graphics.

    That rules out noise, except in sparse photon counts, which repeat zero. Their other pixels are often isolated.
    A bilevel image, such as a dithered one, has no noise either.
    """
    is_nonzero, fraction = (y != 0).any(1, keepdim=True), torch.zeros(())
    neighbour_count = 9 * filters.box_filter(is_nonzero.float()) - 1
    is_sparse = (is_nonzero & (neighbour_count < 0.5)).sum() > _MIN_ISOLATED_FRACTION * is_nonzero.sum()
    is_bilevel = y.dtype == torch.uint8 and bool(((y == 0) | (y == 255)).all())
    for axis, padding in ((2, (0, 0, 0, 1)), (3, (0, 1))):
        length = y.shape[axis] - 1
        is_equal = (y.narrow(axis, 0, length) == y.narrow(axis, 1, length)).all(1, keepdim=True)
        is_repeated = F.pad(is_equal, padding) & (is_nonzero | ~is_sparse)
        fraction = fraction + filters.downsample(is_repeated.float(), CELL_SIZE) / 2
    return (fraction >= _MIN_REPEATED_FRACTION) | is_bilevel
