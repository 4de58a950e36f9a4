"""The adapter against the real deepinv, which needs an environment with torchvision."""

import pytest
import torch
from deepinv import physics as dp
from deepinv.models import Reconstructor as DeepinvReconstructor

import firmflow
from firmflow.adapters.deepinv import Reconstructor, as_vector, from_deepinv
from firmflow.errors import InputError
from firmflow.models.checkpoint import Model
from firmflow.models.config import ModelConfig
from firmflow.operators.linear import FunctionMap

GREY, COMPLEX, COLOUR = ((channels, 16, 16) for channels in (1, 2, 3))
MODEL = Model.from_config(ModelConfig(widths=(8, 8), rounds=2, global_rounds=2))


def sample_uniform(*shape: int) -> torch.Tensor:
    return torch.rand(shape, generator=torch.Generator().manual_seed(0))


def make_masks(count: int, channels: int) -> torch.Tensor:
    return (sample_uniform(count, 1, 16, 16) < 0.6).float().repeat(1, channels, 1, 1)


KERNEL = sample_uniform(1, 1, 3, 4) / 6
PHYSICS = {
    "valid blur": (lambda: dp.Blur(KERNEL, "valid"), COLOUR),
    "periodic blur": (lambda: dp.BlurFFT(GREY, KERNEL), GREY),
    "varying blur": (
        lambda: dp.SpaceVaryingBlur(sample_uniform(1, 1, 2, 3, 3) / 5, sample_uniform(1, 1, 2, 16, 16)),
        GREY,
    ),
    "downsampling": (lambda: dp.Downsampling(COLOUR, "bicubic", 2), COLOUR),
    "inpainting": (lambda: dp.Inpainting(COLOUR, make_masks(1, 3)[0]), COLOUR),
    "demosaicing": (lambda: dp.Demosaicing(COLOUR), COLOUR),
    "MRI": (lambda: dp.MRI(make_masks(1, 2)), COMPLEX),
    "tomography": (lambda: dp.Tomography(7, 16, normalize=False), GREY),
    "single pixel": (lambda: dp.SinglePixelCamera(64, GREY, ordering="cake_cutting"), GREY),
    "compressed sensing": (lambda: dp.CompressedSensing(80, GREY), GREY),
    "pansharpening": (lambda: dp.Pansharpen(COLOUR, factor=2), COLOUR),
}


@pytest.mark.parametrize("name", PHYSICS)
def test_solve_satisfies_deepinv_normal_equations(name: str) -> None:
    build, shape = PHYSICS[name]
    physics, (z, x) = build(), sample_uniform(2, 2, *shape)
    operator, y = from_deepinv(physics, shape), physics.A(x)
    data, batched = operator.unpack_data(as_vector(y), from_numpy=False)
    solved = operator.for_data(data).solve(z, data, torch.full((2,), 0.1))
    assert batched
    assert (physics.A_adjoint(y - physics.A(solved)) - 0.1 * (solved - z)).norm() < 1e-3 * (solved - z).norm()


@pytest.mark.parametrize("name", ["valid blur", "MRI", "tomography", "pansharpening"])
def test_reconstructor_fits_data(name: str) -> None:
    build, shape = PHYSICS[name]
    physics, x = build(), sample_uniform(2, *shape)
    reconstructor = Reconstructor(MODEL, noise=1e-3)
    with torch.inference_mode():
        estimate = reconstructor(physics.A(x), physics)
    assert isinstance(reconstructor, DeepinvReconstructor) and estimate.shape == x.shape
    assert as_vector(physics.A(estimate - x)).norm() < 0.05 * as_vector(physics.A(x - x.mean())).norm()


def test_reconstructor_reads_noise_from_physics() -> None:
    physics = dp.Blur(KERNEL, "circular", noise_model=dp.GaussianNoise(0.125))
    y = physics.A(sample_uniform(1, *GREY))
    expected = firmflow.restore(y, firmflow.from_deepinv(physics, (16, 16)), noise=0.125, model=MODEL)
    torch.testing.assert_close(Reconstructor(MODEL)(y, physics), expected.mean)
    assert not Reconstructor(MODEL, noise=0.01)(y, physics).allclose(expected.mean, atol=0.01)


@pytest.mark.parametrize(
    ("build", "parameters"),
    [
        (lambda mask: dp.Inpainting(GREY, mask), make_masks(3, 1)),
        (lambda kernel: dp.Blur(kernel, "circular"), sample_uniform(3, 1, 3, 3) / 5),
    ],
)
def test_reconstructor_supports_per_image_physics(build, parameters: torch.Tensor, monkeypatch) -> None:
    # Rounding can change an inner solve's iteration count by one.
    monkeypatch.setattr(FunctionMap, "inner_tolerance", 1e-5)
    physics, reconstructor = build(parameters), Reconstructor(MODEL, noise=0.05)
    y = physics.A(sample_uniform(3, *GREY))
    individual_results = [
        reconstructor(data, build(image_parameters))
        for data, image_parameters in zip(y.split(1), parameters.split(1), strict=True)
    ]
    torch.testing.assert_close(reconstructor(y, physics), torch.cat(individual_results), atol=1e-3, rtol=0)


def test_complex_physics_gives_complex_image() -> None:
    physics = dp.CompressedSensing(1024, GREY, dtype=torch.complex64)
    x = torch.complex(*sample_uniform(2, 1, *GREY))
    assert (Reconstructor(MODEL, noise=1e-4)(physics.A(x), physics) - x).norm() < 0.03 * x.norm()


def test_autograd_replaces_an_approximate_adjoint() -> None:
    physics, x = dp.LinearPhysics(lambda x, **_: x.roll(1, -1), lambda y, **_: y), sample_uniform(1, *GREY)
    assert from_deepinv(physics, GREY).for_image(x).adjoint(x).equal(x.roll(-1, -1))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (dp.Haze, "Haze is not one"),
        (lambda: dp.LinearPhysics(lambda x, **_: x.abs()), "not linear"),
        (lambda: dp.Inpainting(GREY, make_masks(2, 1)), "differs by image"),
        (lambda: dp.Tomography(7, 20, normalize=False), "failed on a tensor of shape"),
    ],
)
def test_from_deepinv_rejects_invalid_physics(build, message: str) -> None:
    with pytest.raises(InputError, match=message):
        from_deepinv(build(), GREY)
