"""End-to-end tests of the video timeline in headless Chromium."""

import io
import re
from concurrent.futures import ThreadPoolExecutor

import av
import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect
from scipy.interpolate import PchipInterpolator

from framer.cli.main import main
from framer.studio import gap_confidence
from tests.retiming.videos import (
    analyze_tone,
    find_pan_offsets,
    make_panning_frames,
    read_video,
    set_non_square_pixels,
    write_video,
)
from tests.scenes import load_photograph, make_texture, paste_disc
from tests.studio.page_actions import (
    add_straight_trajectory,
    download_file,
    drag_mouse,
    expect_last_step,
    expect_notice,
    expect_save_status,
    expect_toast,
    export_drags,
    get_center,
    get_state,
    open_second_tab,
    open_video,
    press_keys,
    read_canvas,
    render_and_wait,
    seek_video,
    type_value,
    upload_files,
)
from tests.studio.servers import create_project

VIDEO_SIZE = (96, 64)


def write_hlg_video(path, frames, **options):
    def set_hlg_tags(stream):
        encoder = stream.codec_context
        encoder.color_primaries, encoder.color_trc, encoder.colorspace = 9, 18, 9  # BT.2020 with HLG, in ITU-T H.273

    encoder_options = {"x265-params": "log-level=none", "preset": "ultrafast", "crf": "20"}
    return write_video(
        path,
        frames,
        pixel_format="yuv420p10le",
        codec="libx265",
        setup=set_hlg_tags,
        options=encoder_options,
        **options,
    )


@pytest.fixture
def video_page(empty_page, tmp_path):
    """The page with a paused video of 2 s at 10 fps, which pans by 4 pixels a frame, at a speed of 1/4."""
    open_video(empty_page, write_video(tmp_path / "pan.mp4", make_panning_frames(range(0, 80, 4))))
    return empty_page


def get_speed_knots(page):
    return get_state(page)["video"]["speed"]


def read_output_duration(page):
    expect(page.locator("#output-duration")).not_to_contain_text("…")
    return float(page.inner_text("#output-duration").split()[3])


def wait_for_pan_offset(page, expected_offset):
    """Poll the player's canvas, since its interpolated frames arrive asynchronously."""
    for _ in range(300):
        (offset,) = find_pan_offsets([read_canvas(page, "#video-canvas", VIDEO_SIZE)])
        if offset == expected_offset:
            return
        page.wait_for_timeout(200)
    pytest.fail(f"the displayed frame has pan offset {offset}, expected {expected_offset}")


@pytest.mark.slow
def test_speed_ramp_with_edited_interval_matches_cli_and_round_trips(empty_page, tmp_path, real_previews):
    page = empty_page
    frames = make_panning_frames(range(0, 96, 8)) + make_panning_frames(range(0, 64, 8), seed=1)
    video_path = write_video(tmp_path / "two shots.mp4", frames)  # 2 s, with a cut at 1.2 s
    open_video(page, video_path)
    start_handle = page.locator("[data-trim-edge=start]").bounding_box()
    left = start_handle["x"] + start_handle["width"]
    right = page.locator("[data-trim-edge=end]").bounding_box()["x"]
    filmstrip_y = page.locator("#timeline > svg").bounding_box()["y"] + 20

    def convert_time_to_x(time):
        return left + (right - left) * time / 2

    cut_marker = page.locator("#timeline .cut-marker").bounding_box()
    assert cut_marker["x"] + cut_marker["width"] / 2 == pytest.approx(convert_time_to_x(1.2), abs=2)

    # Trim to [0.2 s, 1 s], and ramp from full speed down to 1/4.
    drag_mouse(page, [(left - 6, filmstrip_y), (convert_time_to_x(0.2), filmstrip_y)])
    page.mouse.click(convert_time_to_x(0.95), filmstrip_y)
    page.keyboard.press("o")
    page.locator("#constant-speeds").get_by_text("1×").click()  # noqa: RUF001
    quarter_speed_label = page.locator("#timeline text", has_text="1/4").bounding_box()
    page.mouse.click(convert_time_to_x(0.6), quarter_speed_label["y"] + quarter_speed_label["height"] + 1)
    np.testing.assert_allclose(get_state(page)["video"]["speed"], [(0, 1), (0.6, 0.25)], atol=0.01)

    page.mouse.click(convert_time_to_x(0.76), filmstrip_y)
    wait_for_pan_offset(page, 60)  # halfway between frames 7 and 8

    page.click("#edit-interval")
    expect(page.locator("#panes figcaption")).to_have_text(["Frame 7", "Frame 8"])
    add_straight_trajectory(page, (50, 30), (42, 30), VIDEO_SIZE)
    page.click("#close-interval")
    expect(page.locator("#timeline .interval-marker")).to_have_count(1)
    drags_path = download_file(page, "Save drags")
    drags = export_drags(page)
    assert (drags["start"], drags["end"], drags["gaps"][0]["frame"]) == (0.2, 1, 7)

    render_and_wait(page)
    rendered_frames = read_video(download_file(page, "MP4"))[0]
    expected_duration = np.log((1 - 1.25 * 0.2) / 0.25) / 1.25 + 0.4 / 0.25  # the integral of 1 / speed
    assert len(rendered_frames) == pytest.approx(10 * expected_duration, abs=1)
    displayed_duration = read_output_duration(page)
    assert displayed_duration == pytest.approx(len(rendered_frames) / 10, abs=0.005)
    arguments = [video_path, "--model", "flow", "--drags", drags_path, "-o", tmp_path / "cli.mp4"]
    assert main(["slowmo", *map(str, arguments)]) == 0
    np.testing.assert_array_equal(rendered_frames, read_video(tmp_path / "cli.mp4")[0])

    upload_files(page, video_path)
    expect(page.locator("#name")).to_have_text("two shots 2")
    expect(page.locator("#timeline")).to_be_visible()
    upload_files(page, drags_path)
    expect(page.locator("#timeline .interval-marker")).to_have_count(1)
    assert export_drags(page) == drags


def test_hdr_video_can_be_mended_plays_with_audio_and_downloads_in_10_bits(empty_page, tmp_path):
    page = empty_page
    open_video(page, write_hlg_video(tmp_path / "phone.mov", make_panning_frames([0, 4, 8]), tone_onset=0.05))
    seek_video(page, 0)
    page.click("#edit-interval")
    for pane in ("start", "end"):
        expect(page.locator(f"#{pane} > image").first).to_have_attribute("href", re.compile("exact"))
    add_straight_trajectory(page, (50, 30), (46, 30), VIDEO_SIZE)
    render_and_wait(page)
    video = page.locator("#render-jobs video")
    expect(video).to_have_js_property("videoWidth", VIDEO_SIZE[0])
    download_path = download_file(page, "MP4")
    with av.open(download_path) as container:
        assert [frame.format.name for frame in container.decode(video=0)] == ["yuv420p10le"] * 12
    playback_path = tmp_path / "playback.mp4"
    playback_path.write_bytes(page.request.get(video.evaluate("video => video.src")).body())
    assert analyze_tone(playback_path)[:2] == pytest.approx(analyze_tone(download_path)[:2], abs=0.01, rel=0.01)


def test_truncated_video_shows_warning_on_import_and_render(empty_page, tmp_path):
    complete_path = write_video(tmp_path / "complete.mkv", make_panning_frames(range(0, 40, 2)), options={"g": "1"})
    content = complete_path.read_bytes()
    (tmp_path / "short.mkv").write_bytes(content[: len(content) // 3])
    open_video(empty_page, tmp_path / "short.mkv")
    expect_toast(empty_page, "short.mkv is truncated")
    empty_page.get_by_label("Dismiss").click()
    render_and_wait(empty_page)
    expect(empty_page.locator("#render-jobs")).to_contain_text("is truncated, and so is this take")


def test_exact_frames_of_hdr_phone_video_decode_concurrently(server, tmp_path):
    frames = [np.full((1920, 1080, 3), level, np.uint8) for level in (60, 160)]
    content = write_hlg_video(tmp_path / "phone.mov", frames).read_bytes()
    route = f"projects/{create_project(server.root).id}"
    with server.open_client() as client, ThreadPoolExecutor(2) as executor:
        stored_name = client.post(f"{route}/media/video?name=phone.mov", content=content).json()["file"]
        responses = executor.map(client.get, [f"{route}/frames/{stored_name}/{index}?exact=1" for index in (0, 1)])
        first, second = (np.array(Image.open(io.BytesIO(response.content))) for response in responses)
    assert first.shape == second.shape == (1920, 1080, 3)
    assert first.max() < second.min()


def test_speed_fields_accept_fractions_and_never_block_saving(video_page):
    page = video_page
    type_value(page, "Its speed", "1/8")
    assert get_speed_knots(page) == [[0, 0.125]]
    type_value(page, "Its speed", "")
    type_value(page, "Point at second", "0:00,5")
    assert get_speed_knots(page) == [[0.5, 0.125]]
    type_value(page, "Its speed", "0.015625")
    seek_video(page, 1)
    page.click("#add-knot")
    assert get_speed_knots(page) == [[0.5, 1 / 64], [1, 1 / 64]]
    expect_save_status(page)

    # An invalid step from any other source is undone, and the edit after it is kept.
    page.evaluate("""import("./store.js").then(({ project, commitEdit }) => {
        project.video.speed[0][1] = 0.01;
        commitEdit("slowing too much");
        project.video.start = 0.2;
        commitEdit("trimming");
    })""")
    expect_notice(page, "Undid slowing too much, which cannot be saved")
    expect_save_status(page)
    assert (get_speed_knots(page)[0], get_state(page)["video"]["start"]) == ([0.5, 1 / 64], 0.2)


def test_conflicting_trim_points_never_give_negative_length(video_page):
    other_page = open_second_tab(video_page, is_polling=False)
    expect(other_page.locator("#play-video")).to_have_text("Pause")
    other_page.click("#play-video")
    for page, time, button in ((video_page, 0.4, "#trim-end"), (other_page, 1.5, "#trim-start")):
        seek_video(page, time)
        page.click(button)
        expect_save_status(page)
    expect_notice(other_page, "conflicting changes to the out point")
    video = get_state(other_page)["video"]
    assert (video["start"], video["end"]) == (1.5, None)


def test_speed_points_follow_drags_and_ignore_other_buttons(video_page):
    page = video_page
    page.locator("#constant-speeds").get_by_text("1/2").click()
    seek_video(page, 1)
    page.click("#add-ramp")
    assert [speed for _, speed in get_speed_knots(page)] == [1, 0.5, 0.5, 1]

    position = get_center(page.locator("[data-knot='1']"))
    page.mouse.click(*np.add(position, (0, 40)), button="right")
    page.mouse.click(*position)
    drag_mouse(page, [position, np.add(position, (0, 25))])  # immediately after a click
    assert [speed for _, speed in get_speed_knots(page)] == [1, 0.25, 0.5, 1]
    page.mouse.dblclick(*np.add(position, (0, 25)))
    assert [speed for _, speed in get_speed_knots(page)] == [1, 0.5, 1]


def test_stated_duration_matches_long_ramp_and_trailing_audio(empty_page, tmp_path):
    page = empty_page
    frames = make_panning_frames([0] * 61, size=(32, 32))
    open_video(page, write_video(tmp_path / "long.mp4", frames, rate="1/10"))  # 610 s
    (tmp_path / "ramp.json").write_text('{"speed": [[300, 1], [300.5, 0.125], [301, 0.125], [301.5, 1]], "fps": 30}')
    upload_files(page, tmp_path / "ramp.json")
    expect_last_step(page, "opening ramp.json")
    times = np.linspace(300, 301.5, 10_001)
    speeds = PchipInterpolator([300, 300.5, 301, 301.5], [1, 0.125, 0.125, 1])(times)
    assert read_output_duration(page) == pytest.approx(608.5 + np.trapezoid(1 / speeds, times), abs=0.03)

    # The last timestamp sets the length of the audio, which continues after the 3 frames.
    open_video(page, write_video(tmp_path / "audio.mp4", frames[:3], times=[0, 100, 200, 700], tone_onset=0.5))
    render_and_wait(page)
    with av.open(download_file(page, "MP4")) as container:
        assert read_output_duration(page) == pytest.approx(container.duration / av.time_base, abs=0.1)


def test_mended_gap_without_effect_is_reported_and_not_listed(video_page):
    page = video_page
    seek_video(page, 0.5)
    page.keyboard.press("g")
    add_straight_trajectory(page, (50, 30), (46, 30), VIDEO_SIZE)
    press_keys(page, "Escape", "Escape")  # The first deselects the path.
    expect(page.locator("#output-duration")).to_contain_text("with 1 mended gap")
    seek_video(page, 0.6)
    page.click("#trim-start")
    expect(page.locator("#output-duration")).to_contain_text("no effect after frame 5")
    page.click("#undo")
    page.locator("#constant-speeds").get_by_text("1×").click()  # noqa: RUF001
    render_and_wait(page)
    expect(page.locator("#render-jobs li .muted")).to_have_text("flow · speed 1")
    expect(page.locator("#render-jobs .status-text")).to_contain_text("no effect after frame 5")


def test_stepping_includes_interpolated_frames_and_take_leads_to_its_gap(video_page, real_previews):
    page = video_page
    seek_video(page, 0.5)
    press_keys(page, "ArrowRight")
    expect(page.locator("#playhead-label")).to_contain_text("frame 5 + 1/4")
    wait_for_pan_offset(page, 21)
    press_keys(page, "ArrowLeft", "ArrowLeft")
    wait_for_pan_offset(page, 19)

    seek_video(page, 1.6)
    page.click("#trim-start")
    page.get_by_label("Model").select_option("draft")
    render_and_wait(page)
    video = page.locator("#render-jobs video")
    expect(video).to_have_js_property("readyState", 4)
    video.evaluate("video => { video.pause(); video.currentTime = 0.75; }")  # the last frame in the gap after 17
    page.get_by_label("Step forward").click()
    page.get_by_text("Mend this moment").click()
    expect(page.locator("#panes figcaption")).to_have_text(["Frame 18", "Frame 19"])


@pytest.mark.parametrize("max_estimated_gaps", [600, 8], ids=["short", "long"])
def test_gap_in_which_an_object_jumps_is_marked(empty_page, tmp_path, monkeypatch, max_estimated_gaps):
    monkeypatch.setattr(gap_confidence, "MAX_ESTIMATED_GAPS", max_estimated_gaps)
    page = empty_page
    photograph = load_photograph(260, 120)
    frames = []
    for index in range(24):  # The camera pans, and the disc moves smoothly except after frame 14.
        disc_center = (30 + 2 * index, 30) if index <= 14 else (90 + 2 * index, 90)
        frames.append(
            paste_disc(photograph[:, 3 * index :][:, :180].copy(), disc_center, make_texture(21, 21, blob_size=4))
        )
    open_video(page, write_video(tmp_path / "jump.mp4", frames))
    expect(page.locator("[data-low-confidence='14']")).to_be_visible()
    assert page.locator(".low-confidence-marker").count() <= 3
    seek_video(page, 1.3)
    page.keyboard.press("n")
    expect(page.locator("#playhead-label")).to_contain_text("frame 14 + 2/4")


def test_zoomed_timeline_pans(video_page):
    page = video_page
    seek_video(page, 0)
    page.click("#timeline-zoom-in")
    timeline_center = get_center(page.locator("#timeline"))
    end_handle = page.locator("[data-trim-edge=end]")
    right_edge = page.locator("#timeline").bounding_box()["x"] + page.locator("#timeline").bounding_box()["width"]
    assert get_center(end_handle)[0] > right_edge
    page.mouse.move(*timeline_center)
    page.mouse.wheel(2000, 0)
    expect(page.locator("#timeline-scroll")).to_have_value("1")
    assert get_center(end_handle)[0] < right_edge
    page.locator("#timeline-scroll").fill("0")
    assert get_center(end_handle)[0] > right_edge


def test_animations_open_as_videos(empty_page, tmp_path):
    first_frame, *other_frames = map(Image.fromarray, make_panning_frames([0, 4, 8]))
    for suffix in ("gif", "webp", "png"):
        first_frame.save(
            tmp_path / f"moving-{suffix}.{suffix}", save_all=True, append_images=other_frames, duration=100
        )
        open_video(empty_page, tmp_path / f"moving-{suffix}.{suffix}")
        expect(empty_page.locator("#output-duration")).to_have_text("0.30 s become 1.20 s.")
    first_frame.save(tmp_path / "still.gif", duration=100)
    upload_files(empty_page, tmp_path / "still.gif", expected_keyframe_count=1)


def test_non_square_pixels_are_displayed_and_drawn_on_in_proportion(empty_page, tmp_path):
    page = empty_page
    open_video(page, write_video(tmp_path / "wide.mp4", make_panning_frames([0, 4]), setup=set_non_square_pixels))
    seek_video(page, 0)  # Playback may have paused on a stubbed preview, which has another size.
    expect(page.locator("#video-canvas")).to_have_js_property("width", 128)
    page.click("#edit-interval")
    add_straight_trajectory(page, (80, 10), (20, 50), VIDEO_SIZE)
    image_box = page.locator("#start > image").first.bounding_box()
    assert image_box["width"] / image_box["height"] == pytest.approx(128 / 64, abs=0.01)
    np.testing.assert_allclose(get_state(page)["video"]["gaps"]["0"]["tracks"], [[(80, 10), (20, 50)]], atol=0.5)
