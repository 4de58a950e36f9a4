"""A model's optimisers and exponential moving average (EMA), and their serialisation as tensors."""

import copy
import math
from typing import Any

import torch
from accelerate.utils import convert_outputs_to_fp32
from torch import Tensor, nn

from firmflow.models.checkpoint import Model
from firmflow.models.unet import UNet
from firmflow.training import objective
from firmflow.training.muon import Muon
from firmflow.training.parameter_groups import group_parameters
from firmflow.training.processes import ProcessGroup
from firmflow.training.recipe import Recipe
from firmflow.training.tasks.batch import TrainingBatch

_DECAY_FRACTION = 0.75


def _has_native_bfloat16(device: torch.device) -> bool:
    """Return whether `device` is a CUDA device that computes in bfloat16 without emulation."""
    if device.type != "cuda":
        return False
    with torch.cuda.device(device):
        return torch.cuda.is_bf16_supported(including_emulation=False)


class Trainer:
    def __init__(self, model: Model, recipe: Recipe, process_group: ProcessGroup) -> None:
        self.recipe, self.process_group = recipe, process_group
        # Fine-tuning needs a lower learning rate than training from scratch.
        self.peak_learning_rate = recipe.rate or (8e-4 if model.record else 1.7e-3)
        self.estimator = copy.deepcopy(model.estimator).to(process_group.device).requires_grad_()
        self.ema_estimator = copy.deepcopy(self.estimator).requires_grad_(False)
        self.weights = dict(self.estimator.named_parameters())
        if recipe.optimiser == "adamw":
            self.optimisers: list[torch.optim.Optimizer] = [
                torch.optim.AdamW(
                    self.weights.values(),
                    self.peak_learning_rate,
                    weight_decay=recipe.weight_decay,
                    fused=True,
                )
            ]
        else:
            parameters = group_parameters(self.estimator)
            groups: list[dict[str, Any]] = [
                {"params": parameters.activation_shifts},
                {"params": parameters.remaining, "weight_decay": 0.1 * recipe.weight_decay},
            ]
            self.optimisers = [
                Muon(parameters.hidden_kernels, self.peak_learning_rate, recipe.weight_decay),
                torch.optim.AdamW(
                    groups, self.peak_learning_rate, (0.9, 0.99), weight_decay=recipe.weight_decay, fused=True
                ),
            ]
        # Only the network runs in bfloat16: a solve divides by ρ, and needs float32.
        use_bfloat16 = (
            _has_native_bfloat16(process_group.device) if recipe.bfloat16 is None else recipe.bfloat16
        )
        for network in (module for module in self.estimator.modules() if isinstance(module, UNet)):
            if use_bfloat16:
                network.forward = convert_outputs_to_fp32(  # type: ignore[method-assign]
                    torch.autocast(process_group.device.type, torch.bfloat16)(network.forward)
                )
            if recipe.compile:
                network.compile(dynamic=True)

    def compute_learning_rate(self, step: int, progress: float) -> float:
        """Return the learning rate at `step`. `progress` is the fraction of the budget that has been used."""
        if self.recipe.schedule == "cosine":
            decay_factor = (1 + math.cos(math.pi * progress)) / 2
        else:
            decay_factor = min(1, (1 - progress) / _DECAY_FRACTION)
        final_learning_rate = self.recipe.final_rate
        return (final_learning_rate + (self.peak_learning_rate - final_learning_rate) * decay_factor) * min(
            1, (step + 1) / (self.recipe.warmup + 1)
        )

    def train_step(self, batch: TrainingBatch, step: int, progress: float) -> float:
        """Run one optimiser step and return its loss. If the loss or gradient is not finite, skip it and return NaN."""
        self.estimator.zero_grad()
        loss = objective.compute_loss(self.estimator, batch, pretraining=progress < self.recipe.warm_start)
        loss.backward()
        loss = (
            loss.detach()
            if self.process_group.num_processes == 1
            else self._all_reduce_gradients(loss.detach())
        )
        if not (loss + nn.utils.clip_grad_norm_(self.weights.values(), self.recipe.clip)).isfinite():
            return math.nan
        for optimiser in self.optimisers:
            for group in optimiser.param_groups:
                group["lr"] = self.compute_learning_rate(step, progress)
            optimiser.step()
        ema_decay = min(self.recipe.averaging, (1 + step) / (10 + step))
        for ema_weight, weight in zip(self.ema_estimator.parameters(), self.weights.values(), strict=True):
            ema_weight.lerp_(weight.detach(), 1 - ema_decay)
        return loss.item()

    def _all_reduce_gradients(self, loss: Tensor) -> Tensor:
        """Average the gradients and `loss` over all processes. A layer can have a gradient in only some of them."""
        weights = list(self.weights.values())
        has_gradient = loss.new_tensor([weight.grad is not None for weight in weights])
        gradients = [torch.zeros_like(weight) if weight.grad is None else weight.grad for weight in weights]
        reduced = self.process_group.reduce(
            torch.cat([tensor.flatten() for tensor in [*gradients, has_gradient, loss]]), "mean"
        )
        *means, has_gradient, loss = reduced.split(
            [tensor.numel() for tensor in [*gradients, has_gradient, loss]]
        )
        for weight, tensor, mean, is_used in zip(
            weights, gradients, means, has_gradient.tolist(), strict=True
        ):
            weight.grad = tensor.copy_(mean.view(tensor.shape)) if is_used else None
        return loss

    def state_dict(self) -> dict[str, Tensor]:
        tensors = {f"weights/{name}": weight.detach() for name, weight in self.weights.items()}
        tensors |= {f"averaged/{name}": weight for name, weight in self.ema_estimator.named_parameters()}
        for optimiser in self.optimisers:
            for name, weight in self.weights.items():
                tensors |= {f"{key}/{name}": value for key, value in optimiser.state.get(weight, {}).items()}
        return tensors

    def load_state_dict(self, tensors: dict[str, Tensor]) -> None:
        """Restore the weights, EMA and optimiser state from the output of `state_dict`."""
        optimiser_by_weight = {
            weight: optimiser
            for optimiser in self.optimisers
            for group in optimiser.param_groups
            for weight in group["params"]
        }
        for label, tensor in tensors.items():
            key, name = label.split("/")
            weight = self.weights[name]
            if key in ("weights", "averaged"):
                (weight if key == "weights" else self.ema_estimator.get_parameter(name)).detach().copy_(
                    tensor
                )
            else:
                # The fused step needs its state in the same memory format as the weight.
                state = torch.empty_like(weight).copy_(tensor) if tensor.ndim else tensor.to(weight.device)
                optimiser_by_weight[weight].state[weight][key] = state
