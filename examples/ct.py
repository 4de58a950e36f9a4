"""CT: a slice from 20 views."""

import numpy as np
from skimage import data, transform

import firmflow

x = transform.resize(data.shepp_logan_phantom(), (96, 96))
angles = np.linspace(0, 180, 20, endpoint=False)
y = transform.radon(x, angles, circle=False)
y += np.random.default_rng(0).normal(0, 0.1, y.shape)

result = firmflow.restore(y, firmflow.Radon(angles, size=96), noise=0.1)

error = np.abs(result.mean - x).mean()
baseline = np.abs(transform.iradon(y, angles, 96, circle=False) - x).mean()
print(f"mean error {error:.3f}; filtered back-projection {baseline:.3f}")
