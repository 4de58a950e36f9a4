"""Steps that fit the specified operator to the data before a restoration. Each maps a `Problem` to a `Problem`."""

from collections.abc import Callable

from firmflow.calibration.ct import calibrate_sinogram
from firmflow.calibration.defects import mask_defects
from firmflow.calibration.downsampling import choose_downsampling_filter
from firmflow.calibration.echo import centre_echo
from firmflow.calibration.kernel_fit import replace_contradicted_kernel
from firmflow.calibration.pedestal import calibrate_pedestal
from firmflow.calibration.problem import Problem
from firmflow.calibration.stripes import subtract_stripes

_STEPS: tuple[Callable[[Problem], Problem], ...] = (
    calibrate_pedestal,
    mask_defects,
    subtract_stripes,
    choose_downsampling_filter,
    replace_contradicted_kernel,
    calibrate_sinogram,
    centre_echo,
)


def calibrate_problem(problem: Problem) -> Problem:
    for step in _STEPS:
        problem = step(problem)
    return problem
