"""Run the application with Uvicorn, on a socket that is already listening."""

import socket
from pathlib import Path

import uvicorn

from firmflow.models.checkpoint import load
from firmflow.numerics.devices import resolve_device
from firmflow.web.app import build_app
from firmflow.web.restorer import Restorer
from firmflow.web.scheduler import open_scheduler


class _Server(uvicorn.Server):
    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        for listener in sockets or []:
            print(f"Open http://127.0.0.1:{listener.getsockname()[1]} (Ctrl+C stops it)", flush=True)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        # Uvicorn would wait indefinitely for a stalled upload or download.
        for connection in list(self.server_state.connections):
            connection.transport.abort()
        await super().shutdown(sockets)


def run_server(listener: socket.socket, directory: Path, model: str | None, device: str | None) -> None:
    if device is not None:
        resolve_device(device)
    # The path must be absolute, because the equivalent command runs in another directory.
    model_name = str(Path(model).absolute()) if model and Path(model).is_file() else model
    restorer = Restorer(load(model), model_name, device)
    with open_scheduler() as scheduler:
        app = build_app(directory, restorer, scheduler)
        _Server(uvicorn.Config(app, log_level="warning", ws="none", lifespan="off")).run([listener])
