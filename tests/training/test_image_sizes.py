"""Images that do not have a fixed operator's size are never cropped or padded without a message."""

import numpy as np
import pytest

from firmflow import Blur, Fourier, InputError, Linear, Matrix, Missing, Radon, train
from tests.training.runs import TINY_RECIPE

SIZE = 24
RECIPE = TINY_RECIPE | {"batch": 24}
FIXED_SIZE_OPERATORS = {
    "missing": Missing(np.eye(SIZE)),
    "fourier": Fourier(np.eye(SIZE)),
    "radon": Radon([0, 60, 120], SIZE),
    "linear": Linear(lambda x: x.diff(dim=-1), (SIZE, SIZE)),
    "matrix": Matrix(np.eye(SIZE**2)[::9], (SIZE, SIZE)),
}


def write_images(directory, sizes):
    for index, size in enumerate(sizes):
        np.save(directory / f"{index}.npy", np.random.default_rng(index).random((size, size)).cumsum(0))


@pytest.mark.filterwarnings("error:.*training examples are")
@pytest.mark.parametrize("name", FIXED_SIZE_OPERATORS)
@pytest.mark.parametrize(("index", "size"), [(0, 20), (1, 30), (2, 20)])
def test_image_of_another_size_is_named(tmp_path, name, index, size):
    """The image is an error if it is the first of its split, and otherwise a warning."""
    write_images(tmp_path, [size if i == index else SIZE for i in range(3)])
    with pytest.raises((InputError, UserWarning), match=rf"{index}\.npy.*{size}"):
        train(tmp_path, tmp_path / "run", FIXED_SIZE_OPERATORS[name], noise=0.1, config=RECIPE, steps=1)


@pytest.mark.parametrize(("sizes", "expected_count"), [((24, 30, 40), 0), ((20, 20, 40), 1)])
def test_images_smaller_than_crop_warn_once_per_size(tmp_path, recwarn, sizes, expected_count):
    write_images(tmp_path, sizes)
    train(tmp_path, tmp_path / "run", Blur(np.ones((3, 3))), noise=0.1, config=RECIPE, steps=1)
    assert sum("padded by reflection" in str(warning.message) for warning in recwarn) == expected_count
