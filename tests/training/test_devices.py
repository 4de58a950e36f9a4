"""Device selection and accelerate's global state. Devices other than the CPU are simulated."""

import pytest
import torch
from accelerate import Accelerator, PartialState
from accelerate.state import AcceleratorState, GradientState

from firmflow import InputError, train
from firmflow.training import processes
from firmflow.training.processes import ProcessGroup, create_process_group
from firmflow.training.recipe import Recipe
from firmflow.training.trainer import Trainer
from tests.training.runs import TINY_RECIPE, read_state


@pytest.fixture(autouse=True)
def reset_accelerate():
    AcceleratorState._reset_state(reset_partial_state=True)
    yield
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


@pytest.fixture
def accept_any_device(monkeypatch):
    monkeypatch.setattr(processes, "resolve_device", torch.device)
    monkeypatch.setattr(processes, "resolve_default_device", torch.device)


@pytest.fixture
def train_and_read_state(image_directory, tmp_path):
    def run_training(name, **options):
        train(image_directory, tmp_path / name, noise=9, config=TINY_RECIPE, steps=2, **options)
        return read_state(tmp_path / name)[0]

    return run_training


def test_train_and_callers_accelerator_are_independent(train_and_read_state, monkeypatch):
    expected = train_and_read_state("before", device="cpu")
    assert not PartialState._shared_state
    monkeypatch.setenv("ACCELERATE_GRADIENT_ACCUMULATION_STEPS", "4")
    monkeypatch.setenv("ACCELERATE_TORCH_DEVICE", "meta")
    accelerator = Accelerator(mixed_precision="bf16")
    torch.testing.assert_close(train_and_read_state("after", device="cpu"), expected, atol=0, rtol=0)
    assert (accelerator.mixed_precision, accelerator.device.type) == ("bf16", "meta")


def test_default_device_is_that_of_existing_accelerator(accept_any_device, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("ACCELERATE_TORCH_DEVICE", "meta")
        Accelerator()
    assert create_process_group(None).device == torch.device("meta")


def test_device_index_overrides_existing_accelerator(accept_any_device):
    Accelerator(cpu=True)
    assert create_process_group("cuda:1") == ProcessGroup(torch.device("cuda", 1))


def test_device_index_is_rejected_with_several_processes(accept_any_device, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(InputError, match=r"'cuda:1'.*every process"):
        create_process_group("cuda:1")


@pytest.mark.parametrize(("use_cpu", "expected"), [("false", "cuda"), ("true", "cpu")])
def test_default_device_follows_accelerate_launch(accept_any_device, monkeypatch, use_cpu, expected):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device("cuda"))
    monkeypatch.setenv("ACCELERATE_USE_CPU", use_cpu)
    assert create_process_group(None).device.type == expected


def test_unusable_default_device_falls_back_to_cpu(monkeypatch):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device("meta"))
    with pytest.warns(UserWarning, match="cannot use meta"):
        assert create_process_group(None).device.type == "cpu"


def test_train_does_not_require_foreach_kernels(train_and_read_state, monkeypatch):
    """PyTorch reports no foreach support for MPS, and `clip_grad_norm_(foreach=True)` then raises."""
    expected = train_and_read_state("foreach")
    for name in ("_device_has_foreach_support", "_has_foreach_support"):
        monkeypatch.setattr(torch.nn.utils.clip_grad, name, lambda *_: False)
    torch.testing.assert_close(train_and_read_state("loop"), expected)


@pytest.mark.parametrize(("settings", "expected_count"), [({}, 0), ({"compile": True}, 1)])
def test_compile_is_opt_in_on_cuda(tiny_model, monkeypatch, settings, expected_count):
    compiled_modules = []
    monkeypatch.setattr(torch.nn.Module, "to", lambda module, device: module)
    monkeypatch.setattr(torch.nn.Module, "compile", lambda module, **_: compiled_modules.append(module))
    Trainer(tiny_model, Recipe(bfloat16=False, **settings), ProcessGroup(torch.device("cuda")))
    assert len(compiled_modules) == expected_count
