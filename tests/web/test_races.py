"""Late responses, concurrent tabs and lost connections, in Chromium."""

import pytest
from playwright.sync_api import expect

from firmflow.web.app import EXAMPLE_PATH
from tests.web.driver import JOB_URL, ResponseGate, save_scene


@pytest.fixture
def second_path(tmp_path):
    return save_scene(tmp_path / "second.png", 40, 40)


def start_long_restoration(tab, directory):
    """Start a restoration that takes several minutes, which exceeds the tests' timeout."""
    tab.open_image(save_scene(directory / "large.png", 600, 600))
    tab.select_option("Enlarge", "4×")
    tab.page.get_by_text("More", exact=True).click()
    tab.select_option("Samples", "4 plausible versions (slow)")
    tab.press_button("Restore")


def test_new_image_starts_from_default_settings(tab, image_path):
    tab.press_button("Try the example")
    expect(tab.find_element("blur")).to_have_value("motion")
    tab.find_element("noise").fill("3")
    tab.select_option("Enlarge", "2×")
    tab.open_image(image_path)
    tab.restore_image()
    assert tab.get_command().startswith("firmflow restore first.png --std first.std.tif --model ")


@pytest.mark.parametrize(("noise", "response_text"), [("", '"command"'), ("3000", "first.png: ")])
def test_late_result_or_error_is_dropped_after_opening_another_image(
    tab, image_path, second_path, noise, response_text
):
    tab.open_image(image_path)
    gate = ResponseGate(tab, JOB_URL, response_text)
    tab.find_element("noise").fill(noise)
    tab.press_button("Restore")
    gate.wait_for_response()
    tab.open_image(second_path)
    gate.release_responses()
    expect(tab.find_element("after-label")).to_have_text("Preview")
    for element_id in "result", "status", "error", "progress":
        assert tab.find_element(element_id).is_hidden()


def test_late_upload_does_not_replace_a_newer_one(tab, image_path, second_path):
    gate = ResponseGate(tab, "name=first.png", "")
    tab.choose_file(image_path)
    gate.wait_for_response()
    tab.open_image(second_path)
    gate.release_responses()
    assert tab.find_element("image-name").text_content() == "second.png · 40×40"
    assert tab.find_element("error").is_hidden()


def test_auto_blur_fills_sliders_unless_the_user_has_changed_them(tab):
    gate = ResponseGate(tab, JOB_URL, '"shape":"motion"')
    tab.press_button("Try the example")
    length = tab.page.get_by_role("spinbutton", name="Length")
    length.fill("3")
    tab.select_option("Blur", "Auto")
    gate.wait_for_response()
    tab.select_option("Blur", "Motion")
    length.fill("5")
    gate.release_responses()
    assert length.input_value() == "5"

    tab.select_option("Blur", "Auto")
    expect(tab.find_element("preview")).to_contain_text("Found and removed a blur: Motion")
    tab.select_option("Blur", "Motion")
    assert float(length.input_value()) == pytest.approx(17, abs=1)


def test_blur_is_detected_before_restoring(tab):
    tab.open_image(EXAMPLE_PATH)
    expect(tab.find_element("preview")).to_contain_text("appears to be blurred: Motion")
    tab.restore_image()
    tab.press_button("Set Blur to Auto")
    assert tab.find_element("blur").input_value() == "auto"
    assert "appears to be blurred" not in tab.page.locator("aside").inner_text()


def test_number_beyond_slider_range_is_used(tab, image_path):
    tab.open_image(image_path)
    tab.select_option("Blur", "Motion")
    tab.page.get_by_role("spinbutton", name="Angle").press("Control+a")
    tab.page.keyboard.type("200.5")
    expect(tab.find_element("preview")).to_contain_text("9 pixels at 200.5°")
    for role in "spinbutton", "slider":
        assert tab.page.get_by_role(role, name="Angle").input_value() == "200.5"


def test_result_that_arrives_after_an_edit_is_out_of_date(tab, image_path):
    tab.open_image(image_path)
    gate = ResponseGate(tab, JOB_URL, '"command"')
    tab.press_button("Restore")
    gate.wait_for_response()
    tab.find_element("noise").fill("4")
    gate.release_responses()
    expect(tab.find_element("out-of-date")).to_be_visible()
    expect(tab.find_element("preview")).to_contain_text("Removed noise")
    assert tab.find_element("noise").input_value() == "4"


def test_double_click_restores_once(tab, image_path):
    tab.open_image(image_path)
    requests = []
    tab.page.on(
        "request", lambda request: request.method == "PUT" and requests.append(request.post_data_json)
    )
    gate = ResponseGate(tab, JOB_URL, '"command"')
    tab.find_element("restore").dblclick(delay=100)
    gate.wait_for_response()
    gate.release_responses()
    tab.wait_for_result()
    assert [body["target"] for body in requests].count("image") == 1


def test_stop_works_while_queued_and_while_running(open_tab, server, image_path, tmp_path):
    first, second = open_tab(), open_tab()
    start_long_restoration(first, tmp_path)
    second.open_image(image_path)
    expect(second.find_element("after-label")).to_have_text("Preview")
    second.press_button("Restore")
    expect(second.find_element("status")).to_contain_text("Waiting for an earlier restoration")
    second.press_button("Stop")
    expect(second.find_element("status")).to_have_text("Stopped.")
    expect(first.find_element("status")).to_contain_text("Restoring the whole image")

    first.press_button("Stop")
    second.restore_image()
    assert len(list(server.directory.glob("firmflow-*/*/restored.png"))) == 1


def test_seven_tabs_work_and_closing_them_deletes_their_files(open_tab, server, image_path):
    tabs = [open_tab() for _ in range(7)]
    for tab in tabs[-1], tabs[0]:
        tab.open_image(image_path)
        tab.restore_image()
    assert server.list_resource_directories()
    for tab in tabs[-1], tabs[0]:
        tab.page.close()
    tabs[1].wait_until(lambda: not server.list_resource_directories())


def test_result_survives_failed_run_and_errors_clear_with_their_cause(tab, image_path):
    tab.open_image(image_path)
    tab.restore_image()
    tab.find_element("noise").fill("<b>invalid")
    tab.press_button("Restore")
    expect(tab.find_element("error")).to_contain_text("not '<b>invalid'")
    expect(tab.find_element("after-label")).to_have_text("Out of date")
    assert tab.find_element("out-of-date").is_visible()
    assert len(tab.save_downloads(image_path.parent)) == 2
    tab.press_button("Revert the changes")
    assert tab.find_element("error").is_hidden() and tab.find_element("out-of-date").is_hidden()

    tab.draw_stroke("Fill")
    assert tab.find_element("out-of-date").is_visible()
    tab.press_button("Undo")
    assert tab.find_element("out-of-date").is_hidden()


def test_paint_survives_clear_cancelled_example_and_unreadable_file(tab, image_path, tmp_path):
    tab.open_image(image_path)
    tab.draw_stroke("Fill")
    tab.press_button("Clear")
    tab.page.keyboard.press("Control+z")
    tab.press_button("Try the example")
    expect(tab.page.get_by_role("dialog")).to_contain_text("discards your paint")
    tab.page.keyboard.press("Escape")
    (invalid_path := tmp_path / "<i>a & b.png").write_text("not an image")
    tab.choose_file(invalid_path)
    tab.press_button("Discard and open")
    expect(tab.find_element("error")).to_contain_text("Cannot read <i>a & b.png: it is not a PNG")
    tab.restore_image()
    assert "first.png" in tab.get_command() and "--missing" in tab.get_command()


def test_restoration_survives_dropped_connection(tab, image_path):
    tab.open_image(image_path)

    def drop_response(route):
        route.fetch()
        route.abort()

    tab.page.route("**/jobs/*", drop_response)
    tab.press_button("Restore")
    expect(tab.find_element("status")).to_contain_text("No connection")
    tab.page.unroute_all(behavior="wait")
    tab.wait_for_result()


def test_sigterm_deletes_files_and_paint_survives_server_restart(open_tab, server, image_path, tmp_path):
    tab, busy_tab = open_tab(), open_tab()
    tab.open_image(image_path)
    tab.draw_stroke("Fill")
    start_long_restoration(busy_tab, tmp_path)
    expect(busy_tab.find_element("status")).to_contain_text("Restoring the whole image")
    assert server.stop_process() == 0
    remaining_directories = list(server.directory.glob("firmflow-*"))
    busy_tab.page.close()
    tab.press_button("Restore")
    server.start_process()
    tab.wait_for_result()
    assert "--missing" in tab.get_command() and remaining_directories == []
