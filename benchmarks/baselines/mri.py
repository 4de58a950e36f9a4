"""SigPy's compressed-sensing reconstructions. The hyperparameter is the regularisation weight."""

import numpy as np
import sigpy
from sigpy.mri import app

from benchmarks.baselines.baseline import Baseline
from benchmarks.scan_tasks import MriCase


def solve_total_variation(case: MriCase, weight: float, iterations: int = 150) -> np.ndarray:
    # With its default step sizes SigPy stops several dB before convergence. The dual step must grow with
    # `weight`, and τ·σ·(‖A‖² + ‖∇‖²) = 1.
    y, sigma = case.y[None], 8 * weight
    solver_options = {"x": sigpy.ifft(case.y), "sigma": sigma, "tau": 1 / (9 * sigma), "max_iter": iterations}
    return app.TotalVariationRecon(y, np.ones_like(y), weight, show_pbar=False, **solver_options).run()


def solve_wavelet(case: MriCase, weight: float, iterations: int = 100) -> np.ndarray:
    y = case.y[None]
    return app.L1WaveletRecon(y, np.ones_like(y), weight, alpha=1, max_iter=iterations, show_pbar=False).run()


def solve_espirit_wavelet(kspace: np.ndarray) -> np.ndarray:
    """Reconstruct multi-coil `kspace` with ESPIRiT's coil maps and wavelet regularisation."""
    maps = app.EspiritCalib(kspace, show_pbar=False).run()
    return app.L1WaveletRecon(kspace, maps, 0.005, show_pbar=False).run()


BASELINES = [
    Baseline("zero-filled", lambda case: sigpy.ifft(case.y)),
    Baseline("tv", solve_total_variation, 0.001),
    Baseline("wavelet", solve_wavelet, 0.002),
]
