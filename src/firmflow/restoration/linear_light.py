"""Decide whether an sRGB image was blurred before its transfer curve, as in a lens, or after it, as in an editor."""

from dataclasses import replace

from torch import Tensor

from firmflow.numerics.wrapping import read_wrapped_region
from firmflow.restoration.input_batch import InputBatch
from firmflow.restoration.normalisation import Normalisation, build_measurement
from firmflow.restoration.tile_restorer import TileRestorer

_PROBE_SIZE = 192
# The wrong model rings. A camera's file is presumed to be right unless linear light is worse by this ratio.
_MAX_GRADIENT_RATIO = 1.08
# In the model's units. Smaller gradients count as flat.
_MIN_GRADIENT = 0.01


def is_blurred_in_linear_light(
    batch: InputBatch, normalisation: Normalisation, restorer: TileRestorer
) -> bool:
    """Restore the part of the image with the most contrast under both models, and compare the results."""
    if batch.clip_limits is None or batch.operator.is_unfiltered or batch.scale_factor > 1:
        return False
    probes = replace(batch, max_tile_size=_PROBE_SIZE)
    tile = max(
        probes.tiles,
        key=lambda tile: (
            read_wrapped_region(batch.y, tile.region)[..., ::8, ::8].float().diff().square().mean().item()
        ),
    )
    encoded = build_measurement(probes, tile, normalisation)
    region = ..., *encoded.operator.output_region
    encoded_score, linear_score = (
        _measure_gradients(restorer.estimate_mean(measurement).mean[region])
        for measurement in (encoded, replace(encoded, has_srgb_curve=True))
    )
    return bool(linear_score < _MAX_GRADIENT_RATIO * encoded_score)


def _measure_gradients(x: Tensor) -> Tensor:
    """The mean square root of the gradient's magnitude, which ringing raises and sharpening does not."""
    grey = x.mean(1)
    squares = grey.diff(dim=1)[..., 1:].square() + grey.diff(dim=2)[:, 1:].square()
    return (squares + _MIN_GRADIENT**2).pow(0.25).mean()
