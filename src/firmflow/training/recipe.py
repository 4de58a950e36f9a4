"""The settings of a training run, and their TOML representation."""

import difflib
import tomllib
from dataclasses import fields
from pathlib import Path
from typing import Annotated, Literal

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    field_validator,
)

from firmflow.errors import InputError
from firmflow.models.config import ModelConfig
from firmflow.training.tasks.general import TASK_WEIGHTS, TASKS

Fraction = Annotated[float, Field(ge=0, le=1)]
PRESET_DIRECTORY = Path(__file__).parent / "recipes"


class Recipe(BaseModel):
    """Validated settings. docs/training.md describes each key."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    model: ModelConfig | None = None
    minutes: PositiveFloat | None = None
    steps: PositiveInt | None = None
    seed: Annotated[int, Field(ge=0)] = 0

    tasks: dict[str, Annotated[float, Field(ge=0)]] = TASK_WEIGHTS
    crop: Annotated[int, Field(ge=8)] = 64
    pixels: PositiveInt | None = None
    batch: PositiveInt | None = None

    optimiser: Literal["muon", "adamw"] = "muon"
    rate: PositiveFloat | None = None
    final_rate: Annotated[float, Field(ge=0)] = 0.0
    schedule: Literal["linear", "cosine"] = "linear"
    warmup: Annotated[int, Field(ge=0)] = 50
    weight_decay: Annotated[float, Field(ge=0)] = 0.4
    clip: PositiveFloat = 1.0
    averaging: Annotated[float, Field(ge=0, lt=1)] = 0.998
    warm_start: Fraction = 0.04
    bfloat16: bool | None = None
    compile: bool | None = None

    held_out: Annotated[float, Field(gt=0, lt=1)] = 0.05
    check_every: PositiveInt = 150
    check_batches: PositiveInt = 12

    @field_validator("tasks")
    @classmethod
    def _validate_tasks(cls, tasks: dict[str, float]) -> dict[str, float]:
        if unknown := sorted(tasks.keys() - TASKS.keys()):
            raise ValueError(f"there is no task {unknown[0]!r}; choose from {', '.join(TASKS)}")
        if not any(tasks.values()):
            raise ValueError("at least one task needs a weight greater than 0")
        return tasks

    @classmethod
    def from_dict(cls, settings: dict, source: str) -> Recipe:
        """Validate `settings`. `source` names their origin in error messages."""
        try:
            return cls(**settings)
        except ValidationError as error:
            first_error = error.errors()[0]
            key, reason = ".".join(map(str, first_error["loc"])), first_error["msg"]
            if first_error["type"] in ("extra_forbidden", "unexpected_keyword_argument"):
                keys = [*cls.model_fields, *(f"model.{field.name}" for field in fields(ModelConfig))]
                suggestions = difflib.get_close_matches(key, keys, 1)
                reason = "there is no such key." + (
                    f" Did you mean {suggestions[0]!r}?" if suggestions else ""
                )
            raise InputError(f"In {source}, {key!r}: {reason}") from error

    @staticmethod
    def list_presets() -> dict[str, Path]:
        return {path.stem: path for path in PRESET_DIRECTORY.glob("*.toml")}

    @classmethod
    def from_file(cls, source: str | Path) -> Recipe:
        """Load a TOML file, or the preset whose name is `source`."""
        presets = cls.list_presets()
        path = presets.get(str(source), Path(source))
        if not path.is_file():
            raise InputError(
                f"config must be a TOML file or a preset, got {str(source)!r}. Presets: {', '.join(sorted(presets))}."
            )
        try:
            return cls.from_dict(tomllib.loads(path.read_text("utf-8-sig")), str(source))
        except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
            raise InputError(f"{source} is not valid TOML in UTF-8: {error}") from error

    @classmethod
    def from_file_for_run(cls, source: str | Path) -> Recipe:
        """Like `from_file`, but treat a preset's keys except `model` as defaults, which a release may change."""
        recipe = cls.from_file(source)
        explicit_keys = recipe.model_fields_set & {"model"}
        return (
            cls.model_construct(explicit_keys, **dict(recipe))
            if str(source) in cls.list_presets()
            else recipe
        )
