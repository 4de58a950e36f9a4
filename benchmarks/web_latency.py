"""The web UI's latency on the 12 MP photograph, in headless Chromium at 1280×800, with default settings.

Restore is pressed as soon as the image is open, so no preview is ready. "Seconds" is the elapsed time, and
"server cpu" is the server's CPU time in the same interval. Requires the `test` extra and `chromium` on PATH.
"""

import argparse
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import psutil
from playwright.sync_api import Page, sync_playwright

from benchmarks.table import Row, print_rows

IDLE_INTERVAL_SECONDS = 0.05


def measure_steps(page: Page, server: psutil.Process, path: Path) -> Iterator[Row]:
    def get_cpu_seconds() -> float:
        return sum(server.cpu_times()[:2])

    def start_timer() -> Callable[[str], Row]:
        start_time, start_cpu = time.perf_counter(), get_cpu_seconds()
        return lambda step: {
            "step": step,
            "seconds": time.perf_counter() - start_time,
            "server_cpu": get_cpu_seconds() - start_cpu,
        }

    def wait_for_text(element_id: str, pattern: str) -> None:
        page.wait_for_function(f"() => /{pattern}/.test(document.getElementById('{element_id}').textContent)")

    def wait_until_idle() -> None:
        cpu_seconds = None
        while cpu_seconds != (cpu_seconds := get_cpu_seconds()):
            time.sleep(IDLE_INTERVAL_SECONDS)

    read_timer = start_timer()
    page.set_input_files("#image-file", path)
    wait_for_text("image-name", "×")
    yield read_timer("Open")
    read_timer = start_timer()
    page.dispatch_event("#restore", "click")
    page.wait_for_function("() => document.querySelector('.leaflet-image-layer')?.complete")
    yield read_timer("Restore, to the first preview")
    wait_for_text("after-label", "^Preview$")
    yield read_timer("Restore, to the whole visible side")
    wait_for_text("status", "%")
    read_timer = start_timer()
    page.dispatch_event("#stop", "click")
    wait_until_idle()
    yield read_timer("Stop, to an idle server")
    read_timer = start_timer()
    page.dispatch_event("#restore", "click")
    wait_for_text("status", "Restored in")
    yield read_timer("Restore, to the downloads")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_directory", type=Path)
    path = parser.parse_args().data_directory / "formats" / "phone_12mp.jpg"
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "firmflow", "serve", "--port", str(port)]
    with psutil.Popen(command, stdout=subprocess.PIPE) as server, sync_playwright() as playwright:
        try:
            server.stdout.readline()
            browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
            page = browser.new_page(viewport={"width": 1280, "height": 800})
            page.set_default_timeout(0)
            page.goto(f"http://127.0.0.1:{port}")
            page.wait_for_selector("body:not([inert])")
            print_rows(measure_steps(page, server, path))
        finally:
            server.terminate()


if __name__ == "__main__":
    main()
