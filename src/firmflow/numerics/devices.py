"""Validation of a device, and isolation from the caller's mixed precision."""

import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from firmflow.errors import InputError


def resolve_device(device: str | torch.device) -> torch.device:
    try:
        torch.zeros(1, device=device).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise InputError(f"The device {str(device)!r} is not available. Use cpu.") from error
    return torch.device(device)


def resolve_default_device(device: torch.device) -> torch.device:
    """Return `device`, which the user did not request, or else the CPU with a warning."""
    try:
        return resolve_device(device)
    except InputError:
        warnings.warn(f"This PyTorch build cannot use {device}, so firmflow runs on the CPU.", stacklevel=4)
        return torch.device("cpu")


@contextmanager
def disable_autocast() -> Iterator[None]:
    """Suspend the caller's autocast. A solve divides by ρ, and needs float32."""
    with ExitStack() as stack:
        for device_type in filter(torch.is_autocast_enabled, ("cpu", "cuda", "mps", "xpu")):
            stack.enter_context(torch.autocast(device_type, enabled=False))
        yield
