"""Any linear torch function: here a photograph taken through a window, which adds a shifted reflection."""

import torch
from skimage import data

import firmflow


def add_reflection(x: torch.Tensor) -> torch.Tensor:
    return 0.6 * x + 0.4 * x.roll((3, 7), (-2, -1))


x = torch.from_numpy(data.chelsea()[70:166, 130:226]).movedim(-1, 0) / 255
y = add_reflection(x) + 0.01 * torch.randn(x.shape, generator=torch.Generator().manual_seed(0))

result = firmflow.restore(y, firmflow.Linear(add_reflection, x.shape), noise=0.01)

error, baseline = (result.mean - x).abs().mean(), (y - x).abs().mean()
print(f"mean error {error:.3f}; measured image {baseline:.3f}")
