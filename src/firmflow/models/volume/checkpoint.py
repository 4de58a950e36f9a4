"""A volume model is one safetensors file of float16 weights, with its configuration in the header.

The header has the `format` of every firmflow file and its own `volume_format`, which changes with the volume
network's inputs, layers or attribute names. The 2-D migrations do not apply to it.
"""

from dataclasses import asdict
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from firmflow.errors import InputError
from firmflow.models.checkpoint import DEFAULT_MODEL_PATH, read_tensors, write_tensors
from firmflow.models.volume.estimator import VolumeConfig, VolumeEstimator

VOLUME_FORMAT = 1
DEFAULT_VOLUME_MODEL_PATH = DEFAULT_MODEL_PATH.with_name("volume.safetensors")
_MODEL_KIND = "volume model"


def create_estimator(config: VolumeConfig, seed: int = 0) -> VolumeEstimator:
    """Return an untrained estimator, without changing the global generator's state."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        return VolumeEstimator(config).to(memory_format=torch.channels_last)


def write_volume_file(
    path: Path, kind: str, tensors: dict[str, Tensor], config: VolumeConfig, record: dict[str, Any]
) -> None:
    header = {"volume_format": VOLUME_FORMAT, "config": asdict(config), "record": record}
    write_tensors(path, kind, tensors, header)


def read_volume_file(path: Path, kind: str) -> tuple[dict[str, Tensor], VolumeConfig, dict[str, Any]]:
    """Return the tensors, the configuration and the training record."""
    tensors, header = read_tensors(path, kind)
    if (version := header["volume_format"]) > VOLUME_FORMAT:
        raise InputError(
            f"{path} has volume format {version}, and this firmflow reads up to {VOLUME_FORMAT}. Upgrade firmflow."
        )
    config = header["config"]
    return tensors, VolumeConfig(tuple(config["widths"]), config["iterations"]), header["record"]


def save_volume_model(path: Path, estimator: VolumeEstimator, record: dict[str, Any]) -> None:
    weights = {name: weight.half() for name, weight in estimator.state_dict().items()}
    write_volume_file(path, _MODEL_KIND, weights, estimator.config, record)


def load_volume_model(path: str | Path | None = None) -> VolumeEstimator:
    """Load an estimator from a file. None or "default" is the bundled one, which is cached."""
    if path is None or path == "default":
        return _load_default_volume_model()
    try:
        weights, config, _ = read_volume_file(Path(path), _MODEL_KIND)
        with torch.device("meta"):
            estimator = VolumeEstimator(config)
        estimator.load_state_dict(weights, assign=True)
    except (KeyError, TypeError, IndexError, RuntimeError) as error:
        raise InputError(
            f"{path} is corrupt: its weights do not fit the configuration in its header."
        ) from error
    return estimator.float().to(memory_format=torch.channels_last)


@cache
def _load_default_volume_model() -> VolumeEstimator:
    return load_volume_model(DEFAULT_VOLUME_MODEL_PATH)
