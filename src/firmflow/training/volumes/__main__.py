"""Train the volume model: python -m firmflow.training.volumes DIRECTORY STEPS"""

import argparse
from pathlib import Path

import torch

from firmflow.numerics.devices import resolve_device
from firmflow.training.volumes.trainer import VolumeRun


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, help="the run's directory; an existing run is resumed")
    parser.add_argument("steps", type=int, help="the run's total number of steps after this stage")
    parser.add_argument("--decay-steps", type=int, default=0, help="final steps with a falling learning rate")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--seed", type=int, default=0, help="used only for a new run")
    parser.add_argument("--workers", type=int, default=0, help="processes that generate examples")
    options = parser.parse_args()
    torch.set_flush_denormal(True)
    VolumeRun(options.directory, resolve_device(options.device), options.seed).train(
        options.steps,
        options.decay_steps,
        lambda step, gain: print(f"step {step}: {gain:+.2f} dB over the classical start", flush=True),
        options.workers,
    )


if __name__ == "__main__":
    main()
