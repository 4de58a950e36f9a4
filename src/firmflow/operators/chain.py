"""Several operators applied in order."""

from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor

from firmflow.errors import InputError
from firmflow.operators.base import LinearMap, Operator, Region, Tileable
from firmflow.operators.imaging import ConvolutionOperator
from firmflow.operators.spectrum import Spectrum

type Operators = Operator | Sequence[Operator] | None


def combine_operators(operators: Operators) -> Operator:
    """One operator for a list. Blurs, downsampling and masks are merged, which preserves their fast solve."""
    if operators is None or isinstance(operators, Operator):
        return operators or ConvolutionOperator()
    if not isinstance(operators, list | tuple) or not all(isinstance(item, Operator) for item in operators):
        raise InputError(
            f"`operator` must be Blur(kernel), Downsample(2), another Operator or a list of operators, "
            f"but this {type(operators).__name__} is none of these."
        )
    stages: list[Operator] = []
    for operator in operators:
        last = stages[-1] if stages else None
        if (
            isinstance(last, ConvolutionOperator)
            and isinstance(operator, ConvolutionOperator)
            and (last.missing_mask is None or operator.convolution.is_identity)
        ):
            stages[-1] = last.compose(operator)
        else:
            stages.append(operator)
    return Chain(stages) if len(stages) > 1 else next(iter(stages), ConvolutionOperator())


def bind_operator(operator: Operator, y: Tensor, like: Tensor | None = None) -> LinearMap:
    """The map that gave the batch y, with y's NaNs and infinities marked as missing.

    Arguments:
        like: A tensor with the working dtype and device; None to use y's. A convolution ignores it, because
            y may be too large to convert. Its `crop_to_region` converts each tile instead.
    """
    if isinstance(operator, ConvolutionOperator):
        return operator.for_data(y)
    y = y if like is None else y.to(like)
    linear_map = operator.for_data(y)
    if (finite := y.isfinite()).all():
        return linear_map
    valid_mask = linear_map.apply_mask(finite.to(y))
    if not valid_mask.flatten(1).any(1).all():
        raise InputError("Every measured value is NaN or infinite.")
    return (
        linear_map
        if valid_mask.equal(linear_map.apply_mask(torch.ones_like(y)))
        else MaskedMap(linear_map, valid_mask)
    )


class Chain(Operator):
    """Operators that cannot be merged, applied in order."""

    def __init__(self, stages: Sequence[Operator]) -> None:
        self.stages = tuple(stages)

    def for_data(self, y: Tensor) -> LinearMap:
        maps = [self.stages[-1].for_data(y)]
        for stage in self.stages[-2::-1]:
            maps.insert(0, stage.for_data(y.new_zeros(len(y), *_require_known_borders(maps[0]).shape)))
        return ChainMap(maps)

    def for_image(self, x: Tensor) -> LinearMap:
        maps = [self.stages[0].for_image(x)]
        for stage in self.stages[1:]:
            maps.append(
                _require_known_borders(
                    stage.for_image(x.new_zeros(len(x), *_require_image_shape(maps[-1].data_shape)))
                )
            )
        return ChainMap(maps)

    def unpack_data(self, y: Tensor, from_numpy: bool) -> tuple[Tensor, bool]:
        return self.stages[-1].unpack_data(y, from_numpy)

    def pack_data(self, y: Tensor) -> Tensor:
        return self.stages[-1].pack_data(y)


def _require_known_borders(stage: LinearMap) -> LinearMap:
    if stage.output_region != (slice(0, stage.shape[1]), slice(0, stage.shape[2])):
        raise InputError('Only the first operator in a list can have unknown borders. Use border="periodic".')
    return stage


def _require_image_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    if len(shape) != 3:
        raise InputError(f"An operator whose output {shape} is not an image must be the last in a list.")
    return shape


class ChainMap(LinearMap):
    """The composition of `maps`, of which the first acts on x."""

    def __init__(self, maps: Sequence[LinearMap]) -> None:
        self.maps = tuple(maps)
        first, last = maps[0], maps[-1]
        self.shape, self.like = first.shape, first.like
        self.data_shape, self.valid_mask = last.data_shape, last.valid_mask
        self.data_domain, self.has_hermitian_data = last.data_domain, last.has_hermitian_data
        self.channelwise = all(stage.channelwise for stage in maps)
        self.is_complex = any(stage.is_complex for stage in maps)

    @property
    def output_region(self) -> Region:
        return self.maps[0].output_region

    def forward(self, x: Tensor) -> Tensor:
        for stage in self.maps:
            x = stage.forward(x)
        return x

    def adjoint(self, y: Tensor) -> Tensor:
        for stage in reversed(self.maps):
            y = stage.adjoint(y)
        return y


class MaskedMap(ChainMap):
    """`inner_map`, measured only at the entries where `valid_mask`, (B, *data_shape), is 1."""

    valid_mask: Tensor

    def __init__(self, inner_map: LinearMap, valid_mask: Tensor) -> None:
        super().__init__([inner_map])
        self.valid_mask, self.channelwise = valid_mask, False
        self.is_local, self.is_aliased = inner_map.is_local, inner_map.is_aliased
        self.preserves_constants = inner_map.preserves_constants

    @cached_property
    def spectrum(self) -> Spectrum:
        return self.maps[0].spectrum

    def as_tileable(self) -> Tileable | None:
        tileable = self.maps[0].as_tileable()
        return None if tileable is None else _MaskedTileable(tileable, self.valid_mask)

    def forward(self, x: Tensor) -> Tensor:
        return self.apply_mask(super().forward(x))

    def adjoint(self, y: Tensor) -> Tensor:
        return super().adjoint(self.apply_mask(y))


class _MaskedTileable:
    """Crops a tileable map and its mask together."""

    def __init__(self, tileable: Tileable, valid_mask: Tensor) -> None:
        self.tileable, self.valid_mask = tileable, valid_mask
        self.halo, self.scale_factor = tileable.halo, tileable.scale_factor

    def crop_to_region(self, region: Region, like: Tensor) -> LinearMap:
        return MaskedMap(self.tileable.crop_to_region(region, like), self.valid_mask[(..., *region)].to(like))
