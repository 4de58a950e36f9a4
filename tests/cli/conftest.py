"""Fixtures for the CLI tests."""

import pytest
from PIL import Image

from tests.scenes import load_cameraman_image, load_cat_image, to_uint8


@pytest.fixture
def clean_directory(tmp_path):
    """The relative path of a directory with three clean images of different sizes."""
    (tmp_path / "clean").mkdir()
    for name, image in [
        ("a.png", load_cat_image(48)),
        ("b.png", load_cameraman_image(40)),
        ("c.png", load_cat_image(96)[48:]),
    ]:
        Image.fromarray(to_uint8(image)).save(tmp_path / "clean" / name)
    return "clean"
