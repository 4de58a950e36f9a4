"""firmflow verify."""

from dataclasses import replace
from pathlib import Path

import pytest

from firmflow import verification
from firmflow.verification import velocity


@pytest.mark.parametrize("status", [0, 1])
def test_verify_prints_claims_and_exits_with_1_on_failure(run_cli, monkeypatch, status):
    check = velocity.check_stacked_mean()
    check = replace(check, error=2 * check.tolerance) if status else check
    monkeypatch.setattr(verification, "verify", lambda: [check])
    stdout, _ = run_cli("verify", "--plots", "plots", status=status)
    assert (
        check.claim in stdout
        and ("FAILED" in stdout) == bool(status)
        and len(list(Path("plots").iterdir())) == 1
    )
