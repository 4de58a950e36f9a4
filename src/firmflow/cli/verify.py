"""firmflow verify."""

from pathlib import Path
from typing import Annotated

from typer import Exit, Option

from firmflow.cli import console


def run_verify(
    plots: Annotated[
        Path | None, Option(metavar="DIR", help="Save a plot of each claim in this directory.")
    ] = None,
) -> None:
    """Check the method's theory against exact solutions. The exit status is 1 if a claim fails.

    \b
    firmflow verify --plots claims/
    """
    from firmflow import verification

    checks = verification.verify()
    console.print_table(
        ["claim", "error", "tolerance", ""],
        [
            (check.claim, f"{check.error:.1e}", f"{check.tolerance:.1e}", "ok" if check.passed else "FAILED")
            for check in checks
        ],
    )
    if plots is not None:
        console.print_status(f"Saved {len(verification.save_plots(checks, plots))} plots in {plots}.")
    if not all(check.passed for check in checks):
        raise Exit(1)
