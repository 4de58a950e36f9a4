"""The volume model's trainer and file."""

import pytest
import torch

from firmflow import InputError
from firmflow.models.checkpoint import DEFAULT_MODEL_PATH, read_tensors, write_tensors
from firmflow.models.volume.checkpoint import DEFAULT_VOLUME_MODEL_PATH, load_volume_model
from firmflow.training.volumes.trainer import MODEL_FILE_NAME, VolumeRun

CPU = torch.device("cpu")


def train_run(directory, step_count):
    run = VolumeRun(directory, CPU)
    run.train(step_count, 0, lambda step, gain: None)
    return run.estimator.state_dict()


def test_resumed_run_equals_uninterrupted_run(tmp_path):
    first_stage = train_run(tmp_path / "resumed", 2)
    resumed, expected = train_run(tmp_path / "resumed", 3), train_run(tmp_path / "whole", 3)
    torch.testing.assert_close(resumed, expected, rtol=0, atol=1e-7)
    assert not any(torch.equal(first_stage[name], resumed[name]) for name in resumed)
    saved = load_volume_model(tmp_path / "resumed" / MODEL_FILE_NAME).state_dict()
    torch.testing.assert_close(saved, resumed, rtol=1e-3, atol=1e-6)


def test_bundled_weights_are_float16_and_under_1_mb():
    weights, _ = read_tensors(DEFAULT_VOLUME_MODEL_PATH, "volume model")
    assert {weight.dtype for weight in weights.values()} == {torch.float16}
    assert DEFAULT_VOLUME_MODEL_PATH.stat().st_size < 10**6


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"volume_format": 2}, "Upgrade firmflow"),
        ({"config": {"widths": [8, 8, 8], "iterations": 3}}, "corrupt"),
    ],
)
def test_incompatible_file_is_rejected(tmp_path, changes, message):
    weights, header = read_tensors(DEFAULT_VOLUME_MODEL_PATH, "volume model")
    write_tensors(tmp_path / "model.safetensors", "volume model", weights, header | changes)
    with pytest.raises(InputError, match=message):
        load_volume_model(tmp_path / "model.safetensors")


def test_image_model_file_is_rejected():
    with pytest.raises(InputError, match="not a firmflow volume model"):
        load_volume_model(DEFAULT_MODEL_PATH)
