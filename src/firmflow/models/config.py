"""The configuration from which a model's estimator is built. Its fields are a recipe's `[model]` keys."""

from dataclasses import dataclass
from typing import Any, ClassVar, Literal

MAX_LEVEL_COUNT = 8
MAX_WIDTH = 1024
MAX_ITERATIONS = 100
MAX_STAGES = 16


@dataclass(frozen=True)
class ModelConfig:
    """Everything that is needed to build a model's estimator.

    Attributes:
        estimator: "fused" is the default and "published" the paper's.
        widths: The U-Net's channel count at each level, from half resolution down.
        rounds: K, the number of unrolled iterations.
        global_rounds: The fused estimator's K for operators that are not local, such as MRI and CT.
        rho: The published estimator's ρ.
        beta: The published estimator's β.
        range: The two values that map to −1 and 1, if they are fixed and not estimated from each image.
        aliased_rounds: The fused estimator's K for downsampling that aliases, if that differs from `rounds`.
        stages: The number of U-Nets that the fused estimator's iterations are divided among. None means one.
        noise_maps: Whether the fused estimator is conditioned on maps of the noise, and not only on σ.
        corrections: Whether the fused estimator has the post-filter and the two corrections of its std.
            They help a briefly trained network. Fine-tuning keeps the starting model's value of both flags.
    """

    __pydantic_config__: ClassVar[Any] = {"extra": "forbid"}

    estimator: Literal["fused", "published"] = "fused"
    widths: tuple[int, ...] = (48, 64, 96, 96)
    rounds: int = 4
    global_rounds: int = 9
    rho: float = 0.01
    beta: float = 0.5
    range: tuple[float, float] | None = None
    aliased_rounds: int | None = None
    stages: int | None = None
    noise_maps: bool = True
    corrections: bool = True

    def __post_init__(self) -> None:
        if not 1 <= len(self.widths) <= MAX_LEVEL_COUNT or not all(1 <= w <= MAX_WIDTH for w in self.widths):
            raise ValueError(
                f"widths must be 1 to {MAX_LEVEL_COUNT} integers from 1 to {MAX_WIDTH}, got {self.widths}."
            )
        for name, count, limit in (
            ("rounds", self.rounds, MAX_ITERATIONS),
            ("global_rounds", self.global_rounds, MAX_ITERATIONS),
            ("aliased_rounds", self.aliased_rounds, MAX_ITERATIONS),
            ("stages", self.stages, MAX_STAGES),
        ):
            if count is not None and not 1 <= count <= limit:
                raise ValueError(f"{name} must be from 1 to {limit}, got {count}.")
        if self.rho <= 0:
            raise ValueError(f"rho must be greater than 0, got {self.rho}.")
        if self.range is not None and self.range[0] >= self.range[1]:
            raise ValueError(f"range must be (low, high) with low < high, got {self.range}.")

    def has_std(self, samples: int) -> bool:
        """Whether a result has a standard deviation. The published estimator's comes only from samples."""
        return self.estimator == "fused" or samples > 1

    @property
    def stride(self) -> int:
        """The network is equivariant to shifts by a multiple of this many pixels."""
        return 2 ** max(2, len(self.widths))
