"""Input and output files for the CLI tests, relative to the working directory."""

from pathlib import Path

from PIL import Image

from firmflow.files import images
from tests.scenes import to_uint8


def save_image(name, image, **options):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(to_uint8(image)).save(name, **options)
    return name


def read_first_plane(name):
    return images.read_image(name).planes[0].squeeze()


def list_files():
    return {str(path) for path in Path().rglob("*") if path.is_file()}


def read_all_files():
    return {name: Path(name).read_bytes() for name in list_files()}
