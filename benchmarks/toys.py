"""Train both estimators on small Gaussian mixtures, and compare their samples with the exact posterior.

    python -m benchmarks.toys

Each figure is a mean over measurements sampled from the problem. The rows of the exact velocity show the
sampler's own error, and exact samples show the lower bound that the finite sample count sets.
"""

import argparse
import math
import time
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from firmflow import Matrix, samplers
from firmflow.flow import interpolant
from firmflow.flow.posterior import Estimator
from firmflow.measurement import Measurement
from firmflow.models.fused import EMBEDDING_WIDTH, FusedEstimator, Refiner
from firmflow.models.published import PublishedEstimator
from firmflow.numerics.broadcast import expand_for_broadcast
from firmflow.operators.base import LinearMap
from firmflow.oracles import Mixture
from firmflow.samplers import Schedule
from firmflow.training import losses
from firmflow.verification.wasserstein import compute_sliced_wasserstein

HIDDEN_WIDTH = 96
BATCH_SIZE = 256
LEARNING_RATE = 4e-3
MEASUREMENT_COUNT = 8
SAMPLE_COUNT = 1000
REFERENCE_SAMPLE_COUNT = 8000
DIRECTION_COUNT = 32
STEP_COUNTS = 4, 8, 16, 50
R_MAX = 4.0
R_MIN = 0.02

type LearnedEstimator = PublishedEstimator | FusedEstimator


@dataclass(frozen=True)
class ToyProblem:
    """A prior and an operator. `null_direction` spans the null space of A, if that is one-dimensional."""

    name: str
    prior: Mixture
    operator: LinearMap
    sigma: float
    null_direction: Tensor | None = None

    def sample_batch(self, count: int, generator: torch.Generator) -> tuple[Tensor, Measurement]:
        x = self.prior.draw(count, generator).float()
        noise = torch.randn(count, *self.operator.data_shape, generator=generator)
        return x, self.make_measurement(self.operator.forward(x) + self.sigma * noise)

    def make_measurement(self, y: Tensor) -> Measurement:
        return Measurement(y, self.operator, y.new_full((len(y),), self.sigma))


def make_toy_problems() -> list[ToyProblem]:
    def bind_matrix(a: Tensor) -> LinearMap:
        return Matrix(a, (1, a.shape[1])).for_image(torch.zeros(1, 1, 1, a.shape[1]))

    corners = torch.tensor([[-1.5, -1.5], [-1.5, 1.5], [1.5, -1.5], [1.5, 1.5]]).view(4, 1, 1, 2)
    first_coordinate = torch.tensor([[1.0, 0.0], [0.0, 0.0]])
    generator = torch.Generator().manual_seed(0)
    means = torch.randn(25, 1, 1, 10, generator=generator)
    rows = torch.linalg.qr(torch.randn(10, 2, generator=generator)).Q.T
    return [
        ToyProblem(
            "4 components in 2-D",
            Mixture(corners, 0.2**2),
            bind_matrix(first_coordinate),
            0.1,
            torch.tensor([[0.0, 1.0]]),
        ),
        ToyProblem("25 components in 10-D", Mixture(means, 0.2**2), bind_matrix(rows), 0.1),
    ]


def build_mlp(input_width: int, output_width: int) -> nn.Sequential:
    hidden = (layer for _ in range(2) for layer in (nn.Linear(HIDDEN_WIDTH, HIDDEN_WIDTH), nn.SiLU()))
    return nn.Sequential(
        nn.Linear(input_width, HIDDEN_WIDTH), nn.SiLU(), *hidden, nn.Linear(HIDDEN_WIDTH, output_width)
    )


class PlainMlp(nn.Module):
    """The published estimator's R_θ(x, x_t, t)."""

    def __init__(self, dimension: int) -> None:
        super().__init__()
        self.network = build_mlp(2 * dimension + 2, dimension)

    def forward(self, x: Tensor, x_t: Tensor, t: Tensor) -> Tensor:
        times = torch.stack([2 * t - 1, interpolant.compute_precision(t).log1p() / 4], 1)
        return x + self.network(torch.cat([x.flatten(1), x_t.flatten(1), times], 1)).view_as(x)


class MlpState(NamedTuple):
    """x_t, and s = (λ + 1)^−½, the size of a correction for data of unit variance."""

    x_t: Tensor
    correction_scale: Tensor
    log_std: Tensor | None = None


class FusedMlp(Refiner):
    """The fused estimator's R_θ."""

    def __init__(self, dimension: int) -> None:
        super().__init__()
        self.conditions = nn.Linear(EMBEDDING_WIDTH, 8)
        self.network = build_mlp(2 * dimension + 8, 2 * dimension)

    def get_initial_estimate(self, measurement: Measurement) -> Tensor:
        """Return Aᵀy. The default smooths the image, but neighbouring coordinates are unrelated here."""
        return measurement.operator.adjoint(measurement.y)

    def create_state(self, measurement: Measurement, x_t: Tensor, t: Tensor) -> MlpState:
        return MlpState(x_t, expand_for_broadcast((interpolant.compute_precision(t) + 1).rsqrt(), x_t))

    def forward(
        self, x: Tensor, z: Tensor, state: MlpState, embedding: Tensor, progress: float
    ) -> tuple[Tensor, MlpState]:
        features = torch.cat([x.flatten(1), state.x_t.flatten(1), self.conditions(embedding)], 1)
        correction, log_std = self.network(features).view(len(x), 2, *x.shape[1:]).unbind(1)
        return correction * state.correction_scale, state._replace(log_std=log_std)

    def predict_std(self, state: MlpState) -> Tensor:
        assert state.log_std is not None
        return state.log_std.exp() * state.correction_scale


def train_estimator(estimator: LearnedEstimator, toy: ToyProblem, step_count: int, tau_min: float) -> None:
    """Each estimator has its own time distribution and loss. The optimiser is the same."""
    generator = torch.Generator().manual_seed(1)
    optimiser = torch.optim.AdamW(estimator.parameters(), LEARNING_RATE, weight_decay=1e-4, fused=True)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, step_count)
    for step in range(step_count):
        x_1, measurement = toy.sample_batch(BATCH_SIZE, generator)
        x_0, t = torch.randn(x_1.shape, generator=generator), torch.empty(BATCH_SIZE)
        if isinstance(estimator, PublishedEstimator):
            t.uniform_(*losses.PUBLISHED_TIME_RANGE, generator=generator)
            condition_on = (
                estimator.condition_for_pretraining if step < 0.04 * step_count else estimator.given
            )
            loss = losses.compute_published_loss(
                condition_on(measurement)(interpolant.interpolate(x_0, x_1, t), t), x_1, t, tau_min
            )
        else:
            t = t.uniform_(-math.log(2 * R_MAX), -math.log(R_MIN / 2), generator=generator).sigmoid()
            t[: BATCH_SIZE // 8] = 0
            estimate = estimator.given(measurement)(interpolant.interpolate(x_0, x_1, t), t)
            loss = losses.compute_normalised_loss(estimate, x_1, t, measurement)
        optimiser.zero_grad()
        loss.mean().backward()
        nn.utils.clip_grad_norm_(estimator.parameters(), 1)
        optimiser.step()
        scheduler.step()


class PosteriorScorer:
    """Holds the measurements, source noise, directions and exact samples that every row is scored with."""

    def __init__(self, toy: ToyProblem) -> None:
        generator = torch.Generator().manual_seed(2)
        self.toy, (_, self.measurement) = toy, toy.sample_batch(MEASUREMENT_COUNT, generator)
        exact_samples = (
            toy.prior.given(self.measurement)
            .draw(REFERENCE_SAMPLE_COUNT + SAMPLE_COUNT, generator)
            .transpose(0, 1)
        )
        self.reference, self.exact_samples = exact_samples.split([REFERENCE_SAMPLE_COUNT, SAMPLE_COUNT], 1)
        self.x_0 = torch.randn(self.exact_samples.shape, generator=generator)
        self.directions = torch.randn(DIRECTION_COUNT, exact_samples.shape[-1], generator=generator)

    @torch.no_grad()
    def sample_posteriors(self, estimator: Estimator, schedule: Schedule) -> Tensor:
        # An oracle broadcasts one y over all its samples, which avoids most of its computation.
        copy_count = 1 if isinstance(estimator, Mixture) else SAMPLE_COUNT
        posteriors = (
            estimator.given(self.toy.make_measurement(y.expand(copy_count, -1))) for y in self.measurement.y
        )
        return torch.stack(
            [samplers.integrate(p, x, schedule) for p, x in zip(posteriors, self.x_0, strict=True)]
        )

    def format_distances(self, samples: Tensor) -> str:
        """Format the sliced W₁, followed in brackets by W₁ along `null_direction`."""

        def compute_distance(directions: Tensor) -> float:
            pairs = zip(samples.flatten(2), self.reference.flatten(2), strict=True)
            return sum(compute_sliced_wasserstein(*pair, directions) for pair in pairs) / MEASUREMENT_COUNT

        suffix = (
            "" if self.toy.null_direction is None else f" ({compute_distance(self.toy.null_direction):.3f})"
        )
        return f"{compute_distance(self.directions):.3f}{suffix}"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--updates", type=int, default=2500, help="training steps for each estimator")
    parser.add_argument(
        "--tau-min", type=float, default=0.1, help="of the published loss; 1 removes its weight"
    )
    options = parser.parse_args()
    schedule_builders = {
        "equal": Schedule.from_equal_steps,
        "default": lambda steps: Schedule.geometric(steps, R_MAX, R_MIN),
    }
    for toy in make_toy_problems():
        torch.manual_seed(0)
        dimension, scorer = toy.operator.shape[-1], PosteriorScorer(toy)
        learned: dict[str, LearnedEstimator] = {
            "published": PublishedEstimator(PlainMlp(dimension)),
            "fused": FusedEstimator(FusedMlp(dimension), 3, 3),
        }
        print(f"\n{toy.name}. Exact samples: {scorer.format_distances(scorer.exact_samples)}")
        for name, model in learned.items():
            start_time = time.process_time()
            train_estimator(model, toy, options.updates, options.tau_min)
            print(f"Trained the {name} estimator in {time.process_time() - start_time:.0f} s of CPU time")
        print("\n| Estimator | Sampler |", " | ".join(f"N = {steps}" for steps in STEP_COUNTS), "|")
        print("|---" * (2 + len(STEP_COUNTS)) + "|")
        estimators: dict[str, Estimator] = {"exact": toy.prior, **learned}
        for name, estimator in estimators.items():
            for sampler, build_schedule in schedule_builders.items():
                scores = (
                    scorer.format_distances(scorer.sample_posteriors(estimator, build_schedule(steps)))
                    for steps in STEP_COUNTS
                )
                print(f"| {name} | {sampler} |", " | ".join(scores), "|", flush=True)


if __name__ == "__main__":
    main()
