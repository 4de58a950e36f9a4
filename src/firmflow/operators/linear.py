"""A user-defined A, as a function. Random inputs test the properties that the solve relies on:

    A(a·u + b·v) = a·Au + b·Av,    ⟨Au, w⟩ = ⟨u, Aᵀw⟩

They also show whether it accepts batches, is channelwise, and has outputs that are always zero.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from firmflow.errors import InputError
from firmflow.operators.arrays import parse_image_shape
from firmflow.operators.autograd import LinearAutogradFunction
from firmflow.operators.base import LinearMap, Operator, Shape
from firmflow.operators.cg import MatrixVectorProduct

# Loose enough for the reduced precision of a GPU's convolutions.
_TOLERANCE = 3e-3
# What libraries raise for a tensor of the wrong shape, dtype or device.
SHAPE_MISMATCH_ERRORS = RuntimeError, ValueError, IndexError, TypeError, AssertionError


class FunctionMap(LinearMap):
    """From (B, C, H, W) to the output of `function`. A complex output gains a last axis of two reals.

    Arguments:
        function: A, on (B, C, H, W).
        shape: x's (C, H, W).
        like: Any tensor with the working dtype and device. Inputs are converted if the function needs others.
        adjoint: Aᵀ; None to use autograd.
    """

    def __init__(
        self,
        function: MatrixVectorProduct,
        shape: Shape,
        like: Tensor,
        adjoint: MatrixVectorProduct | None = None,
    ) -> None:
        self.function, self.user_adjoint, self.shape = function, adjoint, shape
        self.like, self.is_complex = like.new_empty(0), shape[0] == 2
        generator = torch.Generator().manual_seed(0)
        x = torch.randn(3, *shape, generator=generator).to(like)
        with torch.no_grad():
            self._example_input, self._example_output = _find_supported_input(function, x[:1])
            self.has_complex_data = self._example_output.is_complex()
            self.output_shape = tuple(self._example_output.squeeze(0).shape) or (1,)
            self.data_shape = (*self.output_shape, 2) if self.has_complex_data else self.output_shape
            self._supports_batches = False
            y = self._call_forward(x)
            self._validate_linearity(x, y)
            w = torch.randn(y.shape, generator=generator).to(y)
            self._validate_adjoint(x, y, w)
            self._supports_batches = self._probe_batch_support(x, y, w)
            self.channelwise = self._probe_channelwise(x[:1], y[:1], generator)
        # Among many outputs one may cancel to zero by chance, but not for every image.
        is_measured = y.any(0, keepdim=True)
        self.valid_mask = None if is_measured.all() else is_measured.to(y)

    def forward(self, x: Tensor) -> Tensor:
        return LinearAutogradFunction.apply(x, self._call_forward, self._call_adjoint)

    def adjoint(self, y: Tensor) -> Tensor:
        return LinearAutogradFunction.apply(y, self._call_adjoint, self._call_forward)

    def _call_forward(self, x: Tensor) -> Tensor:
        if len(x) > 1 and not self._supports_batches:
            return torch.cat([self._call_forward(image) for image in x.split(1)])
        # A copy, in case the function works in place.
        y = self.function(x.detach().to(self._example_input, copy=True)).resolve_conj()
        return (torch.view_as_real(y) if self.has_complex_data else y).reshape(len(x), *self.data_shape).to(x)

    def _call_adjoint(self, y: Tensor) -> Tensor:
        if len(y) > 1 and not self._supports_batches:
            return torch.cat([self._call_adjoint(data) for data in y.split(1)])
        w = (
            (torch.complex(*y.unbind(-1)) if self.has_complex_data else y)
            .detach()
            .to(self._example_output, copy=True)
        )
        w = (
            w.reshape(self._example_output.shape)
            if len(y) == 1
            else w.reshape(len(y), *self._example_output.shape[1:])
        )
        if self.user_adjoint is not None:
            return self.user_adjoint(w).real.reshape(len(y), *self.shape).to(y)
        with torch.inference_mode(False), torch.enable_grad():
            x = self._example_input.new_zeros(len(y), *self.shape).requires_grad_()
            with _CloneInferenceTensors():
                output = self.function(x.clone())
            return torch.autograd.grad(output, x, w.clone())[0].to(y)

    def _validate_linearity(self, x: Tensor, y: Tensor) -> None:
        if not y.isfinite().all():
            raise InputError("The function gives NaN or infinity for a random image, so it is not linear.")
        if not y.any():
            raise InputError("The function gives only zeros, so nothing is measured.")
        # Large weights of both signs expose offsets, clipping and magnitudes.
        if not _is_close(self._call_forward(500 * x[:1] - 800 * x[1:2]), 500 * y[:1] - 800 * y[1:2]):
            raise InputError(
                "The function is not linear: f(a·u + b·v) differs from a·f(u) + b·f(v). "
                "Remove any offset, clipping, magnitude or noise from it."
            )

    def _validate_adjoint(self, x: Tensor, y: Tensor, w: Tensor) -> None:
        has_user_adjoint = self.user_adjoint is not None
        source, remedy = (
            ("The adjoint", "Omit `adjoint` to use autograd.")
            if has_user_adjoint
            else ("Autograd's adjoint", "Keep the function differentiable, or pass `adjoint`.")
        )
        try:
            adjoint_output = self._call_adjoint(w)
        except SHAPE_MISMATCH_ERRORS as error:
            raise InputError(f"{source} failed: {error} {remedy}") from error
        y, w, x, adjoint_output = (tensor.cpu().double().flatten(1) for tensor in (y, w, x, adjoint_output))
        # For unit normal u and w, ⟨Au, w⟩ is typically ‖Au‖.
        relative_error = ((y * w).sum(1) - (x * adjoint_output).sum(1)).norm() / y.norm()
        if not relative_error <= _TOLERANCE:
            raise InputError(
                f"{source} does not match the function: ⟨Au, w⟩ and ⟨u, Aᵀw⟩ differ by {relative_error:.1%}. {remedy}"
            )

    def _probe_batch_support(self, x: Tensor, y: Tensor, w: Tensor) -> bool:
        adjoint_output, self._supports_batches = self._call_adjoint(w), True
        try:
            return _is_close(self._call_forward(x), y) and _is_close(self._call_adjoint(w), adjoint_output)
        except SHAPE_MISMATCH_ERRORS:
            return False

    def _probe_channelwise(self, x: Tensor, y: Tensor, generator: torch.Generator) -> bool:
        """Only then does A commute with any mixing of the channels."""
        channels = self.shape[0]
        if self.is_complex or len(self.output_shape) < 2 or self.data_shape[0] != channels:
            return False
        mixing_matrix = torch.randn(channels, channels, generator=generator).to(x)
        return _is_close(
            self._call_forward((mixing_matrix @ x.flatten(2)).view_as(x)).flatten(2),
            mixing_matrix @ y.flatten(2),
        )


class _CloneInferenceTensors(torch.overrides.TorchFunctionMode):
    """Copies the tensors that were made under `torch.inference_mode`, which autograd cannot save."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def clone_if_inference(value: Any) -> Any:
            return value.clone() if isinstance(value, Tensor) and value.is_inference() else value

        return function(
            *map(clone_if_inference, args),
            **{key: clone_if_inference(value) for key, value in (kwargs or {}).items()},
        )


def _is_close(a: Tensor, b: Tensor) -> bool:
    scale = b.abs().max()
    return bool(((a - b) / scale).norm() <= _TOLERANCE * (b / scale).norm())


def _find_supported_input(function: MatrixVectorProduct, x: Tensor) -> tuple[Tensor, Tensor]:
    """x in the first dtype and on the first device that `function` accepts, and its output."""
    devices = [x.device, torch.device("cpu"), torch.accelerator.current_accelerator(check_available=True)]
    errors = []
    for device in dict.fromkeys(filter(None, devices)):
        for dtype in dict.fromkeys([x.dtype, torch.float32, torch.float64]):
            try:
                y = function(example_input := x.to(device, dtype, copy=True))
            except SHAPE_MISMATCH_ERRORS as error:
                errors.append(error)
                continue
            if not isinstance(y, Tensor):
                raise InputError(f"The function must return a tensor, not {type(y).__name__}.")
            return example_input, y
    raise InputError(f"The function failed on a tensor of shape {tuple(x.shape)}: {errors[0]}") from errors[0]


class Linear(Operator):
    """Any linear torch function. y is one output, with or without its axes of length 1, or a batch of them.

    Arguments:
        forward: A, on a real tensor (B, C, H, W). Its output may be complex, and of any shape.
        shape: The image's (H, W), (C, H, W) or (H, W, C). Two channels are a complex image's parts.
        adjoint: Aᵀ, if autograd cannot supply it or is slower.
    """

    def __init__(
        self, forward: MatrixVectorProduct, shape: Sequence[int], adjoint: MatrixVectorProduct | None = None
    ) -> None:
        if not callable(forward) or not (adjoint is None or callable(adjoint)):
            raise InputError("`forward` and `adjoint` must be callable. For a dense matrix, use Matrix.")
        self.map = FunctionMap(forward, parse_image_shape(shape)[0], torch.empty(0), adjoint)

    def for_data(self, y: Tensor) -> LinearMap:
        if y.shape[1:] != self.map.data_shape:
            raise InputError(f"The function gives shape {self.map.data_shape}, not {tuple(y.shape[1:])}.")
        return self._get_map(y)

    def for_image(self, x: Tensor) -> LinearMap:
        if x.shape[1:] != self.map.shape:
            raise InputError(f"The image's (C, H, W) is {tuple(x.shape[1:])}, not Linear's {self.map.shape}.")
        return self._get_map(x)

    def unpack_data(self, y: Tensor, from_numpy: bool) -> tuple[Tensor, bool]:
        shape = self.map.output_shape
        if y.is_complex() != self.map.has_complex_data:
            raise InputError("Either both the function's output and the data must be complex, or neither.")
        if from_numpy and y.ndim == len(shape) == 3 and y.shape != shape and y.movedim(-1, 0).shape == shape:
            y = y.movedim(-1, 0)
        batched = y.shape[1:] == shape and len(y) > 0
        if not batched and y.squeeze().shape != tuple(side for side in shape if side != 1):
            raise InputError(f"The function gives shape {shape}, but the data have shape {tuple(y.shape)}.")
        y = y.reshape(-1, *shape).resolve_conj()
        return torch.view_as_real(y) if y.is_complex() else y, batched

    def pack_data(self, y: Tensor) -> Tensor:
        y = torch.complex(*y.unbind(-1)) if self.map.has_complex_data else y
        return y.squeeze(0) if y.ndim > 1 else y

    def _get_map(self, like: Tensor) -> FunctionMap:
        if (like.dtype, like.device) == (self.map.like.dtype, self.map.like.device):
            return self.map
        return FunctionMap(self.map.function, self.map.shape, like, self.map.user_adjoint)
