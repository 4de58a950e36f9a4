"""The device and the processes of a run.

accelerate stores its device and precision in singletons that can be initialised only once per interpreter. A
single-process run therefore does not initialise them, and a distributed run initialises only `PartialState`. The
caller's own `Accelerator` then works, whether it is created before or after the run.
"""

import os
from dataclasses import dataclass

import accelerate
import torch
from accelerate import PartialState
from accelerate.utils import get_int_from_env, parse_flag_from_env
from torch import Tensor

from firmflow.errors import InputError
from firmflow.numerics.devices import resolve_default_device, resolve_device

# The variables in which torchrun and the MPI launchers pass the process count.
_WORLD_SIZE_VARIABLES = ["WORLD_SIZE", "PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "MV2_COMM_WORLD_SIZE"]


@dataclass(frozen=True)
class ProcessGroup:
    """This process's device and rank, and the collective operations. Members are named as in `Accelerator`."""

    device: torch.device
    process_index: int = 0
    num_processes: int = 1

    @property
    def is_main_process(self) -> bool:
        return self.process_index == 0

    def reduce(self, tensor: Tensor, reduction: str) -> Tensor:
        """Return the "sum" or "mean" of `tensor` over all processes."""
        if self.num_processes == 1:
            return tensor
        # An existing process group can use another device than the run, and NCCL rejects CPU tensors.
        return accelerate.utils.reduce(tensor.to(PartialState().device), reduction).to(tensor.device)

    def wait_for_everyone(self) -> None:
        if self.num_processes > 1:
            PartialState().wait_for_everyone()


def create_process_group(device: str | None) -> ProcessGroup:
    """Join the launcher's processes, if there are any, and select `device` or else the default device."""
    requested_device = None if device is None else resolve_device(device)
    if get_int_from_env(_WORLD_SIZE_VARIABLES, 1) == 1:
        return ProcessGroup(requested_device or resolve_default_device(_get_default_device()))
    if requested_device is not None and requested_device.type != "cpu" and requested_device.index is not None:
        raise InputError(
            f"device={device!r} would place every process on one device. "
            f"Pass {requested_device.type!r}, or start a single process."
        )
    device_type = (requested_device or _get_default_device()).type
    # MPS has no distributed backend: with cpu=False, every process would have rank 0.
    state = PartialState(cpu=device_type in ("cpu", "mps"))
    selected_device = state.device if state.device.type == device_type else torch.device(device_type)
    return ProcessGroup(selected_device, state.process_index, state.num_processes)


def _get_default_device() -> torch.device:
    """Return the device of an existing `Accelerator`, or else the one that a new `Accelerator` would select."""
    if accelerate.state.is_initialized():
        return PartialState().device
    if name := os.environ.get("ACCELERATE_TORCH_DEVICE"):
        return torch.device(name)
    if parse_flag_from_env("ACCELERATE_USE_CPU"):
        return torch.device("cpu")
    return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
