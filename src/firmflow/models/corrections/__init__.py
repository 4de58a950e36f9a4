"""The refiner of models with `corrections`, which includes every fused model of formats 1 to 3.

It adds three closed-form parts that a briefly trained network does not learn: an edge-aware post-filter, a
larger std under a blur with spectral nulls, and a larger std in holes and near unknown borders.
"""

from torch import Tensor

from firmflow.models.colour import CHANNELS_BY_KIND, rotate_phase, to_opponent
from firmflow.models.config import ModelConfig
from firmflow.models.corrections.blur_std_scale import BlurStdScale
from firmflow.models.corrections.hole_std import compute_hole_std
from firmflow.models.corrections.post_filter import EdgeAwarePostFilter
from firmflow.models.holes import Holes
from firmflow.models.refiner import ImageRefiner, RefinerState
from firmflow.numerics.broadcast import expand_for_broadcast


class CorrectedRefiner(ImageRefiner):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        self.post_filter = EdgeAwarePostFilter(config.widths[0])
        self.blur_std_scale = BlurStdScale()

    def postprocess(self, z: Tensor, state: RefinerState) -> Tensor:
        context = state.feature_maps[0], state.scales[0].smoothed_std[:, :1]
        if state.phase is not None:
            return rotate_phase(self.post_filter(rotate_phase(z, state.phase.conj()), *context), state.phase)
        planes = z.reshape(-1, CHANNELS_BY_KIND[state.kind], *z.shape[2:])
        return self.post_filter(planes, *context).reshape(z.shape)

    def predict_std(self, state: RefinerState) -> Tensor:
        measurement, std = state.measurement, super().predict_std(state)
        std = std * expand_for_broadcast(self.blur_std_scale(measurement, state.t), std)
        if (density := measurement.operator.sampling_density) is None:
            return std
        holes = Holes.from_sampling_density(to_opponent(measurement.initial_estimate), density)
        return std if holes is None else std.hypot(compute_hole_std(holes, measurement, state.t))
