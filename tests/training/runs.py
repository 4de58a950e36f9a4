"""Small recipes, and access to a saved run."""

from firmflow.models import checkpoint

SMALL_RECIPE = {"pixels": 2000, "crop": 24, "check_every": 4, "check_batches": 1, "warmup": 2}
TINY_RECIPE = SMALL_RECIPE | {"model": {"widths": [8, 8], "rounds": 2, "global_rounds": 2}}
TINY_RECIPE_TOML = "".join(f"{key} = {value}\n" for key, value in SMALL_RECIPE.items())
TINY_RECIPE_TOML += "".join(f"model.{key} = {value}\n" for key, value in TINY_RECIPE["model"].items())


def read_state(run):
    tensors, header = checkpoint.read_tensors(run / "state.safetensors", "training state")
    return tensors, header["training_state"]
