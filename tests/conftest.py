import os

import pytest
import torch

from firmflow import cli
from firmflow.models.checkpoint import Model
from firmflow.models.config import ModelConfig

# The tests' tensors are small, and a second thread costs more than it saves.
torch.set_num_threads(1)
os.environ["OMP_NUM_THREADS"] = "1"


@pytest.fixture(scope="session")
def tiny_model():
    """An untrained model, for tests that do not measure quality."""
    return Model.from_config(ModelConfig(widths=(8, 8), rounds=2, global_rounds=2))


@pytest.fixture
def run_cli(capsys, tmp_path, monkeypatch):
    """Run `firmflow ARGUMENTS` in an empty directory, check its exit status, and return stdout and stderr."""
    monkeypatch.chdir(tmp_path)

    def run_command(*arguments, status=0):
        with pytest.raises(SystemExit) as exit_info:
            cli.main([str(argument) for argument in arguments])
        out, err = capsys.readouterr()
        assert exit_info.value.code == status, err
        return out, err

    return run_command
