import copy
import json
from pathlib import Path

import pytest
import torch

from firmflow.models.checkpoint import load, read_tensors
from firmflow.models.migrations import FORMAT, migrate_model, migrate_run

SAVED_DIRECTORY = Path(__file__).parents[1] / "saved"
SAVED_FORMATS = [1, 2, 3]


@pytest.mark.parametrize("version", SAVED_FORMATS)
@pytest.mark.parametrize(
    ("migrate", "stem", "kind"), [(migrate_model, "model", "model"), (migrate_run, "state", "training state")]
)
def test_migration_is_pure_and_idempotent(version, migrate, stem, kind):
    tensors, header = read_tensors(SAVED_DIRECTORY / f"format{version}" / f"{stem}.safetensors", kind)
    original_tensors, original_header = copy.deepcopy(tensors), json.dumps(header)
    rng_state = torch.get_rng_state()
    migrated_tensors, migrated_header = migrate(tensors, header)
    assert migrated_header["format"] == FORMAT
    assert json.dumps(header) == original_header and torch.equal(torch.get_rng_state(), rng_state)
    torch.testing.assert_close(tensors, original_tensors, atol=0, rtol=0)
    for repeated_tensors, repeated_header in (
        migrate(tensors, header),
        migrate(migrated_tensors, migrated_header),
    ):
        torch.testing.assert_close(repeated_tensors, migrated_tensors, atol=0, rtol=0)
        assert json.dumps(repeated_header) == json.dumps(migrated_header)


@pytest.mark.parametrize("version", SAVED_FORMATS)
def test_migrate_run_keeps_optimiser_state_with_its_weight(version):
    directory = SAVED_DIRECTORY / f"format{version}"
    saved, header = read_tensors(directory / "state.safetensors", "training state")
    tensors, _ = migrate_run(saved, header)
    expected_names = load(directory / "model.safetensors").estimator.state_dict().keys()
    for group in "weights/", "averaged/":
        assert {label.removeprefix(group) for label in tensors if label.startswith(group)} == expected_names
    assert {label.split("/")[1] for label in tensors} == expected_names
    assert tensors["exp_avg/step_parameter_head.weight"] is saved["exp_avg/dials.weight"]
    assert (
        tensors["momentum/refiner.stages.0.unet.decoder.0.conv2.weight"]
        is saved["momentum/refiner.unet.ascent.0.second.weight"]
    )
