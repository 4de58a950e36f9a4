"""Missing-pixel masks that can be generated at any image size."""

from dataclasses import dataclass

import numpy as np

type Size = tuple[int, int]


@dataclass(frozen=True)
class RandomPattern:
    """Each pixel is missing independently, with probability `missing_fraction`."""

    missing_fraction: float

    def make_mask(self, size: Size, rng: np.random.Generator | None = None) -> np.ndarray:
        """Return a boolean mask. If `rng` is None, the mask depends only on `size`."""
        return (rng or np.random.default_rng(0)).random(size) < self.missing_fraction


@dataclass(frozen=True)
class BoxPattern:
    """A centred square of missing pixels, `side_length` pixels per side."""

    side_length: float

    def make_mask(self, size: Size, rng: np.random.Generator | None = None) -> np.ndarray:
        """Return a boolean mask. The pattern is deterministic, so `rng` is unused."""
        rows, columns = (
            np.abs(np.arange(length) + 0.25 - length / 2) < self.side_length / 2 for length in size
        )
        return rows[:, None] & columns


type MaskPattern = RandomPattern | BoxPattern
