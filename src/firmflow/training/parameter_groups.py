"""The assignment of an estimator's parameters to optimisers, by the role of the layer that owns them."""

from typing import NamedTuple

from torch import Tensor, nn

from firmflow.models.published import PlainRefiner
from firmflow.models.refiner import ImageRefiner, IOLayers
from firmflow.models.unet import ResidualBlock


class ParameterGroups(NamedTuple):
    """A partition of an estimator's parameters.

    Attributes:
        hidden_kernels: Convolution kernels, for Muon. Its orthogonal updates do not suit the output layers.
        activation_shifts: For AdamW with full weight decay. Without it they decrease until their units
            are never active.
        remaining: For AdamW with reduced weight decay.
    """

    hidden_kernels: list[nn.Parameter]
    activation_shifts: list[nn.Parameter]
    remaining: list[nn.Parameter]


def group_parameters(estimator: nn.Module) -> ParameterGroups:
    outputs: set[Tensor] = set()
    shifts: set[Tensor | None] = set()
    for module in estimator.modules():
        match module:
            case IOLayers():
                outputs.update(module.output_convs.parameters(), module.log_std.parameters())
            case ImageRefiner():
                outputs.add(module.noise_conv.weight)
            case PlainRefiner():
                outputs.update(module.output_convs.parameters())
            case ResidualBlock():
                shifts.update(module.modulation.parameters(), [module.conv1.bias])
    groups = ParameterGroups([], [], [])
    for parameter in estimator.parameters():
        if parameter.ndim == 4 and parameter not in outputs:
            groups.hidden_kernels.append(parameter)
        elif parameter in shifts:
            groups.activation_shifts.append(parameter)
        else:
            groups.remaining.append(parameter)
    return groups
