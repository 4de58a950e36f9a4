"""Train one model for all five tasks on a prepared dataset, starting from --model or the default weights.

Box inpainting needs full images; the other tasks train mostly on crops. This module also runs under torchrun.
"""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

import firmflow
from benchmarks.compare import build_parser, parse_options
from benchmarks.paper.protocol import DATASETS, PEAK, TASKS, PaperDataset
from firmflow.models.checkpoint import Model
from firmflow.training.recipe import Recipe

RECIPE_PATH = Path(__file__).with_name("recipe.toml")
# Crops make a batch more diverse. Full images match what the coarse levels receive at inference.
FULL_IMAGE_FRACTION = 0.25
# Box inpainting is sampled more often because the default weights are weakest on it.
BOX_WEIGHT = 1.3


def train_model(
    dataset: PaperDataset,
    tasks: Sequence[str],
    data_directory: Path,
    run_directory: Path,
    minutes: float,
    initial_model: Model | None,
    full_image_fraction: float = FULL_IMAGE_FRACTION,
    crop: int = Recipe.model_fields["crop"].default,
    **recipe: Any,
) -> Model:
    """`recipe` holds recipe keys. `recipe["model"]` overrides keys of the configuration of `initial_model`."""

    def sample_case(rng: np.random.Generator) -> firmflow.Case:
        task_weights = np.array([BOX_WEIGHT if task == "box" else 1 for task in tasks])
        task = rng.choice(tasks, p=task_weights / task_weights.sum())
        image_size = dataset.image_size if task == "box" or rng.random() < full_image_fraction else crop
        case = dataset.make_case(task, str(rng.random()), np.zeros((image_size, image_size, 3)))
        return firmflow.Case(case.operator, case.noise, image_size)

    model_config = (
        (asdict(initial_model.config) if initial_model else {})
        | (recipe.get("model") or {})
        | {"range": (0, PEAK)}
    )
    config = {"held_out": 0.002} | recipe | {"model": model_config, "crop": crop}
    return firmflow.train(
        data_directory / "train",
        run_directory,
        sample_case,
        start=initial_model,
        config=config,
        minutes=minutes,
    )


def main() -> None:
    parser = build_parser(__doc__, TASKS, exclude=["images", "timed", "json"])
    parser.add_argument("--set", choices=DATASETS, required=True)
    parser.add_argument("--minutes", type=float, required=True)
    parser.add_argument("--config", default=RECIPE_PATH, help="a recipe (default: the one for two cores)")
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="RUN")
    options = parse_options(parser)
    recipe = Recipe.from_file(options.config).model_dump(exclude={"minutes", "tasks"}, exclude_unset=True)
    initial_model = firmflow.load(options.model)
    train_model(
        DATASETS[options.set],
        options.tasks,
        options.data_directory,
        options.output,
        options.minutes,
        initial_model,
        **recipe,
    )


if __name__ == "__main__":
    main()
