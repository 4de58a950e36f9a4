"""The division of a batch into parts that are restored independently, each with its own range and noise."""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby, product
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from firmflow.blind.channels import are_channels_unrelated, is_colour_mosaic
from firmflow.numerics.broadcast import select_broadcast
from firmflow.operators.convolution import ConvolutionMap
from firmflow.restoration.input_batch import InputBatch

type Index = tuple[slice, slice, slice, slice]
type _Structure = Literal["joint", "grey as RGB", "separate channels", "mosaic"]

_ALL = slice(None)
_STRIP_HEIGHT = 64
_MOSAIC_NOTICE = "The image is a 2×2 colour mosaic, so its four planes were restored separately."


class Group(NamedTuple):
    """A part of a batch that fits one network call.

    Attributes:
        y_index: Its images, channels, rows and columns in y.
        output_index: The same in the output. Where three channels are equal, one is restored and fills all three.
        part_index: Its position among the groups of the same images.
        weight: Its fraction of each selected channel's pixels.
        notices: One sentence for any structure that was detected in the data.
    """

    batch: InputBatch
    y_index: Index = _ALL, _ALL, _ALL, _ALL
    output_index: Index = _ALL, _ALL, _ALL, _ALL
    part_index: int = 0
    weight: float = 1.0
    notices: tuple[str, ...] = ()


def split_into_groups(batch: InputBatch, rgb: bool | None, single_images: bool) -> Iterator[Group]:
    """Yield the groups of consecutive images with one structure.

    Arguments:
        rgb: Whether three channels are red, green and blue; None to decide from each image.
        single_images: Put each image in its own group, so that it has its own time schedule and kind of noise.
    """
    if (operator := batch.operator.as_convolution()) is None:
        yield from _split_slices(batch)
        return
    max_count = (
        1 if single_images else max(1, (batch.max_tile_size // 2) ** 2 // math.prod(operator.shape[1:]))
    )
    keys = (
        (_find_structure(image, mask, operator, rgb), i // max_count)
        for i, (image, mask) in enumerate(zip(batch.y, batch.get_valid_masks(), strict=True))
    )
    start = 0
    for (structure, _), members in groupby(keys):
        images = slice(start, start := start + len(list(members)))
        for part_index, (channels, rows, columns) in enumerate(_list_parts(structure, operator.shape[0])):
            y_index = images, slice(1) if structure == "grey as RGB" else channels, rows, columns
            y = batch.y[y_index]
            mask = None if operator.mask is None else select_broadcast(operator.mask, y_index)
            convolution = operator.convolution.select_kernels(images, channels)
            part = replace(
                batch,
                y=y,
                operator=ConvolutionMap(convolution, (y.shape[1], y.shape[2], y.shape[3]), mask),
            )
            weight = y[0, 0].numel() / batch.y[0, 0].numel()
            notices = (_MOSAIC_NOTICE,) if structure == "mosaic" else ()
            yield Group(part, y_index, (images, channels, rows, columns), part_index, weight, notices)


def _split_slices(batch: InputBatch) -> Iterator[Group]:
    """Bound the network's memory for a stack of slices, if the operator can select them."""
    max_count = max(1, batch.max_tile_size**2 // math.prod(batch.operator.shape[1:]))
    for start in range(0, len(batch.y), max_count):
        index = slice(start, start + max_count), _ALL, _ALL, _ALL
        if (operator := batch.operator.select_images(index[0])) is None:
            yield Group(batch)
            return
        yield Group(replace(batch, y=batch.y[index], operator=operator), index, index)


def _list_parts(structure: _Structure, channel_count: int) -> list[tuple[slice, slice, slice]]:
    match structure:
        case "separate channels":
            return [(slice(channel, channel + 1), _ALL, _ALL) for channel in range(channel_count)]
        case "mosaic":
            return [
                (_ALL, slice(top, None, 2), slice(left, None, 2)) for top, left in product(range(2), repeat=2)
            ]
        case _:
            return [(_ALL, _ALL, _ALL)]


def _find_structure(
    image: Tensor, mask: Tensor | None, operator: ConvolutionMap, rgb: bool | None
) -> _Structure:
    if len(image) == 1:
        is_mosaic = operator.is_unfiltered and is_colour_mosaic(image[0], None if mask is None else mask[0])
        return "mosaic" if is_mosaic else "joint"
    if len(image) != 3 or rgb is False:
        return "separate channels"
    if operator.channelwise and _has_equal_channels(image, mask):
        return "grey as RGB"
    is_rgb = rgb or image.dtype == torch.uint8 or not are_channels_unrelated(image, mask)
    return "joint" if is_rgb else "separate channels"


def _has_equal_channels(image: Tensor, mask: Tensor | None) -> bool:
    for top in range(0, image.shape[1], _STRIP_HEIGHT):
        rows = slice(top, top + _STRIP_HEIGHT)
        red, green, blue = image[:, rows]
        differs = (red != green) | (red != blue)
        if (differs if mask is None else differs & mask[0, rows]).any():
            return False
    return True
