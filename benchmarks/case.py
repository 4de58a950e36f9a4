"""One benchmark measurement with its ground truth. `firmflow.evaluation.scorer` computes its scores."""

import zlib
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

import firmflow
from firmflow.evaluation.scorer import GroundTruth, ImageScore, restore_and_score
from firmflow.operators.base import Operator


def make_rng(name: str) -> np.random.Generator:
    """Seed a generator with `name`, so that an image's measurement is independent of the other images."""
    return np.random.default_rng(zlib.crc32(name.encode()))


def to_batch(image: np.ndarray) -> Tensor:
    return torch.from_numpy(np.atleast_3d(image)).movedim(-1, 0)[None].contiguous()


def to_image(batch: Tensor) -> np.ndarray:
    return batch[0].movedim(0, -1).squeeze(-1).numpy()


@dataclass(frozen=True, kw_only=True, eq=False)
class BenchmarkCase(GroundTruth):
    """y = A·truth + noise, in the NumPy layouts of `firmflow.restore`.

    Attributes:
        noise: σ in the units of `y`; None to let firmflow estimate it.
    """

    name: str
    y: np.ndarray
    noise: float | None

    @property
    def operator(self) -> Operator | None:
        """A, constructed on each access so that every method's time includes its set-up."""
        raise NotImplementedError

    @property
    def cache_key(self) -> str:
        """The checksum of `y` distinguishes datasets and crops, and invalidates scores if a task changes."""
        return f"{self.name}-{zlib.crc32(self.y.tobytes()):08x}"

    def run_firmflow(self, model: firmflow.Model | None, **restore_options: Any) -> firmflow.Result:
        """Restore `y` without scoring it, for timing and for figures."""
        return firmflow.restore(self.y, self.operator, noise=self.noise, model=model, **restore_options)

    def score_firmflow(
        self, model: firmflow.Model | None, **restore_options: Any
    ) -> tuple[firmflow.Result, ImageScore]:
        return restore_and_score(
            self.y, self.operator, self, noise=self.noise, model=model, **restore_options
        )
