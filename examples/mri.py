"""MRI: a complex image from a third of the rows of k-space."""

import numpy as np
from skimage import data

import firmflow

rng = np.random.default_rng(0)
x = data.camera()[64:192, 160:288] * np.exp(1j * np.linspace(0, 1, 128))
rows = (np.abs(np.arange(128) - 64) < 8) | (rng.random(128) < 0.25)
measured = np.repeat(rows[:, None], 128, 1)
k = np.fft.fftshift(np.fft.fft2(np.fft.ifftshift(x), norm="ortho"))
y = measured * (k + rng.normal(size=k.shape) + 1j * rng.normal(size=k.shape))

result = firmflow.restore(y, firmflow.Fourier(measured), noise=1.0)

error = np.abs(result.mean - x).mean()
baseline = np.abs(np.fft.fftshift(np.fft.ifft2(np.fft.ifftshift(y), norm="ortho")) - x).mean()
print(f"mean error {error:.1f}; zero-filled {baseline:.1f}")
