"""The --help output of each subcommand."""

import pytest


@pytest.mark.parametrize("name", ["restore", "measure", "degrade", "train", "evaluate", "verify", "serve"])
def test_help_includes_example(run_cli, name):
    assert f"\n  firmflow {name} " in run_cli(name, "--help")[0]
