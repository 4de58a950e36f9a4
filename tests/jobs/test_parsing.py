"""Conversion of option strings to typed values."""

import numpy as np
import pytest

from firmflow.blind.blur_spec import BlurEstimate
from firmflow.errors import InputError
from firmflow.jobs.mask_patterns import BoxPattern, RandomPattern
from firmflow.jobs.options import Auto
from firmflow.jobs.parsing import parse_angles, parse_blur, parse_measurement_options, parse_missing


@pytest.mark.parametrize(
    ("parse", "text", "expected"),
    [
        (parse_blur, "auto", Auto.AUTO),
        (parse_blur, "none", BlurEstimate()),
        (parse_blur, "gaussian:1.5", BlurEstimate("gaussian", (1.5,))),
        (parse_missing, "random:70%", RandomPattern(0.7)),
        (parse_missing, "random:0.25", RandomPattern(0.25)),
        (parse_missing, "box:40", BoxPattern(40)),
    ],
)
def test_valid_text_gives_typed_value(parse, text, expected):
    assert parse(text) == expected


@pytest.mark.parametrize(
    ("parse", "text"),
    [(parse_missing, "box:0"), (parse_missing, "box:wide"), (parse_angles, "0"), (parse_angles, "100001")],
)
def test_error_names_invalid_value(parse, text):
    with pytest.raises(InputError, match=f"got {text}"):
        parse(text)


def test_files_are_read_only_during_parsing(tmp_path):
    kernel_path = tmp_path / "kernel.npy"
    mask_path = tmp_path / "mask.npy"
    np.save(kernel_path, np.ones((3, 3)))
    np.save(mask_path, np.eye(8))
    options = parse_measurement_options(blur=str(kernel_path), missing=str(mask_path))
    kernel_path.unlink()
    mask_path.unlink()
    operator = options.build_data_operator(np.zeros((1, 8, 8, 1)))
    np.testing.assert_allclose(operator.convolution.kernel[0], np.full((3, 3), 1 / 9))
    np.testing.assert_array_equal(operator.missing_mask[0, 0], np.eye(8, dtype=bool))
