"""The ablation's variants: the published method, a network with no solve, and firmflow with one part removed.

A part is removed by patching the package while the variant is trained and scored. Except for the post-filter,
a removed part is still computed, so a variant measures its contribution at an equal cost per step.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from unittest.mock import patch

import torch

from firmflow.models import colour, corrections, fused, octaves, refiner
from firmflow.models.published import PublishedEstimator
from firmflow.training import losses, objective


@dataclass(frozen=True)
class Variant:
    """Overrides of the default model configuration and recipe, and a factory of the patch's context."""

    config: dict[str, Any] = field(default_factory=dict)
    recipe: dict[str, Any] = field(default_factory=dict)
    apply_patch: Callable[[], AbstractContextManager] = nullcontext


def _make_wrapper_patch(
    owner: object, name: str, wrapper: Callable[..., Any]
) -> Callable[[], AbstractContextManager]:
    """Return a patch that replaces `owner.name` with `wrapper`, whose first argument is the original."""
    original = getattr(owner, name)
    return partial(patch.object, owner, name, lambda *args, **kwargs: wrapper(original, *args, **kwargs))


def _solve_without_x_t(solve, self, z, mu, lam, x_t_term):
    return solve(self, z, mu, 0 * lam, None)


def _disable_final_solve(compute_nominal_mu, *args):
    *iteration_mus, final_mu = compute_nominal_mu(*args)
    return torch.stack([*iteration_mus, 1e6 * final_mu])


def _disable_coarse_octaves(compute_scales, *args):
    """The coarse levels receive their downsampled x without its detail, and output no correction."""
    finest, *coarse = compute_scales(*args)
    return [
        finest,
        *(
            octaves.OctaveScale(0 * posterior_std, 1e6 * smoothed_std, 0 * x_t_weight)
            for posterior_std, smoothed_std, x_t_weight in coarse
        ),
    ]


def _use_published_loss(compute_normalised_loss, estimate, x_1, t, measurement, weight=None):
    return losses.compute_published_loss(estimate, x_1, t)


@contextmanager
def _use_rgb_basis() -> Iterator[None]:
    """Use RGB instead of luminance and chroma, with one μ for all three channels."""
    always_false = property(lambda _: False, lambda *_: None)
    with (
        patch.object(colour, "_BASIS", torch.eye(3)),
        patch.object(fused.FusedSolver, "by_channel", always_false, create=True),
    ):
        yield


@contextmanager
def _use_direct_regression() -> Iterator[None]:
    """Map Aᵀy to the image in one network call, trained only on the squared error at t = 0."""
    with (
        patch.object(PublishedEstimator, "given", PublishedEstimator.condition_for_pretraining),
        patch.object(losses, "PUBLISHED_TIME_RANGE", (0, 0)),
    ):
        yield


PUBLISHED_CONFIG = {"estimator": "published", "rounds": 5}
ADAMW_RECIPE = {"optimiser": "adamw", "weight_decay": 1e-4}
VARIANTS = {
    "published": Variant(PUBLISHED_CONFIG, ADAMW_RECIPE | {"rate": 1e-3}),
    "published-high-rate": Variant(PUBLISHED_CONFIG, ADAMW_RECIPE | {"rate": 3e-3}),
    "published-muon": Variant(PUBLISHED_CONFIG),
    "no-solve": Variant(PUBLISHED_CONFIG, apply_patch=_use_direct_regression),
    "ours": Variant(),
    "ours-seed-1": Variant(recipe={"seed": 1}),
    "no-x_t-in-solve": Variant(
        apply_patch=_make_wrapper_patch(fused.FusedSolver, "__call__", _solve_without_x_t)
    ),
    "no-final-solve": Variant(
        apply_patch=_make_wrapper_patch(fused, "_compute_nominal_mu", _disable_final_solve)
    ),
    "no-opponent-basis": Variant(apply_patch=_use_rgb_basis),
    "no-coarse-octaves": Variant(
        apply_patch=_make_wrapper_patch(octaves, "compute_scales", _disable_coarse_octaves)
    ),
    "no-gates": Variant(apply_patch=partial(patch.object, refiner, "_GATE_SCALES", (0, 0))),
    "no-post-filter": Variant(
        apply_patch=partial(
            patch.object, corrections.CorrectedRefiner, "postprocess", fused.Refiner.postprocess
        )
    ),
    "no-normalised-loss": Variant(
        apply_patch=_make_wrapper_patch(losses, "compute_normalised_loss", _use_published_loss)
    ),
    "no-examples-at-0": Variant(apply_patch=partial(patch.object, objective, "_FRACTION_AT_ZERO", 0)),
    "no-muon": Variant(recipe=ADAMW_RECIPE | {"rate": 1e-3}),
}
