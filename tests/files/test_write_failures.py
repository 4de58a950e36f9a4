"""Fault injection: the operating system rejects a write at a chosen byte."""

from contextlib import contextmanager
from functools import partial

import numpy as np
import pytest

from firmflow.errors import InputError
from firmflow.evaluation import Evaluation
from firmflow.files.heatmap import write_std
from firmflow.files.images import ImageFile, WriteOptions, write_image, write_rendering
from firmflow.files.npy import write_array
from firmflow.files.preview import render_preview
from firmflow.measurement.scaling import NoiseLevel
from firmflow.operators.imaging import ConvolutionOperator
from firmflow.training import report
from firmflow.verification import save_plots, velocity
from tests.scenes import sample_normal

resource = pytest.importorskip("resource")


@contextmanager
def limit_file_size(byte_count):
    """Like a full disk, the limit gives a short write and then an error. Python ignores SIGXFSZ."""
    previous_limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (byte_count, previous_limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, previous_limits)


def write_like_source(path, image):
    write_image(path, image.planes, image)


def write_error_bars(path, image):
    write_std(path, image.planes / 7, image)


def write_kspace(path, image):
    write_array(path, image.planes * 1j)


def write_preview(path, image):
    write_rendering(path, np.asarray(render_preview(image.planes[0], (0, 255))), WriteOptions())


@pytest.mark.parametrize("size", [12, 300], ids=["buffered", "larger than the buffer"])
@pytest.mark.parametrize(
    ("writer", "suffix"),
    [
        *(
            (write_like_source, suffix)
            for suffix in (".png", ".jpg", ".webp", ".avif", ".jxl", ".tif", ".ome.tif", ".npy")
        ),
        *((write_error_bars, suffix) for suffix in (".png", ".tif", ".npy")),
        (write_kspace, ".npy"),
        (write_preview, ".png"),
    ],
)
def test_failed_write_raises_and_preserves_existing_file(tmp_path, writer, suffix, size):
    image = ImageFile.from_array(np.random.default_rng(0).integers(0, 256, (size, size, 3), np.uint8))
    assert_atomic_write(partial(writer, path := tmp_path / f"out{suffix}", image), path)


def test_failed_model_write_preserves_existing_file(tmp_path, tiny_model):
    assert_atomic_write(partial(tiny_model.save, path := tmp_path / "out.safetensors"), path)


@pytest.mark.parametrize("name", [report.LOG_NAME, report.FIGURE_NAMES[0]])
def test_failed_training_report_write_preserves_existing_file(tmp_path, name):
    history = [{"step": step, "minutes": step / 7, "loss": 1 / step, "psnr": 30.0} for step in range(1, 9)]
    assert_atomic_write(partial(report.write_log, tmp_path, history), tmp_path / name)


def test_failed_score_plot_write_preserves_existing_file(tmp_path, tiny_model):
    evaluation = Evaluation({"model": tiny_model})
    evaluation.add_image("a", sample_normal(1, 16, 16), ConvolutionOperator(), NoiseLevel(0.1))
    assert_atomic_write(partial(evaluation.save_plot, path := tmp_path / "out.png"), path)


def test_failed_verification_plot_write_preserves_existing_file(tmp_path):
    write = partial(save_plots, [velocity.check_stacked_mean()], tmp_path)
    assert_atomic_write(write, *write())


def assert_atomic_write(write, path):
    write()
    file_size, paths = path.stat().st_size, set(path.parent.iterdir())
    largest_size = max(other.stat().st_size for other in paths)
    assert not any(other.name.startswith(".") for other in paths)
    path.write_bytes(b"previous content")
    for byte_count in np.linspace(0, file_size - 1, 5, dtype=int).tolist():
        with (
            pytest.raises(InputError, match=r"Cannot write .*too large") as error,
            limit_file_size(byte_count),
        ):
            write()
        assert str(path.parent) in str(error.value) and (len(paths) > 1 or path.name in str(error.value))
        assert (set(path.parent.iterdir()), path.read_bytes()) == (paths, b"previous content")
    with limit_file_size(largest_size):
        write()
    assert path.stat().st_size == file_size
