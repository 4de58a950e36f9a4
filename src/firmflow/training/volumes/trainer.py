"""Train the volume estimator in stages. A run's directory holds its state, so a later call resumes it.

The loss is the logarithm of each iteration's squared error, plus a quantile loss that makes ±1.645·std
cover 90 % of the voxels. Examples depend only on the seed and the step, so resuming changes no result.
"""

import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from firmflow.models.volume.checkpoint import (
    create_estimator,
    read_volume_file,
    save_volume_model,
    write_volume_file,
)
from firmflow.models.volume.estimator import VolumeConfig, VolumeEstimator
from firmflow.training.muon import Muon
from firmflow.training.volumes.examples import Example, sample_example

STATE_FILE_NAME = "state.safetensors"
MODEL_FILE_NAME = "model.safetensors"
_STATE_KIND = "volume training run"
_PEAK_LEARNING_RATE = 2e-3
_WEIGHT_DECAY = 0.03
_WARMUP_STEPS = 40
_SAVE_INTERVAL = 100
# Each step takes one new example and repeats the one from this many steps earlier.
_REPLAY_DELAY = 60
_COVERAGE, _NORMAL_QUANTILE = 0.9, 1.645


def compute_loss(estimator: VolumeEstimator, example: Example) -> tuple[Tensor, Tensor]:
    """Return the loss, and the gain in dB over the better of the two classical estimates."""
    start, truth = example
    _, estimates, log_std = estimator(start)
    # The floor keeps nearly empty examples from dominating the gradient.
    floor = 0.003 * (start.scale * start.log_noise.exp()).square().mean()
    *earlier, last, early, late = (
        ((x - truth).square().mean() + floor).log()
        for x in (*estimates, start.early, start.late[start.operator.output_region])
    )
    log_error = ((estimates[-1].detach() - truth).abs() / _NORMAL_QUANTILE + 1e-8).log()
    excess = log_error - log_std
    quantile_loss = torch.maximum(_COVERAGE * excess, (_COVERAGE - 1) * excess).mean()
    return last + 0.1 * sum(earlier) + 0.3 * quantile_loss, 4.343 * (early.minimum(late) - last.detach())


class VolumeRun:
    """The estimator and its optimisers, restored from `directory` if it holds a run."""

    def __init__(self, directory: Path, device: torch.device, seed: int = 0) -> None:
        self.directory, self.device = directory, device
        path = directory / STATE_FILE_NAME
        tensors, config, self.record = (
            read_volume_file(path, _STATE_KIND)
            if path.exists()
            else ({}, VolumeConfig(), {"seed": seed, "steps": 0, "cpu_minutes": 0.0})
        )
        self.estimator = create_estimator(config, seed).to(device)
        self.parameters = dict(self.estimator.named_parameters())
        network = self.estimator.network
        layers = [
            *network.down,
            *network.up,
            *(m for m in network.modules() if isinstance(m, torch.nn.Conv2d)),
        ]
        matrices = [weight for layer in layers for weight in layer.parameters()]
        remaining = [weight for weight in self.parameters.values() if weight not in set(matrices)]
        self.optimisers = (
            Muon(matrices, 0, _WEIGHT_DECAY),
            torch.optim.AdamW(remaining, 0, (0.9, 0.99), weight_decay=0),
        )
        if tensors:
            self.estimator.load_state_dict({name: tensors[name] for name in self.parameters})
        for key, value in tensors.items():
            name, _, field = key.partition("/")
            if field:
                weight = self.parameters[name]
                state = self.optimisers[weight not in set(matrices)].state[weight]
                state[field] = torch.empty_like(weight).copy_(value) if value.ndim else value

    def train(
        self,
        step_count: int,
        decay_step_count: int,
        report: Callable[[int, float], None],
        worker_count: int = 0,
    ) -> None:
        """Train until the run has `step_count` steps, with a linear decay over the last `decay_step_count`.

        `report` receives the step and the mean gain in dB on new examples, after each save. With a
        `worker_count`, that many processes generate the examples.
        """
        steps, get_example = (
            range(self.record["steps"], step_count),
            partial(sample_example, self.record["seed"]),
        )
        indices: Any = [step + _REPLAY_DELAY for step in steps]
        loader = DataLoader(
            indices, None, num_workers=worker_count, collate_fn=get_example, generator=torch.Generator()
        )
        replay: dict[int, Example] = {}
        gains, last_time = [], time.process_time()
        for step, new_example in zip(steps, loader, strict=True):
            replay[step + _REPLAY_DELAY] = new_example
            self.estimator.zero_grad()
            for example in (replay.pop(step, None) or get_example(step), new_example):
                loss, gain = compute_loss(self.estimator, example.copy_to_device(self.device))
                loss.backward()
            gains.append(gain.item())
            torch.nn.utils.clip_grad_norm_(self.parameters.values(), 2.0, error_if_nonfinite=True)
            decay = (step_count - step) / decay_step_count if decay_step_count else 1
            for optimiser in self.optimisers:
                optimiser.param_groups[0]["lr"] = _PEAK_LEARNING_RATE * min(
                    1, (step + 1) / _WARMUP_STEPS, decay
                )
                optimiser.step()
            if (step + 1) % _SAVE_INTERVAL == 0 or step + 1 == step_count:
                minutes = self.record["cpu_minutes"] + (time.process_time() - last_time) / 60
                self.record |= {"steps": step + 1, "cpu_minutes": minutes}
                self._save()
                report(step + 1, sum(gains) / len(gains))
                gains, last_time = [], time.process_time()

    def _save(self) -> None:
        tensors: dict[str, Tensor] = dict(self.parameters)
        for optimiser in self.optimisers:
            for name, weight in self.parameters.items():
                tensors |= {
                    f"{name}/{field}": value for field, value in optimiser.state.get(weight, {}).items()
                }
        self.directory.mkdir(parents=True, exist_ok=True)
        write_volume_file(
            self.directory / STATE_FILE_NAME, _STATE_KIND, tensors, self.estimator.config, self.record
        )
        save_volume_model(self.directory / MODEL_FILE_NAME, self.estimator, self.record)
