import pytest
import tifffile
from PIL import Image

from tests.scenes import load_cameraman_image, load_cat_image, to_uint8


@pytest.fixture(scope="session")
def image_directory(tmp_path_factory):
    """Clean images of mixed sizes, types and formats."""
    directory = tmp_path_factory.mktemp("clean")
    for i, size in enumerate([40, 70, 100, 130]):
        Image.fromarray(to_uint8(load_cat_image(size))).save(
            directory / f"cat{i}.{'png' if i % 2 else 'jpg'}"
        )
    (directory / "more").mkdir()
    tifffile.imwrite(directory / "more" / "man.tif", (load_cameraman_image() * 16).astype("uint16"))
    tifffile.imwrite(
        directory / "more" / "floats.tif", (load_cat_image() * 1e-4).astype("float32"), photometric="rgb"
    )
    return directory
