"""The main path through the studio in the stock Firefox."""

import numpy as np

from framer.studio.projects import ProjectStore
from tests.retiming.videos import make_panning_frames, write_video
from tests.studio.page_actions import IMAGE_SIZE
from tests.studio.servers import ARC, create_project


def draw_stroke(firefox, points, image_size):
    box = firefox.evaluate("document.querySelector('#start > image').getBoundingClientRect().toJSON()")
    offsets = np.add(points, 0.5) * (box["width"], box["height"]) / image_size
    firefox.drag_mouse(np.add(offsets, (box["x"], box["y"])).tolist())


def read_saved_state(firefox, server):
    firefox.wait_for_text("#save-status", "Saved")
    project = ProjectStore(server.root).get_project(firefox.evaluate("location.hash.slice(1)"))
    return project.read_snapshot(project.read_record().current).state


def test_firefox_draws_saves_renders_and_mends(firefox, server, keyframe_paths, tmp_path):
    firefox.send_command("Navigate", url=f"{server.login_url}#{create_project(server.root).id}")
    firefox.wait_for_text("body[data-ready]", "")
    firefox.send_keys("#files", "\n".join(map(str, keyframe_paths)))
    firefox.wait_for_text("#preview-status", "Full quality")
    draw_stroke(firefox, [*ARC[:4], (205, 250)], IMAGE_SIZE)
    firefox.wait_for_text("#toast", "where that thing is in the end image")
    (trajectory,) = read_saved_state(firefox, server).segments[0]["tracks"]
    np.testing.assert_allclose([trajectory[0], trajectory[-1]], ARC[[0, -1]], atol=2)

    video_path = write_video(tmp_path / "pan.mp4", make_panning_frames([0, 4]))
    firefox.send_keys("#files", str(video_path))
    firefox.wait_for_text("#output-duration", "0.20 s become 0.80 s.")
    firefox.click_element("#edit-interval")
    draw_stroke(firefox, [(50, 30), (48, 36), (46, 30)], (96, 64))
    firefox.click_element("#close-interval")
    firefox.click_element("#render")
    firefox.wait_for_text("#render-jobs [data-status=done]", "speed 0.25 · 1 path")
    (trajectory,) = read_saved_state(firefox, server).video.gaps[0]["tracks"]
    np.testing.assert_allclose([trajectory[0], trajectory[-1]], [(50, 30), (46, 30)], atol=1.5)
