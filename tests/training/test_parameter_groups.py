import pytest

from firmflow.models.checkpoint import Model
from firmflow.models.config import ModelConfig
from firmflow.training.parameter_groups import group_parameters

KINDS = ("grey", "complex", "colour")


@pytest.mark.parametrize(
    ("estimator_name", "block", "hidden_layers"),
    [
        (
            "fused",
            "refiner.stages.0.unet.encoder.0",
            [
                *(f"io_layers.{kind}.input_convs.0" for kind in KINDS),
                "mask_conv",
                "stages.0.recurrent_convs.0",
                "std_head",
            ],
        ),
        ("published", "refiner.unet.encoder.0", ["input_convs.1", "input_convs.2", "input_convs.3"]),
    ],
)
def test_group_parameters_partitions_by_role(estimator_name, block, hidden_layers):
    estimator = Model.from_config(ModelConfig(estimator_name, widths=(4,))).estimator
    names = {parameter: name for name, parameter in estimator.named_parameters()}
    hidden, shifts, remaining = ([names[p] for p in group] for group in group_parameters(estimator))
    expected_layers = [f"{block}.conv1", f"{block}.conv2", *(f"refiner.{layer}" for layer in hidden_layers)]
    assert set(hidden) == {f"{layer}.weight" for layer in expected_layers}
    assert set(shifts) == {f"{block}.conv1.bias", f"{block}.modulation.weight", f"{block}.modulation.bias"}
    assert sorted(hidden + shifts + remaining) == sorted(names.values())
