import json
import sys
from dataclasses import replace
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
import safetensors.torch
import torch

from firmflow import Downsample, InputError, load, restore
from firmflow.inflation import Inflation
from firmflow.models import checkpoint
from firmflow.models.checkpoint import Model
from firmflow.models.config import ModelConfig
from tests.scenes import add_noise, load_cat_image

SAVED_DIRECTORY = Path(__file__).parents[1] / "saved"


@pytest.mark.parametrize("estimator", ["fused", "published"])
def test_save_load_round_trip(tmp_path, estimator):
    config = ModelConfig(estimator, (8, 12), rounds=2, range=(0, 255))
    record, inflation = [{"minutes": 1.5}, {"minutes": 2}], Inflation(0.1, 0.2)
    model = Model(config, Model.from_config(config, seed=3).estimator, record, inflation)
    model.save(tmp_path / "m.safetensors")
    loaded, y = load(tmp_path / "m.safetensors"), add_noise(load_cat_image(16), 5)
    assert (loaded.config, loaded.record, loaded.minutes, loaded.inflation) == (
        config,
        record,
        3.5,
        inflation,
    )
    np.testing.assert_array_equal(
        restore(y, noise=5, model=loaded).mean, restore(y, noise=5, model=model).mean
    )


def test_saved_aliased_rounds_apply_to_aliasing_downsampling(tmp_path):
    model, y, means = (
        load(SAVED_DIRECTORY / "format3" / "model.safetensors"),
        add_noise(load_cat_image(16), 5),
        [],
    )
    for rounds in ({}, {"rounds": 3}, {"aliased_rounds": 3}):
        model.with_config(replace(model.config, **rounds)).save(path := tmp_path / "m.safetensors")
        means.append(restore(y, Downsample(3, np.eye(9)), noise=5, model=path).mean)
    assert np.array_equal(means[2], means[1]) and not np.allclose(means[2], means[0], atol=0.1)


def test_default_model_size_and_record():
    assert checkpoint.DEFAULT_MODEL_PATH.stat().st_size < 12e6
    assert load().minutes > 15 and load("default") is load()


@pytest.mark.parametrize("version", [1, 2, 3])
def test_each_format_reproduces_its_denoising_result(version, tmp_path):
    saved = SAVED_DIRECTORY / f"format{version}"
    load(saved / "model.safetensors").save(tmp_path / "model.safetensors")
    for directory in (saved, tmp_path):
        result = restore(add_noise(load_cat_image(16), 5), noise=5, model=directory / "model.safetensors")
        np.testing.assert_allclose([result.mean, result.std], np.load(saved / "result.npy"), atol=0.01)


@pytest.mark.parametrize("version", range(1, checkpoint.FORMAT))
def test_load_rejects_file_without_weights_of_its_format(tmp_path, version):
    weights, header = checkpoint.read_tensors(
        SAVED_DIRECTORY / f"format{version}" / "model.safetensors", "model"
    )
    checkpoint.write_tensors(
        path := tmp_path / "m.safetensors", "model", weights, header | {"format": version + 1}
    )
    with pytest.raises(InputError, match="do not fit"):
        load(path)


def corrupt_checkpoint(path, corruption):
    weights, header = checkpoint.read_tensors(path, "model")
    name = next(iter(weights))
    if corruption == "truncated":
        path.write_bytes(path.read_bytes()[:-100])
    elif corruption == "pickle":
        torch.save(weights, path)
    elif corruption == "foreign":
        safetensors.torch.save_file(weights, path)
    else:
        header |= {"format": checkpoint.FORMAT + 1} if corruption == "newer" else {}
        weights[name] = {
            "newer": weights[name],
            "nan": weights[name] * torch.nan,
            "misshapen": torch.zeros(1),
        }[corruption]
        safetensors.torch.save_file(weights, path, {"firmflow": json.dumps(header)})


@pytest.mark.parametrize(
    ("corruption", "cause"),
    [
        ("truncated", "truncated"),
        ("pickle", "not a safetensors file"),
        ("foreign", "not a firmflow model"),
        ("newer", "Upgrade firmflow"),
        ("nan", "NaN"),
        ("misshapen", "do not fit"),
    ],
)
def test_load_names_cause_of_invalid_file(tiny_model, tmp_path, corruption, cause):
    tiny_model.save(path := tmp_path / "m.safetensors")
    corrupt_checkpoint(path, corruption)
    with pytest.raises(InputError, match=cause):
        load(path)


def test_load_downloads_hub_name_but_not_mistyped_path(tiny_model, tmp_path, monkeypatch):
    tiny_model.save(path := tmp_path / "m.safetensors")
    requests = []
    monkeypatch.setattr(
        huggingface_hub, "hf_hub_download", lambda *names: requests.append(names) or str(path)
    )
    assert load("owner/name").config == tiny_model.config
    with pytest.raises(InputError, match="no model file"):
        load("run/model.safetensors")
    assert requests == [("owner/name", "model.safetensors")]
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(InputError, match="hub extra"):
        load("owner/name")


def test_header_with_huge_widths_is_rejected_without_allocating_them(tiny_model, tmp_path):
    tiny_model.save(path := tmp_path / "m.safetensors")
    weights, header = checkpoint.read_tensors(path, "model")
    checkpoint.write_tensors(
        path, "model", weights, header | {"config": header["config"] | {"widths": [1024] * 8}}
    )
    with (
        torch.profiler.profile(profile_memory=True) as profile,
        pytest.raises(InputError, match="do not fit"),
    ):
        load(path)
    assert sum(max(0, event.self_cpu_memory_usage) for event in profile.events()) < 1e7


@pytest.mark.parametrize("version", [1, 2, 3])
def test_older_model_uses_an_estimated_map_as_one_level(version):
    model, y = (
        load(SAVED_DIRECTORY / f"format{version}" / "model.safetensors"),
        add_noise(load_cat_image(48), 9),
    )
    result = restore(y, model=model)
    np.testing.assert_allclose(result.mean, restore(y, noise=result.noise, model=model).mean, atol=1e-3)


def test_each_iteration_uses_its_own_stage():
    model, calls = Model.from_config(ModelConfig(widths=(4,), rounds=6, stages=4)), []
    for index, stage in enumerate(model.estimator.refiner.stages):
        stage.register_forward_hook(lambda *_, index=index: calls.append(index))
    restore(np.eye(8), noise=1, model=model)
    assert calls == [0, 1, 1, 2, 2, 3]


def test_saved_default_model_keeps_its_noise_estimator_and_denoiser(tmp_path):
    load().save(path := tmp_path / "m.safetensors")
    loaded = load(path)
    torch.testing.assert_close(loaded.to_saved()[0], load().to_saved()[0], atol=0, rtol=0)
    assert loaded.noise_estimator is not None and loaded.denoiser.record == load().denoiser.record
