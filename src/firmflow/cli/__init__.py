"""The firmflow CLI. Each subcommand defers its imports until it runs, so that --help does not load PyTorch."""

import os
import sys
import warnings
from typing import Annotated

import typer

from firmflow.cli import console, degrade, evaluate, measure, restore, serve, train, verify
from firmflow.errors import InputError

app = typer.Typer(
    help="Restore an image from noise, blur, low resolution, missing pixels, MRI or CT, with error bars.",
    epilog="Example: firmflow restore photo.jpg --blur auto --std error.png",
    add_completion=False,
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
app.command("restore")(restore.run_restore)
app.command("measure")(measure.run_measure)
app.command("degrade")(degrade.run_degrade)
app.command("train")(train.run_train)
app.command("evaluate")(evaluate.run_evaluate)
app.command("verify")(verify.run_verify)
app.command("serve")(serve.run_serve)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        from firmflow.jobs.version import get_version

        console.print_result(f"firmflow {get_version()}")
        raise typer.Exit


@app.callback()
def _declare_global_options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version and exit."),
    ] = False,
) -> None:
    """Typer takes the options that precede a subcommand from this signature."""


def main(arguments: list[str] | None = None) -> None:
    # Makes PyTorch request transparent huge pages, which avoids most page faults on large images.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    console.escape_unencodable_output()
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: console.print_warning(str(message))
        try:
            app(arguments, prog_name="firmflow")
        except InputError as error:
            console.print_error(str(error))
            sys.exit(2)
