"""Pure functions that convert a saved model or training run from each format to the next.

A migration describes two formats that never change, so it spells out its own names and sizes and imports
no network code. To add a format, increment `FORMAT` and add a `Migration` to `_MIGRATIONS`.
"""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

FORMAT = 4

type Tensors = dict[str, Tensor]
type Header = dict[str, Any]


def _identity[T](value: T) -> T:
    return value


def _create_no_weights(weights: Tensors) -> Tensors:
    return {}


def _keep_name(name: str, weights: Tensors) -> str:
    return name


class Migration(NamedTuple):
    """The differences between one format and the next. No function may modify its argument.

    Attributes:
        create_weights: From the old weights, the weights that the new format adds, under their new names.
            Their initial values must not change any result.
        rename_weight: From a weight's old name and the old weights, its new name. Its optimiser state is
            renamed with it.
        convert_config: Converts a `ModelConfig` dictionary, in a model's header or in a run's settings.
        convert_model_header, convert_run_header: Convert the header's other fields.
    """

    create_weights: Callable[[Tensors], Tensors] = _create_no_weights
    rename_weight: Callable[[str, Tensors], str] = _keep_name
    convert_config: Callable[[Header], Header] = _identity
    convert_model_header: Callable[[Header], Header] = _identity
    convert_run_header: Callable[[Header], Header] = _identity


def migrate_model(weights: Tensors, header: Header) -> tuple[Tensors, Header]:
    """Convert the contents of a model file to `FORMAT`."""
    for version in range(header["format"], FORMAT):
        migration = _MIGRATIONS[version]
        weights = migration.create_weights(weights) | _rename_tensors(weights, weights, migration)
        key = "design" if version < 4 else "config"
        header = header | {"format": version + 1, key: migration.convert_config(header[key])}
        header = migration.convert_model_header(header)
    return weights, header


def migrate_run(tensors: Tensors, header: Header) -> tuple[Tensors, Header]:
    """Convert the contents of a run's state file to `FORMAT`.

    Tensors are named GROUP/WEIGHT, where GROUP is "weights", "averaged" or a key of an optimiser's state.
    """
    groups: dict[str, Tensors] = {}
    for label, tensor in tensors.items():
        group, name = label.split("/")
        groups.setdefault(group, {})[name] = tensor
    for version in range(header["format"], FORMAT):
        migration = _MIGRATIONS[version]
        # Optimisers create the state of a new weight at its first step.
        groups = {
            group: (migration.create_weights(values) if group in ("weights", "averaged") else {})
            | _rename_tensors(values, groups["weights"], migration)
            for group, values in groups.items()
        }
        key = "standing" if version < 4 else "training_state"
        state = header[key]
        if (config := state["settings"]["model"]) is not None:
            state = state | {"settings": state["settings"] | {"model": migration.convert_config(config)}}
        header = migration.convert_run_header(header | {"format": version + 1, key: state})
    return {f"{group}/{name}": t for group, values in groups.items() for name, t in values.items()}, header


# The current names of the layers that format 1 has, in either estimator.
_FORMAT_1_LAYERS = (
    "embed.",
    "refiner.embed.",
    "refiner.input_convs.",
    "refiner.io_layers.",
    "refiner.mask_conv.",
    "refiner.output_convs.",
    "refiner.stages.",
    "refiner.std_head.",
    "refiner.unet.",
    "step_parameter_head.",
)


def select_format_1_weights(weights: Tensors) -> Tensors:
    """Return the weights that every format has, in their given order. `weights` is in the current format."""
    return {name: weight for name, weight in weights.items() if name.startswith(_FORMAT_1_LAYERS)}


def _rename_tensors(tensors: Tensors, weights: Tensors, migration: Migration) -> Tensors:
    return {migration.rename_weight(name, weights): tensor for name, tensor in tensors.items()}


def _is_fused(weights: Tensors) -> bool:
    """Whether weights of formats 1 to 3 are the fused estimator's."""
    return "dials.weight" in weights


def _rename_key(header: Header, old_key: str, new_key: str) -> Header:
    return {key: value for key, value in header.items() if key != old_key} | {new_key: header[old_key]}


def _create_format_2_weights(weights: Tensors) -> Tensors:
    """Create the fused estimator's post-filter. Its gates are zero, so it is the identity."""
    if not _is_fused(weights):
        return {}
    hidden_width, gate_count = 32, 16
    input_width = weights["refiner.head.weight"].shape[1] + gate_count
    # With a zero hidden layer, the gates' weights would never receive a gradient.
    uniform = torch.rand(hidden_width, input_width, generator=torch.Generator().manual_seed(0))
    return {
        "refiner.polish.hidden.weight": (2 * uniform - 1) / (6 * input_width**0.5),
        "refiner.polish.hidden.bias": torch.zeros(hidden_width),
        "refiner.polish.gates.weight": torch.zeros(gate_count, hidden_width),
        "refiner.polish.gates.bias": torch.zeros(gate_count),
    }


def _create_format_3_weights(weights: Tensors) -> Tensors:
    """Create the fused estimator's std scale for blur. Its logarithm is zero, so the scale is 1."""
    if not _is_fused(weights):
        return {}
    return {"refiner.widening.weight": torch.zeros(2), "refiner.widening.bias": torch.zeros(1)}


def _convert_config_to_format_3(config: Header) -> Header:
    return {"aliased_rounds": None} | config


# Regular expressions that are applied in order to the start of each weight's name.
_FORMAT_4_RENAMES = {
    r"dials\.": "step_parameter_head.",
    r"refiner\.ends\.": "refiner.io_layers.",
    r"(refiner(?:\.io_layers\.\w+)?)\.first\.": r"\1.input_convs.",
    r"(refiner(?:\.io_layers\.\w+)?)\.last\.": r"\1.output_convs.",
    r"refiner\.maps\.": "refiner.mask_conv.",
    r"refiner\.carry\.": "refiner.stages.0.recurrent_convs.",
    r"refiner\.head\.": "refiner.std_head.",
    r"refiner\.polish\.": "refiner.post_filter.",
    r"refiner\.widening\.": "refiner.blur_std_scale.",
    r"refiner\.unet\.descent\.": "refiner.unet.encoder.",
    r"refiner\.unet\.ascent\.": "refiner.unet.decoder.",
    r"refiner\.unet\.downs\.": "refiner.unet.downsamplers.",
    r"refiner\.unet\.ups\.": "refiner.unet.upsamplers.",
    r"(refiner\.unet\.\w+\.\d+)\.first\.": r"\1.conv1.",
    r"(refiner\.unet\.\w+\.\d+)\.second\.": r"\1.conv2.",
}


def _create_format_4_weights(weights: Tensors) -> Tensors:
    """Create the fused estimator's layers for noise maps and for a blur's response. They are zero."""
    if not _is_fused(weights):
        return {}
    return {
        "embed_estimated.weight": torch.zeros(96, 1),
        "embed_response.weight": torch.zeros(96, 256),
        "refiner.noise_conv.weight": torch.zeros(len(weights["refiner.maps.weight"]), 8, 1, 1),
    }


def _rename_weight_to_format_4(name: str, weights: Tensors) -> str:
    for pattern, replacement in _FORMAT_4_RENAMES.items():
        name = re.sub(f"^{pattern}", replacement, name)
    return name.replace("refiner.unet.", "refiner.stages.0.unet.") if _is_fused(weights) else name


def _convert_config_to_format_4(config: Header) -> Header:
    """Add a recipe's defaults. An older model's `noise_maps` is cleared with its header."""
    return config | {"stages": None, "noise_maps": True, "corrections": True}


def _convert_model_header_to_format_4(header: Header) -> Header:
    return _rename_key(header | {"design": header["design"] | {"noise_maps": False}}, "design", "config")


def _convert_run_header_to_format_4(header: Header) -> Header:
    header = header | {"standing": _rename_key(header["standing"], "checks", "validation_history")}
    return _rename_key(header, "standing", "training_state")


# Each key is the format that the migration reads.
_MIGRATIONS = {
    1: Migration(create_weights=_create_format_2_weights),
    2: Migration(create_weights=_create_format_3_weights, convert_config=_convert_config_to_format_3),
    3: Migration(
        create_weights=_create_format_4_weights,
        rename_weight=_rename_weight_to_format_4,
        convert_config=_convert_config_to_format_4,
        convert_model_header=_convert_model_header_to_format_4,
        convert_run_header=_convert_run_header_to_format_4,
    ),
}
