import numpy as np
import pytest

from firmflow import InputError
from firmflow.blind.blur_spec import parse_blur_spec
from firmflow.operators import kernels


@pytest.mark.parametrize(
    ("text", "kernel"),
    [
        ("gaussian:1.6", kernels.make_gaussian_kernel(1.6)),
        ("disk:3.123456789", kernels.make_disk_kernel(3.123456789)),
        ("motion:12,-30", kernels.make_motion_kernel(12, -30)),
        ("none", [[1]]),
    ],
)
def test_blur_spec_gives_kernel_and_round_trips(text, kernel):
    assert np.array_equal(parse_blur_spec(text).kernel, kernel)
    assert str(parse_blur_spec(text)) == text


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("box:3", "gaussian:STD or disk:RADIUS"),
        ("gaussian", "gaussian:STD"),
        ("gaussian:1,6", "gaussian:STD"),
        ("gaussian:wide", "not a number"),
        ("gaussian:0", "STD must be"),
        ("disk:-2", "RADIUS must be"),
        ("disk:1e9", "RADIUS must be"),
        ("motion:12", "motion:LENGTH,DEGREES"),
        ("motion:12,nan", "finite"),
        ("none:1", "written none"),
    ],
)
def test_parse_blur_spec_rejects_invalid_text(text, message):
    with pytest.raises(InputError, match=message):
        parse_blur_spec(text)
