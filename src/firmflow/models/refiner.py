"""R_θ for images: U-Nets with one level for each octave, and the head that predicts the standard deviation.

Each level reads its own octave's features, pixel-unshuffled to half resolution, and corrects that octave by

    s·(a + g·detail + g′·residual)

where the residual is x_t's. The gates g and g′ let the network remove noise, and take detail from x_t, without
copying either through its layers.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from firmflow.measurement import Measurement, noise_bands
from firmflow.models import octaves
from firmflow.models.colour import CHANNELS_BY_KIND, get_image_kind, rotate_phase
from firmflow.models.config import ModelConfig
from firmflow.models.fused import EMBEDDING_WIDTH, Refiner
from firmflow.models.unet import (
    UNet,
    apply_soft_rms_norm,
    make_conv,
    pad_to_multiple,
    pixel_shuffle,
    pixel_unshuffle,
    zero_parameters,
)
from firmflow.numerics import filters
from firmflow.numerics.broadcast import expand_for_broadcast

_STD_HEAD_WIDTH = 32
# Padding the finest features to this multiple saves the U-Net a copy of its largest tensor.
_FINEST_MULTIPLE = 4
# Optimiser noise in the output layers goes directly into the image, so their outputs are scaled down.
_OUTPUT_SCALE = 0.4
# For the detail and for x_t's residual, which is weak at small t and needs a larger gate.
_GATE_SCALES = 1, 3


@dataclass(frozen=True)
class RefinerState:
    """What the iterations of one estimate share. Channels that are restored as grey planes count as images.

    Attributes:
        std_unit: The unit of the predicted standard deviation.
        map_features: The input layers' response to the maps of missing pixels, clipping and noise, if any.
        phase: A complex image's smooth phase, as a unit complex number. It is removed before the network.
        feature_maps: The previous iteration's output features at each level.
    """

    measurement: Measurement
    kind: str
    x_t: Tensor
    t: Tensor
    scales: list[octaves.OctaveScale]
    std_unit: Tensor
    map_features: Tensor | None
    phase: Tensor | None
    feature_maps: Sequence[Tensor] = ()


class IOLayers(nn.Module):
    """The input and output layers for one kind of image."""

    def __init__(self, channels: int, widths: Sequence[int]) -> None:
        super().__init__()
        input_width = 4 * octaves.FEATURE_COUNT * channels
        self.input_convs = nn.ModuleList(
            make_conv(input_width, width, gain=1 if i else 1.4) for i, width in enumerate(widths)
        )
        self.output_convs = nn.ModuleList(make_conv(width, 12 * channels, gain=0.05) for width in widths)
        self.log_std = make_conv(_STD_HEAD_WIDTH, 4 * channels, gain=0.05)


class Stage(nn.Module):
    """A U-Net, and the layers through which it reads the previous iteration's features."""

    def __init__(self, widths: Sequence[int]) -> None:
        super().__init__()
        self.recurrent_convs = nn.ModuleList(make_conv(width, width, 1, gain=0.3) for width in widths)
        self.unet = UNet(widths, EMBEDDING_WIDTH)

    def forward(self, inputs: list[Tensor], previous: Sequence[Tensor], embedding: Tensor) -> list[Tensor]:
        """Return each level's features. `inputs` are modified in place; `previous` may be empty."""
        for h, conv, features in zip(inputs, self.recurrent_convs, previous, strict=False):
            h.add_(conv(features))
        return [apply_soft_rms_norm(h) for h in self.unet(inputs, embedding)]


class ImageRefiner(Refiner):
    """The stages serve every kind of image, and the input and output layers serve every stage."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        widths = config.widths
        self.level_count = len(widths)
        self.uses_noise_maps = config.noise_maps
        self.io_layers = nn.ModuleDict(
            {kind: IOLayers(channels, widths) for kind, channels in CHANNELS_BY_KIND.items()}
        )
        self.mask_conv = nn.Conv2d(4 * octaves.MASK_MAP_COUNT, widths[0], 3, padding=1, bias=False)
        self.stages = nn.ModuleList(Stage(widths) for _ in range(config.stages or 1))
        self.std_head = make_conv(widths[0], _STD_HEAD_WIDTH)
        self.noise_conv = zero_parameters(nn.Conv2d(noise_bands.BAND_COUNT, widths[0], 1, bias=False))

    def create_state(self, measurement: Measurement, x_t: Tensor, t: Tensor) -> RefinerState:
        log_ratio = measurement.log_noise_ratio if self.uses_noise_maps else None
        scales = list(octaves.compute_scales(measurement, t, self.level_count, log_ratio))
        std_unit, map_features, phase = scales[0].posterior_std, None, None
        if (mask_maps := octaves.compute_mask_maps(measurement, t, scales[0])) is not None:
            map_features = self.mask_conv(pixel_unshuffle(mask_maps, _FINEST_MULTIPLE))
        if log_ratio is not None:
            total_log_ratio = noise_bands.compute_total_variance(log_ratio).log() / 2
            std_unit = octaves.compute_scale(measurement, t, 0, total_log_ratio).posterior_std
            resized = pad_to_multiple(octaves.resize_noise_map(log_ratio, measurement, 1))
            noise_features = self.noise_conv(resized.contiguous(memory_format=torch.channels_last))
            map_features = noise_features if map_features is None else map_features.add_(noise_features)
        if measurement.operator.is_complex:
            smoothed = torch.complex(*filters.smooth_wide(measurement.initial_estimate).split(1, 1))
            phase = (1j * smoothed.angle()).exp()
        kind = get_image_kind(measurement.operator)
        plane_count = x_t.shape[1] // CHANNELS_BY_KIND[kind]
        scales = [octaves.OctaveScale(*(_repeat_rows(part, plane_count) for part in s)) for s in scales]
        map_features = None if map_features is None else _repeat_rows(map_features, plane_count)
        return RefinerState(measurement, kind, x_t, t, scales, std_unit, map_features, phase)

    def forward(
        self, x: Tensor, z: Tensor, state: RefinerState, embedding: Tensor, progress: float
    ) -> tuple[Tensor, RefinerState]:
        channels = CHANNELS_BY_KIND[state.kind]
        parts = [x, x - z]
        if state.t.any():
            t = expand_for_broadcast(state.t, x)
            parts.append(torch.addcmul(state.x_t, -t, x) / (1 - t))
        if state.phase is not None:
            parts = [rotate_phase(part, state.phase.conj()) for part in parts]
        parts = [part.reshape(-1, channels, *x.shape[2:]) for part in parts]
        inputs, gated_features, units = self._encode_octaves(parts, state)
        if state.map_features is not None:
            inputs[0].add_(state.map_features)
        stage = self.stages[int(progress * (len(self.stages) - 1) + 0.5)]
        feature_maps = stage(inputs, state.feature_maps, _repeat_rows(embedding, x.shape[1] // channels))
        correction = self._decode_octaves(feature_maps, gated_features, units, state).reshape(x.shape)
        if state.phase is not None:
            correction = rotate_phase(correction, state.phase)
        return correction, replace(state, feature_maps=feature_maps)

    def predict_std(self, state: RefinerState) -> Tensor:
        log_std = self._get_io_layers(state).log_std(F.silu(self.std_head(state.feature_maps[0])))
        relative_std = ((_OUTPUT_SCALE * pixel_shuffle(log_std, state.x_t)).clamp(-8, 8) - 0.5).exp()
        std = relative_std.reshape(state.x_t.shape) * state.std_unit
        if state.phase is None:
            return std
        return std.square().lerp(std.flip(1).square(), state.phase.imag.square()).sqrt()

    def _get_io_layers(self, state: RefinerState) -> IOLayers:
        return cast(IOLayers, self.io_layers[state.kind])

    def _encode_octaves(
        self, parts: list[Tensor], state: RefinerState
    ) -> tuple[list[Tensor], list[Sequence[Tensor]], list[Tensor]]:
        """Return each level's input, the features that its gates multiply, and the unit of its correction."""
        inputs, gated_features, units = [], list[Sequence[Tensor]](), []
        convs = cast(Sequence[nn.Conv2d], self._get_io_layers(state).input_convs)
        for octave, (conv, scale) in enumerate(zip(convs, state.scales, strict=True)):
            parts = [filters.downsample(part, 2) for part in parts] if octave else parts
            features, unit = octaves.compute_features(parts, scale, octave > 0 and state.kind == "colour")
            features = pixel_unshuffle(features, 2 if octave else _FINEST_MULTIPLE)
            # At t = 0 the last feature is zero, so its weights are skipped.
            inputs.append(F.conv2d(features, conv.weight[:, : features.shape[1]], conv.bias, padding=1))
            gated_features.append(features.split(4 * CHANNELS_BY_KIND[state.kind], 1)[1::2])
            units.append(_OUTPUT_SCALE * unit)
        return inputs, gated_features, units

    def _decode_octaves(
        self,
        feature_maps: list[Tensor],
        gated_features: list[Sequence[Tensor]],
        units: list[Tensor],
        state: RefinerState,
    ) -> Tensor:
        """Return the sum of the octaves' corrections, at full resolution."""
        convs = cast(Sequence[nn.Conv2d], self._get_io_layers(state).output_convs)
        total: Tensor | None = None
        for conv, h, gated, unit in reversed(
            list(zip(convs, feature_maps, gated_features, units, strict=True))
        ):
            used = slice(4 * CHANNELS_BY_KIND[state.kind] * (1 + len(gated)))
            output = F.conv2d(h, conv.weight[used], cast(Tensor, conv.bias)[used], padding=1)
            band, *gates = output.chunk(1 + len(gated), 1)
            for gate, feature, gate_scale in zip(gates, gated, _GATE_SCALES, strict=False):
                band = torch.addcmul(band, gate, feature, value=gate_scale)
            band = pixel_shuffle(band, unit)
            total = (
                band * unit if total is None else torch.addcmul(filters.upsample(total, 2, band), band, unit)
            )
        return cast(Tensor, total)


def _repeat_rows(batch: Tensor, count: int) -> Tensor:
    return batch if count == 1 else batch.repeat_interleave(count, 0)
