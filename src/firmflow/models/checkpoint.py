"""A model is one safetensors file, with its configuration, format version and training record in the header."""

import copy
import json
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any, cast

import safetensors
import safetensors.torch
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from firmflow.errors import InputError
from firmflow.files.atomic import open_atomically
from firmflow.inflation import Inflation
from firmflow.models.config import ModelConfig
from firmflow.models.corrections import CorrectedRefiner
from firmflow.models.fused import FusedEstimator
from firmflow.models.migrations import FORMAT, migrate_model
from firmflow.models.noise_estimator import NoiseEstimator
from firmflow.models.published import PlainRefiner, PublishedEstimator
from firmflow.models.refiner import ImageRefiner

DEFAULT_MODEL_PATH = Path(__file__).parents[1] / "data" / "default.safetensors"
_NOISE_ESTIMATOR_PREFIX = "noise_estimator."
_DENOISER_PREFIX = "denoiser."


@dataclass(frozen=True, eq=False)
class Model:
    """An estimator and its configuration.

    Attributes:
        record: Its training runs, each with at least `minutes` and `steps`.
        inflation: The default sampler's correction for these weights, if one has been fitted.
        noise_estimator: The one that the estimator was trained with. If None, the default model's is used.
        denoiser: A model that replaces this one for denoising with a noise map.
    """

    config: ModelConfig
    estimator: FusedEstimator | PublishedEstimator
    record: list[dict[str, Any]] = field(default_factory=list)
    inflation: Inflation | None = None
    noise_estimator: NoiseEstimator | None = None
    denoiser: Model | None = None

    @classmethod
    def from_config(cls, config: ModelConfig, seed: int = 0) -> Model:
        """Return an untrained model."""
        # Layers sample their initial weights from the global generator, whose state belongs to the caller.
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            return cls(config, _build_estimator(config).to(memory_format=torch.channels_last))

    @classmethod
    def from_saved(cls, weights: dict[str, Tensor], header: dict[str, Any]) -> Model:
        """Build a model from a file's contents, in any format."""
        weights, header = migrate_model(weights, header)
        fields: dict[str, Any] = {
            key: tuple(value) if isinstance(value, list) else value for key, value in header["config"].items()
        }
        config = ModelConfig(**fields)
        noise_weights, weights = _split_by_prefix(weights, _NOISE_ESTIMATOR_PREFIX)
        denoiser_weights, weights = _split_by_prefix(weights, _DENOISER_PREFIX)
        # The meta device allocates no memory and uses no random numbers, whatever size the header claims.
        with torch.device("meta"), SkipInitialisation():
            estimator, noise_estimator = _build_estimator(config), NoiseEstimator()
        return cls(
            config,
            _assign_weights(estimator, weights),
            header["record"],
            Inflation(*map(float, header["inflation"])) if header.get("inflation") else None,
            _assign_weights(noise_estimator, noise_weights) if noise_weights else None,
            cls.from_saved(denoiser_weights, header["denoiser"] | {"format": FORMAT})
            if denoiser_weights
            else None,
        )

    @property
    def minutes(self) -> float:
        """The total training time."""
        return sum(run["minutes"] for run in self.record)

    def get_noise_estimator(self) -> NoiseEstimator:
        return self.noise_estimator or cast(NoiseEstimator, load().noise_estimator)

    def with_config(self, config: ModelConfig) -> Model:
        """Return these weights under `config`, which may differ in iterations and range but not in layers."""
        own = self.config
        config = replace(
            config, stages=config.stages or own.stages, noise_maps=own.noise_maps, corrections=own.corrections
        )
        for name in ("estimator", "widths", "stages"):
            if (getattr(config, name) or 1) != (getattr(own, name) or 1):
                raise InputError(
                    f"The starting model has {name} = {getattr(own, name) or 1!r}, but the recipe's [model] has "
                    f"{getattr(config, name)!r}. Use the model's value, or train a new model."
                )
        return self._rebuild(config)

    def with_noise_maps(self) -> Model:
        """Return these weights conditioned on noise maps, which they must then be trained for."""
        return self._rebuild(replace(self.config, noise_maps=True))

    def _rebuild(self, config: ModelConfig) -> Model:
        estimator = self.from_config(config).estimator
        estimator.load_state_dict(self.estimator.state_dict())
        return replace(self, config=config, estimator=estimator)

    def save(self, path: str | Path) -> None:
        write_tensors(Path(path), "model", *self.to_saved())

    def to_saved(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        """Return the weights and the header of this model's file."""
        weights = self.estimator.state_dict()
        header = {"config": asdict(self.config), "record": self.record, "inflation": self.inflation}
        if self.noise_estimator is not None:
            weights |= self.noise_estimator.state_dict(prefix=_NOISE_ESTIMATOR_PREFIX)
        if self.denoiser is not None:
            denoiser_weights, header["denoiser"] = self.denoiser.to_saved()
            weights |= {_DENOISER_PREFIX + name: weight for name, weight in denoiser_weights.items()}
        return weights, header

    def copy_to_device(self, device: torch.device) -> Model:
        return replace(
            self,
            estimator=copy.deepcopy(self.estimator).to(device),
            noise_estimator=copy.deepcopy(self.get_noise_estimator()).to(device),
            denoiser=self.denoiser and self.denoiser.copy_to_device(device),
        )


class SkipInitialisation(TorchFunctionMode):
    """Skips `torch.nn.init`, whose first call on the meta device takes a second to import its kernels."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return None if getattr(func, "__module__", None) == "torch.nn.init" else func(*args, **kwargs or {})


def _build_estimator(config: ModelConfig) -> FusedEstimator | PublishedEstimator:
    if config.estimator == "published":
        return PublishedEstimator(PlainRefiner(config.widths), config.rounds, config.rho, config.beta)
    refiner = CorrectedRefiner(config) if config.corrections else ImageRefiner(config)
    return FusedEstimator(refiner, config.rounds, config.global_rounds, config.aliased_rounds)


def _split_by_prefix(weights: dict[str, Tensor], prefix: str) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """Return the weights under `prefix`, without it, and the remaining weights."""
    matching = {
        name.removeprefix(prefix): weight for name, weight in weights.items() if name.startswith(prefix)
    }
    return matching, {name: weight for name, weight in weights.items() if not name.startswith(prefix)}


def _assign_weights[Network: nn.Module](network: Network, weights: dict[str, Tensor]) -> Network:
    network.load_state_dict(weights, assign=True)
    return network.float().to(memory_format=torch.channels_last)


def load(source: str | Path | Model | None = None) -> Model:
    """Load a model from a file, or from the Hugging Face Hub as "owner/name"; None or "default" is the shipped one."""
    if isinstance(source, Model):
        return source
    if source is None or source == "default":
        return _load_default_model()
    path = Path(source)
    if not path.exists() and isinstance(source, str) and _is_hub_name(path):
        path = _download_model(source)
    weights, header = read_tensors(path, "model")
    try:
        model = Model.from_saved(weights, header)
    except (KeyError, TypeError, ValueError, RuntimeError, AttributeError, IndexError) as error:
        raise InputError(
            f"{path} is corrupt: its weights do not fit the configuration in its header."
        ) from error
    if not all(weight.isfinite().all() for weight in weights.values()):
        raise InputError(f"{path} is corrupt: its weights contain NaN or infinity.")
    return model


def write_tensors(path: Path, kind: str, tensors: dict[str, Tensor], header: dict[str, Any]) -> None:
    """Write a firmflow file of this `kind` atomically."""
    metadata = {"firmflow": json.dumps({"kind": kind, "format": FORMAT, **header})}
    contiguous = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    with open_atomically(path) as file:
        file.write(safetensors.torch.save(contiguous, metadata))


def read_tensors(path: Path, kind: str) -> tuple[dict[str, Tensor], dict[str, Any]]:
    if not path.is_file():
        raise InputError(f"There is no {kind} file at {path}.")
    try:
        with safetensors.safe_open(path, "pt") as file:
            header = json.loads((file.metadata() or {}).get("firmflow", "{}"))
            if header.get("kind") != kind:
                raise InputError(f"{path} is a safetensors file, but not a firmflow {kind}.")
            if header["format"] > FORMAT:
                raise InputError(
                    f"{path} has format {header['format']}, and this firmflow reads up to {FORMAT}. Upgrade firmflow."
                )
            # Copies, because a tensor that still maps the file would crash if the file were rewritten.
            return {name: file.get_tensor(name).clone() for name in file.offset_keys()}, header
    except (safetensors.SafetensorError, json.JSONDecodeError) as error:
        raise InputError(f"{path} is truncated, or is not a safetensors file ({error}).") from error


@cache
def _load_default_model() -> Model:
    return load(DEFAULT_MODEL_PATH)


def _is_hub_name(path: Path) -> bool:
    """Whether a path that does not exist reads as owner/name, and not as a mistyped local file."""
    local = path.is_absolute() or path.parent.exists() or path.suffix == ".safetensors"
    return len(path.parts) == 2 and not local


def _download_model(name: str) -> Path:
    try:
        from huggingface_hub import hf_hub_download
    except ImportError as error:
        raise InputError(
            f"There is no file {name}. To load from the Hub, install firmflow's hub extra."
        ) from error
    try:
        return Path(hf_hub_download(name, "model.safetensors"))
    except (OSError, ValueError) as error:
        raise InputError(
            f"There is no file {name}, and the Hub gave no model.safetensors for that name."
        ) from error
