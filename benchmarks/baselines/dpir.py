"""FFDNet (Zhang, Zuo and Zhang, 2018) with its authors' weights, alone and inside DPIR (Zhang et al., 2021).

DPIR is eight iterations of z = FFDNet(solve(z, y, 0.23·σ²/s²), s) on [0, 1] images, with s decreasing
geometrically from 49/255 to max(σ, 2/255). It uses firmflow's exact solve and initial estimate.
"""

from functools import cache
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.case import to_batch, to_image
from benchmarks.tasks import PhotographCase
from firmflow.operators.chain import combine_operators


@cache
def _load_layers(data_directory: Path, channels: int) -> list[tuple[Tensor, Tensor]]:
    with np.load(data_directory / "ffdnet" / f"FFDNet_{'gray' if channels == 1 else 'color'}.npz") as file:
        arrays = {name: torch.from_numpy(array) for name, array in file.items()}
    weights = [arrays[f"w{i}"] for i in range(len(arrays) // 2)]
    # The weights index a 2×2 block in column-major order, and torch in row-major order. Permute them once.
    order = torch.arange(4 * channels).view(-1, 2, 2).mT.flatten()
    weights[0] = weights[0][:, [*order.tolist(), 4 * channels]]
    biases = [arrays[f"b{i}"] for i in range(len(weights))]
    weights[-1], biases[-1] = weights[-1][order], biases[-1][order]
    return [
        (w.contiguous(memory_format=torch.channels_last), b) for w, b in zip(weights, biases, strict=True)
    ]


def _denoise(data_directory: Path, x: Tensor, noise_std: float) -> Tensor:
    _, channels, height, width = x.shape
    features = F.pixel_unshuffle(F.pad(x, (0, width % 2, 0, height % 2), mode="replicate"), 2)
    features = torch.cat([features, torch.full_like(features[:, :1], noise_std)], 1).contiguous(
        memory_format=torch.channels_last
    )
    *hidden_layers, output_layer = _load_layers(data_directory, channels)
    for weight, bias in hidden_layers:
        features = F.conv2d(features, weight, bias, padding=1).relu_()
    return F.pixel_shuffle(F.conv2d(features, *output_layer, padding=1), 2)[..., :height, :width].contiguous()


@torch.inference_mode()
def run_ffdnet(data_directory: Path, case: PhotographCase) -> np.ndarray:
    return to_image(_denoise(data_directory, to_batch(case.y), case.noise))


@torch.inference_mode()
def run_dpir(data_directory: Path, case: PhotographCase, noise: float | None = None) -> np.ndarray:
    """`noise` overrides `case.noise`, for cases whose σ is unknown."""
    y, sigma = to_batch(case.y), noise or case.noise
    operator = combine_operators(case.operator).for_data(y)
    z = operator.compute_initial_estimate(y)
    for noise_std in np.geomspace(49 / 255, max(sigma, 2 / 255), 8).tolist():
        z = _denoise(
            data_directory, operator.solve(z, y, torch.tensor([0.23 * sigma**2 / noise_std**2])), noise_std
        )
    return to_image(z[..., *operator.output_region])
