"""What the page displays, and its operation by mouse, touch and keyboard."""

import numpy as np
import pytest
from PIL import Image
from PIL.PngImagePlugin import PngInfo
from playwright.sync_api import expect

from firmflow.files import heatmap, images
from firmflow.files.masks import read_mask
from firmflow.web.app import MAX_UPLOAD_BYTES
from firmflow.web.layers import MAX_ERROR_LEVELS
from tests.web.driver import HEIGHT, JOB_URL, WIDTH, ResponseGate, find_path, save_scene


def get_mask_centre(tab, directory):
    """Restore, and return the (x, y) of the fill mask's centroid relative to the image's centre."""
    tab.restore_image()
    rows, columns = np.nonzero(read_mask(find_path(tab.save_downloads(directory), r"mask-\w+\.png")))
    return columns.mean() + 0.5 - WIDTH / 2, rows.mean() + 0.5 - HEIGHT / 2


def touch_viewer(tab, *frames):
    """Each frame has every finger's (x, y) offset from the viewer's centre."""
    session, (x, y) = tab.page.context.new_cdp_session(tab.page), tab.get_viewer_centre()
    finger_count = 0
    for frame in [*frames, []]:
        event = "touchStart" if len(frame) > finger_count else "touchMove" if frame else "touchEnd"
        points = [{"x": x + dx, "y": y + dy, "id": index} for index, (dx, dy) in enumerate(frame)]
        session.send("Input.dispatchTouchEvent", {"type": event, "touchPoints": points})
        finger_count = len(frame)


def test_wide_image_is_previewed_then_compared_pixel_for_pixel(tab, tmp_path):
    height, width = 100, 2400
    tab.open_image(path := save_scene(tmp_path / "wide.png", height, width))
    gate = ResponseGate(tab, JOB_URL, '"command"')
    tab.find_element("noise").fill("10")
    tab.press_button("Restore")
    expect(tab.find_element("after-label")).to_have_text("Preview")
    assert tab.get_zoom() == 1 and tab.find_element("progress").is_visible()
    gate.wait_for_response()
    gate.release_responses()
    tab.wait_for_result()
    for element_id in "map", "download":
        expect(tab.find_element(element_id)).to_be_in_viewport(ratio=1)
    original, restored, std = (
        images.read_image(path).planes[0] for path in (path, *tab.save_downloads(tmp_path))
    )
    assert np.abs(restored - original.astype(int)).max() > 2

    centre = tab.get_viewer_centre()

    def wait_for_pixels(expected, left, pan_offset, tolerance):
        region = expected[:, width // 2 + left + pan_offset :][:, :200]
        tab.wait_until(
            lambda: np.abs(tab.capture_viewer(left, -50, 200, height, centre) - region).max() <= tolerance
        )

    wait_for_pixels(original, -210, 0, tolerance=0)
    # The download is dithered in smooth gradients.
    wait_for_pixels(restored, 10, 0, tolerance=1)
    tab.drag_mouse((0, 0), (-300, 0))
    wait_for_pixels(restored, -210, 0, tolerance=1)
    tab.select_radio("Fill")
    tab.drag_mouse((400, 200), (-400, 200), button="middle")
    tab.select_radio("Restored")
    wait_for_pixels(restored, -210, 800, tolerance=1)
    tab.select_radio("Error map")
    expect(tab.find_element("error-legend")).to_contain_text("A typical pixel may be off by")
    indices = (heatmap.compute_channel_rms(std) / MAX_ERROR_LEVELS * 255).clip(0, 255).round().astype(int)
    wait_for_pixels(heatmap.PALETTE[indices], -210, 800, tolerance=2)


def test_transparency_and_colour_space_are_applied(tab, tmp_path):
    pixels = np.full((HEIGHT, WIDTH, 4), (200, 100, 50, 255), np.uint8)
    pixels[: HEIGHT // 2] = 0, 255, 0, 0
    display_p3 = PngInfo()
    display_p3.add(b"cICP", bytes([12, 13, 0, 1]))
    Image.fromarray(pixels).save(tmp_path / "p3.png", pnginfo=display_p3)
    tab.open_image(tmp_path / "p3.png")
    tab.restore_image()
    tab.wait_until(lambda: tab.page.locator(".leaflet-tile-loaded").count() == 2)
    for left in -100, 100:
        assert set(tab.capture_viewer(left, -200, 50, 150).ravel()) <= {153, 204}
        # Display P3 (200, 100, 50) in sRGB.
        assert tab.capture_viewer(left, 200, 1, 1)[0, 0] == pytest.approx([215, 93, 31], abs=3)


def test_next_image_is_centred_after_a_larger_one(tab, image_path, tmp_path):
    tab.open_image(save_scene(tmp_path / "wide.png", 40, 2400))
    expect(tab.find_element("after-label")).to_have_text("Preview, inside the frame")
    tab.select_radio("Error map")
    tab.open_image(image_path)
    expect(tab.find_element("after-label")).to_have_text("Preview")
    tab.draw_stroke("Fill", (20, 10), (20, 30))
    assert get_mask_centre(tab, tmp_path) == pytest.approx((20.5 - WIDTH / 2, 20.5 - HEIGHT / 2), abs=0.25)


def test_brush_has_outline_and_space_pans(tab, image_path):
    tab.open_image(image_path)
    tab.select_radio("Fill")
    tab.find_element("brush-size").fill("60")
    x, y = tab.get_viewer_centre()
    tab.page.mouse.move(x + 100, y)
    expected_box = {"x": x + 70, "y": y - 30, "width": 60, "height": 60}
    assert tab.find_element("brush-outline").bounding_box() == pytest.approx(expected_box, abs=1)
    tab.page.keyboard.down("Space")
    tab.drag_mouse((100, 0), (100 - 10 * tab.get_zoom(), 0))
    tab.page.keyboard.up("Space")
    tab.drag_mouse((0, -100), (0, 100))
    assert get_mask_centre(tab, image_path.parent) == pytest.approx((10, 0), abs=0.75)


def test_keyboard_alone_opens_paints_restores_and_downloads(tab, image_path):
    keyboard = tab.page.keyboard

    def press_tab_until(selector):
        for _ in range(40):
            keyboard.press("Tab")
            if tab.page.evaluate("selector => document.activeElement.matches(selector)", selector):
                return
        pytest.fail(f"Tab does not reach {selector}.")

    with tab.page.expect_file_chooser() as chooser:
        press_tab_until("#open")
        keyboard.press("Enter")
    chooser.value.set_files(image_path)
    expect(tab.find_element("after-label")).to_have_text("Preview")
    press_tab_until("#divider")
    keyboard.press("Home")
    expect(tab.find_element("divider")).to_have_attribute("aria-valuenow", "0")
    press_tab_until("[name=tool]")
    keyboard.press("ArrowRight")
    keyboard.press("Shift+Tab")
    keyboard.press("Shift+Tab")
    keyboard.press("Enter")
    press_tab_until("#restore")
    keyboard.press("Enter")
    expect(tab.find_element("result")).to_contain_text("Filled in")
    press_tab_until("#download")
    with tab.page.expect_download() as download:
        keyboard.press("Enter")
    assert download.value.suggested_filename == "first.restored.png"


def test_phone_pinch_zooms_without_painting_and_downloads_are_distinct(open_tab, tmp_path):
    tab = open_tab(is_phone=True)
    tab.open_image(save_scene(tmp_path / f"{'long_name_' * 8}.png"))
    tab.select_radio("Fill")
    zoom = tab.get_zoom()
    touch_viewer(tab, [(-30, 0)], [(-30, 0), (30, 0)], [(-45, 0), (45, 0)], [(-60, 0), (60, 0)])
    tab.wait_until(lambda: tab.get_zoom() == pytest.approx(2 * zoom, rel=0.02))
    expect(tab.find_element("undo")).to_be_disabled()
    touch_viewer(tab, [(100, -50)], [(100, 0)], [(100, 50)])
    assert get_mask_centre(tab, tmp_path) == pytest.approx((100 / tab.get_zoom(), 0), abs=0.75)
    labels = [text.splitlines()[0] for text in tab.page.get_by_role("link").all_inner_texts()]
    assert labels == ["Download restored image", "Download error values", "Download fill mask"]
    assert tab.page.evaluate("document.documentElement.scrollWidth") == 390


def test_file_over_upload_limit_is_rejected(tab, tmp_path):
    with (tmp_path / "<i>large.png").open("wb") as file:
        file.truncate(MAX_UPLOAD_BYTES + 1)
    tab.choose_file(tmp_path / "<i>large.png")
    expect(tab.find_element("error")).to_have_text("<i>large.png exceeds the upload limit of 512 MB.")
