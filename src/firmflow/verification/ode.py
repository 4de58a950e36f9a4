"""A reference solution of dx/dt = v, by SciPy's adaptive Runge–Kutta method of order 8."""

from collections.abc import Sequence

import numpy as np
import torch
from scipy.integrate import solve_ivp
from torch import Tensor

from firmflow.verification.problems import Field, expand_time


def integrate_trajectories(field: Field, x: Tensor, times: Sequence[float]) -> Tensor:
    """Integrate `field` from the points x at `times[0]`, and return their positions, (times, N, 2)."""

    def compute_derivative(t: float, flat_state: np.ndarray) -> np.ndarray:
        return field(torch.from_numpy(flat_state).view(x.shape), expand_time(t, x)).flatten().numpy()

    solution = solve_ivp(
        compute_derivative,
        (times[0], times[-1]),
        x.flatten().numpy(),
        "DOP853",
        times,
        rtol=1e-10,
        atol=1e-10,
    )
    return torch.from_numpy(solution.y.T).unflatten(1, x.shape)
