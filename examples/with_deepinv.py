"""An operator from deepinv's library. This needs firmflow's deepinv extra."""

import deepinv
import torch
from skimage import data

import firmflow

x = torch.from_numpy(data.camera()[80:144, 200:264])[None, None] / 255
physics = deepinv.physics.SinglePixelCamera(m=1024, img_size=(1, 64, 64))
y = physics.A(x)

result = firmflow.restore(y, firmflow.from_deepinv(physics, (1, 64, 64)), noise=0.002)

error, baseline = (result.mean - x).abs().mean(), (physics.A_adjoint(y) - x).abs().mean()
print(f"mean error {error:.3f}; adjoint {baseline:.3f}")
