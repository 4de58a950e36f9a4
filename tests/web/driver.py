"""Start `firmflow serve`, and operate its page as a user does."""

import io
import os
import re
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
from PIL import Image
from playwright.sync_api import expect

from firmflow.models.checkpoint import Model
from firmflow.models.config import ModelConfig

TIMEOUT_MS = 60_000  # Reached only when a test fails.
HEIGHT, WIDTH = 48, 72
JOB_URL = r"/jobs/\d+\??$"


class Server:
    """A `firmflow serve` process with a small untrained model."""

    def __init__(self, directory):
        self.directory, self.log_path = directory, directory / "log"
        Model.from_config(ModelConfig(widths=(8, 8), rounds=2)).save(directory / "small model.safetensors")
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        self.url = f"http://127.0.0.1:{self.port}"

    def start_process(self):
        arguments = ["serve", "--port", str(self.port), "--model", "small model.safetensors"]
        with self.log_path.open("a") as log:
            self.process = subprocess.Popen(
                [sys.executable, "-m", "firmflow", *arguments],
                cwd=self.directory,
                env=os.environ | {"TMPDIR": str(self.directory)},
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
            )
        with self.process.stdout as stdout:
            assert self.url in stdout.readline(), self.log_path.read_text()

    def stop_process(self):
        """Send SIGTERM, and return the exit status."""
        self.process.terminate()
        return self.process.wait(TIMEOUT_MS / 1000)

    def list_resource_directories(self):
        return list(self.directory.glob("firmflow-*/*"))


class Tab:
    def __init__(self, page):
        self.page = page

    def find_element(self, element_id):
        return self.page.locator(f"#{element_id}")

    def press_button(self, name):
        self.page.get_by_role("button", name=name, exact=True).click()

    def select_radio(self, name):
        self.page.get_by_role("radio", name=name, exact=True).check()

    def select_option(self, label, option):
        self.page.get_by_label(label, exact=True).select_option(label=option)

    def choose_file(self, path):
        self.find_element("image-file").set_input_files(path)

    def open_image(self, path):
        self.choose_file(path)
        expect(self.find_element("image-name")).to_contain_text(path.name)

    def wait_for_result(self):
        expect(self.find_element("status")).to_contain_text("Restored in")

    def restore_image(self):
        self.press_button("Restore")
        self.wait_for_result()

    def wait_until(self, predicate):
        """Poll `predicate` while Playwright dispatches its events."""
        deadline = time.monotonic() + TIMEOUT_MS / 1000
        while not predicate():
            assert time.monotonic() < deadline, "timeout"
            self.page.wait_for_timeout(20)

    def get_viewer_centre(self):
        box = self.find_element("map").bounding_box()
        return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2

    def get_zoom(self):
        return int(self.find_element("zoom").text_content().removesuffix("%")) / 100

    def drag_mouse(self, start, end, button="left"):
        """`start` and `end` are (x, y) offsets from the viewer's centre, in CSS pixels."""
        centre = np.array(self.get_viewer_centre())
        for offset, action in (start, self.page.mouse.down), (end, self.page.mouse.up):
            self.page.mouse.move(*(centre + offset).tolist(), steps=2)
            action(button=button)

    def draw_stroke(self, tool, start=(10, 12), end=(50, 12)):
        """`start` and `end` are the (column, row) of pixels in a centred image of `WIDTH`×`HEIGHT`."""
        self.select_radio(tool)
        self.drag_mouse(*((np.array([start, end]) + 0.5 - (WIDTH / 2, HEIGHT / 2)) * self.get_zoom()))

    def capture_viewer(self, left, top, width, height, origin=None):
        """Return the screen's RGB pixels in a rectangle relative to `origin`, by default the viewer's centre."""
        x, y = origin or self.get_viewer_centre()
        clip = {"x": round(x + left), "y": round(y + top), "width": width, "height": height}
        return np.asarray(Image.open(io.BytesIO(self.page.screenshot(clip=clip))).convert("RGB"), int)

    def save_downloads(self, directory):
        """Save every download under the name that the browser chooses, and return the paths."""
        paths = []
        for link in self.page.get_by_role("link", name="Download").all():
            with self.page.expect_download() as download:
                link.click()
            paths.append(Path(directory, download.value.suggested_filename))
            download.value.save_as(paths[-1])
        return paths

    def get_command(self):
        return self.find_element("command").input_value()


class ResponseGate:
    """Withholds the responses whose URL and text match, until `release_responses`."""

    def __init__(self, tab, url_pattern, text):
        self._tab, self._text, self._held, self._is_open = tab, text, [], False
        tab.page.route(re.compile(url_pattern), self._handle_route)

    def _handle_route(self, route):
        if self._is_open or route.request.method == "DELETE":
            return route.continue_()
        response = route.fetch()
        if self._text in response.text():
            return self._held.append((route, response))
        return route.fulfill(response=response)

    def wait_for_response(self):
        """Wait until one response is withheld, and let all later ones pass."""
        self._tab.wait_until(lambda: self._held)
        self._is_open = True

    def release_responses(self):
        for route, response in self._held:
            route.fulfill(response=response)
            route.request.response().finished()
        # Lets the page handle the responses and render a frame.
        self._tab.page.wait_for_timeout(150)


def make_scene(height=HEIGHT, width=WIDTH):
    """Return a noisy RGB image in [0, 1]."""
    rows, columns = np.mgrid[:height, :width]
    scene = 0.5 + 0.25 * np.sin(rows / 5)[..., None] * np.cos(columns[..., None] / [5, 7, 9])
    return np.random.default_rng(0).normal(scene, 0.01)


def save_scene(path, height=HEIGHT, width=WIDTH):
    Image.fromarray((255 * make_scene(height, width)).astype(np.uint8)).save(path, "PNG", compress_level=0)
    return path


def find_path(paths, pattern):
    [path] = [path for path in paths if re.search(pattern + "$", path.name)]
    return path
