"""Score a model on clean images: its accuracy, and the calibration of its error bars and samples."""

import zlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from firmflow.evaluation.plot import save_score_plot
from firmflow.evaluation.scorer import GroundTruth, ImageScore, convert_to_real, restore_and_score
from firmflow.evaluation.summary import summarise_scores
from firmflow.measurement.noise import NoiseModel
from firmflow.measurement.scaling import NoiseLevel
from firmflow.measurement.simulation import Simulation, simulate_measurement
from firmflow.operators.base import LinearMap, Operator


@dataclass
class Evaluation:
    """Accumulates the scores of simulated measurements, one image at a time.

    Attributes:
        options: Keyword arguments for `restore`, such as `model`, `samples`, `steps` and `sampler`.
        seed: Combined with an image's name to seed its noise, which is thus independent of the other images.
    """

    options: dict[str, Any] = field(default_factory=dict)
    seed: int = 0
    _scores: list[ImageScore] = field(default_factory=list, init=False)

    def add_image(self, name: str, image: Tensor, operator: Operator, noise: NoiseLevel | NoiseModel) -> None:
        """Simulate a measurement of the clean `image`, (C, H, W), then restore and score it."""
        seed = zlib.crc32(name.encode(errors="replace"), self.seed)
        simulation = simulate_measurement(image[None], operator, noise, torch.Generator().manual_seed(seed))
        y = operator.pack_data(simulation.y[0]).numpy()
        ground_truth = _build_ground_truth(simulation, is_8_bit=image.dtype == torch.uint8)
        specified_noise = noise if isinstance(noise, NoiseModel) else simulation.sigma
        _, score = restore_and_score(
            y, operator, ground_truth, noise=specified_noise, seed=seed, **self.options
        )
        self._scores.append(score)

    def compute_summary(self) -> dict[str, Any]:
        return summarise_scores(self._scores)

    def save_plot(self, path: Path) -> None:
        save_score_plot(self._scores, path)


def _build_ground_truth(simulation: Simulation, is_8_bit: bool) -> GroundTruth:
    """PSNR's peak is 255 for an 8-bit image, whose estimate is clipped, and the value range otherwise."""
    channels = simulation.truth[0]
    truth = (torch.complex(*channels) if simulation.operator.is_complex else channels.movedim(0, -1)).numpy()
    region_masks = _build_region_masks(simulation.operator, *channels.shape[1:])
    if is_8_bit:
        return GroundTruth(truth=truth, peak=255, clip_range=(0, 255), region_masks=region_masks)
    peak = float(np.ptp(convert_to_real(truth))) or 1.0
    return GroundTruth(truth=truth, peak=peak, region_masks=region_masks)


def _build_region_masks(operator: LinearMap, height: int, width: int) -> dict[str, np.ndarray]:
    """Mask the missing pixels as "holes", and those within a kernel radius of an unknown border as "frame"."""
    if (convolution_map := operator.as_convolution()) is None:
        return {}
    masks, convolution = {}, convolution_map.convolution
    if convolution_map.mask is not None:
        missing_mask = ~convolution_map.mask[0].all(0).numpy()
        masks["holes"] = missing_mask.repeat(convolution.factor, 0).repeat(convolution.factor, 1)
    if not convolution.periodic:
        row_radius, column_radius = (size // 2 for size in convolution.kernel.shape[1:])
        masks["frame"] = np.ones((height, width), bool)
        masks["frame"][row_radius : height - row_radius, column_radius : width - column_radius] = False
    return masks
