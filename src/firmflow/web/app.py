"""The HTTP interface.

A tab owns resources: images, kernels and jobs. Each is at /api/tabs/TAB/KIND/REVISION, where TAB is the tab's
random ID and REVISION is the revision of its state that requested the resource. PUT is therefore idempotent,
and no request stays open, so the browser's limit of six connections does not limit the number of tabs.
"""

import mimetypes
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from tempfile import mkdtemp
from typing import Literal
from uuid import UUID

from pydantic import BaseModel, ValidationError
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import FileResponse, JSONResponse, PlainTextResponse, Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles
from starlette.types import ASGIApp

from firmflow.errors import InputError
from firmflow.files.heatmap import PALETTE
from firmflow.jobs.options import RestoreOptions
from firmflow.web.guard import RequestGuard
from firmflow.web.job import Job
from firmflow.web.layers import MAX_ERROR_LEVELS, TILE_SIZE, Layer
from firmflow.web.output import Output
from firmflow.web.previewer import PreviewArea, Previewer
from firmflow.web.restorer import Restorer
from firmflow.web.scheduler import Scheduler, Task
from firmflow.web.settings import Settings
from firmflow.web.uploads import Upload, UploadedImage

MAX_UPLOAD_BYTES = 512 * 2**20
EXAMPLE_PATH = Path(__file__).parents[1] / "data" / "example.png"
_TILE_LEVELS = range(-2, 16)


class JobRequest(BaseModel):
    """`image` and `kernel` are the revisions of uploads."""

    image: int
    kernel: int | None = None
    settings: Settings = Settings()
    target: Literal["image", "blur_check"] | PreviewArea = "image"


def build_app(directory: Path, restorer: Restorer, scheduler: Scheduler) -> ASGIApp:
    """Uploads and results are stored in subdirectories of `directory`."""
    # The Windows registry can map .js to text/plain, which a browser does not execute.
    mimetypes.add_type("text/javascript", ".js")
    api = _Api(directory, restorer, scheduler)
    tab, resource = "/api/tabs/{tab:uuid}", "/api/tabs/{tab:uuid}/{kind}/{revision:int}"
    layer = resource + "/layers/{layer}/{plane_index:int}"
    config = {
        "max_upload_bytes": MAX_UPLOAD_BYTES,
        "tile_size": TILE_SIZE,
        "max_error_levels": MAX_ERROR_LEVELS,
        "error_palette": PALETTE[::17].tolist(),
    }
    routes = [
        Route("/api/config", JSONResponse(config), methods=["GET"]),
        Route(tab + "/jobs/{revision:int}", api.put_job, methods=["PUT"]),
        Route(tab + "/jobs/{revision:int}", api.get_job),
        Route(tab + "/jobs/{revision:int}/downloads/{index:int}", api.get_download),
        Route(tab + "/images/{revision:int}", api.get_image),
        Route(resource, api.put_upload, methods=["PUT"]),
        Route(resource, api.delete_resource, methods=["DELETE"]),
        Route(tab, api.delete_tab, methods=["DELETE"]),
        Route(layer, api.get_plane),
        Route(layer + "/{level}/{column:int}/{row:int}", api.get_tile),
        Route("/example.png", lambda _: FileResponse(EXAMPLE_PATH)),
        Mount("/", StaticFiles(directory=Path(__file__).with_name("static"), html=True)),
    ]
    handlers = dict.fromkeys([InputError, ValidationError, ClientDisconnect], _reject_request)
    return RequestGuard(Starlette(routes=routes, exception_handlers=handlers))


def _reject_request(_: Request, error: Exception) -> Response:
    return PlainTextResponse(str(error), 400)


class _Api:
    """The request handlers. Those that modify `_tabs` are coroutines, so they share the event loop's thread."""

    def __init__(self, directory: Path, restorer: Restorer, scheduler: Scheduler) -> None:
        self._directory, self._restorer, self._scheduler = directory, restorer, scheduler
        self._previewer = Previewer(RestoreOptions(restorer.model, device=restorer.device))
        self._tabs: defaultdict[UUID, dict[int, Upload | Job]] = defaultdict(dict)

    async def put_upload(self, request: Request) -> Response:
        if request.path_params["kind"] not in ("images", "kernels"):
            raise HTTPException(404)
        resources = self._tabs[request.path_params["tab"]]
        upload = Upload.from_name(Path(mkdtemp(dir=self._directory)), request.query_params.get("name", ""))
        try:
            await _receive_file(request, upload.path)
            if request.path_params["kind"] == "images":
                upload = await run_in_threadpool(UploadedImage.from_upload, upload)
            if self._tabs.get(request.path_params["tab"]) is not resources:
                raise InputError("The tab was closed during the upload.")
        except Exception as error:
            upload.close()
            if isinstance(error, InputError | OSError):
                raise InputError(upload.replace_path(str(error))) from error
            raise
        # A retry after a lost response repeats an upload that succeeded.
        if resources.setdefault(request.path_params["revision"], upload) is not upload:
            upload.close()
        return JSONResponse(upload.to_json() if isinstance(upload, UploadedImage) else {})

    async def get_image(self, request: Request) -> Response:
        return JSONResponse(self._get_resource(request, UploadedImage).to_json())

    async def put_job(self, request: Request) -> Response:
        body = JobRequest.model_validate_json(await request.body())
        image = self._get_resource(request, UploadedImage, body.image)
        kernel = None if body.kernel is None else self._get_resource(request, Upload, body.kernel)
        resources, revision = self._tabs[request.path_params["tab"]], request.path_params["revision"]
        if revision not in resources:
            directory, task = (
                Path(mkdtemp(dir=self._directory)),
                Task(body.target if isinstance(body.target, str) else "preview"),
            )
            function = self._bind_function(body, image, kernel, directory, task)
            uploads = [image] if kernel is None else [image, kernel]
            resources[revision] = Job(self._scheduler, task, function, directory, uploads)
        return await self.get_job(request)

    async def get_job(self, request: Request) -> Response:
        return JSONResponse(self._get_resource(request, Job).to_json())

    async def delete_resource(self, request: Request) -> Response:
        resources = self._tabs.get(request.path_params["tab"], {})
        if (resource := resources.pop(request.path_params["revision"], None)) is not None:
            resource.close()
        return Response(status_code=204)

    async def delete_tab(self, request: Request) -> Response:
        for resource in self._tabs.pop(request.path_params["tab"], {}).values():
            resource.close()
        return Response(status_code=204)

    def get_download(self, request: Request) -> Response:
        downloads, index = self._get_output(request).downloads, request.path_params["index"]
        if index >= len(downloads):
            raise HTTPException(404)
        return FileResponse(downloads[index].path, filename=downloads[index].name)

    def get_plane(self, request: Request) -> Response:
        content = self._get_layer(request).encode_plane(request.path_params["plane_index"])
        return Response(content, media_type="image/png")

    def get_tile(self, request: Request) -> Response:
        layer, parameters = self._get_layer(request), request.path_params
        level = next((level for level in _TILE_LEVELS if str(level) == parameters["level"]), None)
        if level is None or not layer.has_tile(level, parameters["column"], parameters["row"]):
            raise HTTPException(404)
        content = layer.encode_tile(parameters["plane_index"], level, parameters["column"], parameters["row"])
        return Response(content, media_type="image/png")

    def _bind_function(
        self, body: JobRequest, image: UploadedImage, kernel: Upload | None, directory: Path, task: Task
    ) -> Callable[[], Output]:
        if body.target == "image":
            return partial(self._restorer.restore_image, image, kernel, body.settings, directory, task)
        if body.target == "blur_check":
            return partial(self._previewer.detect_blur, image)
        return partial(self._previewer.restore_area, image, kernel, body.settings, body.target, task)

    def _get_resource[Resource](
        self, request: Request, resource_type: type[Resource], revision: int | None = None
    ) -> Resource:
        """Return the tab's resource for `revision`, by default the one in the URL."""
        resources = self._tabs.get(request.path_params["tab"], {})
        resource = resources.get(request.path_params["revision"] if revision is None else revision)
        if not isinstance(resource, resource_type):
            raise HTTPException(404)
        return resource

    def _get_output(self, request: Request) -> Output:
        if (output := self._get_resource(request, Job).output) is None:
            raise HTTPException(404)
        return output

    def _get_layer(self, request: Request) -> Layer:
        is_image = request.path_params["kind"] == "images"
        layers: Mapping[str, Layer] = (
            self._get_resource(request, UploadedImage) if is_image else self._get_output(request)
        ).layers
        layer = layers.get(request.path_params["layer"])
        if layer is None or request.path_params["plane_index"] >= len(layer.pixels):
            raise HTTPException(404)
        return layer


async def _receive_file(request: Request, path: Path) -> None:
    with path.open("wb") as file:
        async for chunk in request.stream():
            if file.tell() + len(chunk) > MAX_UPLOAD_BYTES:
                raise InputError(f"{path} exceeds the upload limit of {MAX_UPLOAD_BYTES // 2**20} MB.")
            file.write(chunk)
