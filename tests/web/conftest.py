import os
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.web.driver import TIMEOUT_MS, Server, Tab, save_scene

PHONE = {"viewport": {"width": 390, "height": 800}, "has_touch": True, "is_mobile": True}
DESKTOP = {"viewport": {"width": 1280, "height": 800}}


@pytest.fixture(scope="session")
def browser():
    path = shutil.which("chromium") or shutil.which("chromium-browser")
    if path is None:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("Chromium is not on PATH.")
    expect.set_options(timeout=TIMEOUT_MS)
    with sync_playwright() as playwright:
        arguments = ["--disable-gpu", "--disable-quic", "--force-color-profile=srgb", "--process-per-site"]
        with playwright.chromium.launch(executable_path=path, args=arguments) as browser:
            yield browser


@pytest.fixture(scope="session")
def server(browser, tmp_path_factory):
    server = Server(tmp_path_factory.mktemp("server"))
    server.start_process()
    yield server
    server.stop_process()


@pytest.fixture(scope="session")
def desktop_context(browser, server):
    """An idle tab keeps the renderer process alive, so that each test does not start one."""
    with browser.new_context(**DESKTOP) as context:
        context.new_page().goto(server.url)
        yield context


@pytest.fixture
def open_tab(browser, desktop_context, server):
    """Desktop tabs share one connection pool. A script error or an external request fails the test."""
    pages, problems = [], []

    def open_page(is_phone=False):
        pages.append(page := browser.new_page(**PHONE) if is_phone else desktop_context.new_page())
        page.set_default_timeout(TIMEOUT_MS)
        page.on("pageerror", lambda error: problems.append(error.stack))
        # A URL that the content security policy blocks is not requested, and appears only in the console.
        page.on("console", lambda line: "Content Security Policy" in line.text and problems.append(line.text))
        page.on("request", lambda request: request.url.startswith(server.url) or problems.append(request.url))
        page.goto(server.url)
        page.wait_for_selector("body:not([inert])")
        return Tab(page)

    yield open_page
    for page in pages:
        if not page.is_closed():
            page.unroute_all(behavior="ignoreErrors")
            page.close()
    assert problems == []
    assert server.log_path.read_text() == ""


@pytest.fixture
def tab(open_tab):
    return open_tab()


@pytest.fixture
def image_path(tmp_path):
    return save_scene(tmp_path / "first.png")
