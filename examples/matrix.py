"""Compressed sensing: a 32×32 image from 512 random projections."""

import numpy as np
from skimage import data

import firmflow

rng = np.random.default_rng(0)
x = data.camera()[80:144:2, 200:264:2] / 255
a = rng.normal(size=(512, x.size))
y = a @ x.ravel() + rng.normal(0, 0.2, 512)

result = firmflow.restore(y, firmflow.Matrix(a, x.shape), noise=0.2)

error = np.abs(result.mean - x).mean()
baseline = np.abs(np.linalg.lstsq(a, y)[0] - x.ravel()).mean()
print(f"mean error {error:.3f}; least squares {baseline:.3f}")
