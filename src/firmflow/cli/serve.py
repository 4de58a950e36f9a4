"""firmflow serve."""

from importlib.util import find_spec
from typing import Annotated

from typer import Option

from firmflow.cli import options
from firmflow.errors import InputError


def run_serve(
    port: Annotated[int, Option(metavar="N", min=1, max=65535, help="The port to listen on.")] = 7860,
    model: options.Model = None,
    device: options.Device = None,
) -> None:
    """Start the web UI. It listens on the loopback interface only.

    \b
    firmflow serve --port 8000
    """
    if not (find_spec("starlette") and find_spec("uvicorn")):
        raise InputError(
            'The web UI requires Starlette and Uvicorn. In a clone of firmflow, run: pip install ".[web]"'
        )
    from firmflow import web

    web.serve(port, model, device)
