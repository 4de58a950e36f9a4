"""The sampler's time schedule for a group of images."""

from firmflow.restoration.capabilities import get_capabilities
from firmflow.restoration.input_batch import InputBatch
from firmflow.restoration.normalisation import Normalisation, build_measurement
from firmflow.restoration.tile_restorer import TileRestorer
from firmflow.samplers import Schedule, compute_r_max, compute_r_min

_DEFAULT_EQUAL_STEPS = 25


def build_schedule(
    batch: InputBatch,
    normalisation: Normalisation,
    restorer: TileRestorer,
    sampler: str | None,
    steps: int | None,
) -> Schedule:
    """One schedule for all tiles, so that their samples join. A geometric one spans every tile's posterior."""
    sampler = sampler or get_capabilities(restorer.model.config).default_sampler
    if sampler == "equal" or not restorer.sample_count:
        return Schedule.from_equal_steps(steps or _DEFAULT_EQUAL_STEPS)
    r_max, r_min = 0.0, 1.0
    for tile in batch.tiles:
        measurement = build_measurement(batch, tile, normalisation)
        r_max = max(r_max, compute_r_max(measurement).max().item())
        r_min = min(r_min, compute_r_min(measurement).min().item())
    return Schedule.from_range(r_max, r_min, steps)
