"""The general family of tasks, on which the default model is trained. About two thirds is photographic."""

from collections.abc import Callable, Mapping

from firmflow.training.tasks import photographic, scans
from firmflow.training.tasks.batch import BatchContext, TrainingBatch, sample_weighted
from firmflow.training.tasks.generic_operators import make_generic_operator_batch

type Task = Callable[[BatchContext], TrainingBatch]

TASKS: dict[str, Task] = {
    "noise": photographic.make_denoising_batch,
    "real_noise": photographic.make_real_noise_batch,
    "blur": photographic.make_deblurring_batch,
    "enlarge": photographic.make_super_resolution_batch,
    "aliased": photographic.make_aliased_batch,
    "scattered": photographic.make_random_inpainting_batch,
    "combined": photographic.make_combined_batch,
    "holes": photographic.make_region_inpainting_batch,
    "fourier": scans.make_mri_batch,
    "radon": scans.make_ct_batch,
    "unfamiliar": make_generic_operator_batch,
}
TASK_WEIGHTS = {
    "noise": 0.12,
    "real_noise": 0.26,
    "blur": 0.19,
    "enlarge": 0.09,
    "aliased": 0.05,
    "scattered": 0.05,
    "combined": 0.03,
    "holes": 0.06,
    "fourier": 0.08,
    "radon": 0.03,
    "unfamiliar": 0.04,
}


def make_task_mixture(task_weights: Mapping[str, float]) -> Task:
    """Return a task that runs one of `TASKS` per step, with probabilities proportional to `task_weights`."""
    return lambda context: TASKS[sample_weighted(context.shared_rng, task_weights)](context)
