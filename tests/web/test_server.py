"""The server's guards and its HTTP interface, without a page."""

import asyncio
import http.client
import json
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from uuid import uuid4

import pytest

from firmflow import web
from firmflow.errors import InputError
from firmflow.web import app
from firmflow.web.restorer import Restorer
from firmflow.web.server import run_server


def send_request(server, method, path, body=None, headers=()):
    with closing(http.client.HTTPConnection("127.0.0.1", server.port)) as connection:
        connection.request(method, path, body, dict(headers))
        response = connection.getresponse()
        response.read()
        return response


def test_serve_reports_port_in_use():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        with pytest.raises(InputError, match=f"Port {port} is in use"):
            web.serve(port, None)


def test_server_rejects_invalid_device(tmp_path):
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        pytest.raises(InputError, match="device 'invalid'"),
    ):
        run_server(listener, tmp_path, None, "invalid")


@pytest.mark.skipif(sys.platform != "linux", reason="Requires /proc/net.")
def test_server_listens_on_loopback_only(server):
    rows = [
        line.split() for table in Path("/proc/net").glob("tcp*") for line in table.read_text().splitlines()
    ]
    listening = [row[1] for row in rows if row[3] == "0A" and row[1].endswith(f":{server.port:04X}")]
    assert listening == [f"0100007F:{server.port:04X}"]


@pytest.mark.parametrize(
    ("path", "headers", "status"),
    [
        ("/", {}, 200),
        ("/", {"Host": "localhost:9", "Origin": "http://localhost:9"}, 200),
        ("/", {"Host": "localhost.invalid:9"}, 403),
        ("/api/config", {"Origin": "http://site.invalid"}, 403),
        ("/../app.py", {}, 404),
        ("/%2e%2e/app.py", {}, 404),
    ],
)
def test_guard_allows_only_same_origin_requests_for_the_page(server, path, headers, status):
    response = send_request(server, "GET", path, headers=headers)
    assert response.status == status
    assert response.headers["content-security-policy"].startswith("default-src 'self';")
    assert response.headers["cache-control"] == "no-store"


def test_resources_belong_to_one_tab_and_invalid_requests_are_rejected(server, image_path):
    tab_url, content = f"/api/tabs/{uuid4()}", image_path.read_bytes()
    tile = "/images/1/layers/original/0/0/0/0"
    requests = [
        ("PUT", f"{tab_url}/images/1?name=../../moved.png", content, 200),
        ("PUT", f"{tab_url}/images/1?name=retry.png", content, 200),
        ("GET", tab_url + tile, None, 200),
        ("GET", f"/api/tabs/{uuid4()}{tile}", None, 404),
        ("GET", f"{tab_url}/images/1/layers/original/1/0/0/0", None, 404),
        ("GET", f"{tab_url}/images/1/layers/original/0/99/0/0", None, 404),
        ("GET", f"{tab_url}/images/1/layers/original/0/0/1/0", None, 404),
        ("PUT", f"{tab_url}/jobs/2", json.dumps({"image": 1, "settings": {"scale": 99}}), 400),
        ("PUT", f"{tab_url}/jobs/2", json.dumps({"image": 7}), 404),
    ]
    for method, path, body, status in requests:
        assert send_request(server, method, path, body).status == status, path
    assert not list(server.directory.rglob("moved.png"))
    send_request(server, "DELETE", tab_url)
    assert send_request(server, "GET", tab_url + tile).status == 404


def test_upload_over_limit_is_rejected_and_deleted(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr(app, "MAX_UPLOAD_BYTES", 2**20)
    path = f"/api/tabs/{uuid4()}/kernels/1"
    scope = {"type": "http", "method": "PUT", "path": path, "query_string": b"name=a.txt"}
    messages = []

    async def receive_chunk():
        return {"type": "http.request", "body": bytes(2**18), "more_body": True}

    async def record_message(message):
        messages.append(message)

    application = app.build_app(tmp_path, Restorer(tiny_model), None)
    call = application(scope | {"headers": [(b"host", b"localhost")]}, receive_chunk, record_message)
    # Playwright's event loop may be running in this thread.
    with ThreadPoolExecutor() as executor:
        executor.submit(asyncio.run, call).result()
    assert messages[1]["body"] == b"a.txt exceeds the upload limit of 1 MB."
    assert not list(tmp_path.iterdir())
