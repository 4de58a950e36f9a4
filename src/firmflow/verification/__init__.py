"""Numerical checks of firmflow's theory, on two-dimensional problems with exact solutions."""

import torch

from firmflow.verification import continuity, divergence_free, flow, losses, proposition, velocity
from firmflow.verification.check import Check
from firmflow.verification.plots import save_plots

__all__ = ["Check", "save_plots", "verify"]


def verify() -> list[Check]:
    """Run every check. The results are deterministic."""
    with torch.inference_mode(False), torch.enable_grad():
        return [
            velocity.check_stacked_mean(),
            velocity.check_average_velocity(),
            proposition.check_minimiser(),
            proposition.check_wrong_sigma(),
            continuity.check_pointwise(),
            continuity.check_weak_form(),
            continuity.check_weak_form(point_masses=True),
            losses.check_loss_gap(),
            losses.check_equal_gradients(),
            divergence_free.check_density_invariance(),
            flow.check_final_distribution(),
            flow.check_convergence_order(multistep=False),
            flow.check_convergence_order(multistep=True),
        ]
