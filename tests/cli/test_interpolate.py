import json
import subprocess
import sys
from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image

import framer
from framer.cli.main import main
from tests.scenes import EXAMPLES, compute_pixel_error, make_texture

PANORAMA = make_texture(150, 70)
KEYFRAMES = {"a.png": PANORAMA[:, 16:143], "b.png": PANORAMA[:, 8:135], "c.png": PANORAMA[:, :127]}
DRAG = [[30, 30], [34, 40], [38, 30]]


@pytest.fixture(autouse=True)
def setup_input_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, image in KEYFRAMES.items():
        Image.fromarray(image).save(name)
    Path("drags.json").write_text(json.dumps({"tracks": [DRAG]}))


def run_interpolate(arguments, *extra_arguments):
    try:
        return main(["interpolate", *arguments.split(), *map(str, extra_arguments)])
    except SystemExit as exit_request:
        return exit_request.code


def read_frames(directory):
    return np.stack([Image.open(path) for path in sorted(Path(directory).glob("*.png"))])


def test_interpolate_matches_python_api():
    assert run_interpolate("a.png b.png -o out --frames 5 --model flow --drags drags.json") == 0
    np.testing.assert_array_equal(read_frames("out"), framer.load("flow").interpolate("a.png", "b.png", 5, [DRAG]))


def test_shared_keyframe_appears_once():
    assert run_interpolate("a.png b.png c.png -o out --frames 5 --model flow") == 0
    frames = read_frames("out")
    assert len(frames) == 9
    np.testing.assert_array_equal(frames[::4], list(KEYFRAMES.values()))
    assert compute_pixel_error(frames[6], PANORAMA[:, 4:131]).mean() < 2


@pytest.mark.parametrize("images", ["a.png b.png", "a.png b.png c.png"])
def test_saved_tracks_reproduce_frames(images):
    assert run_interpolate(f"{images} -o first --frames 4 --model flow --drags drags.json --save-tracks used.json") == 0
    assert run_interpolate(f"{images} -o second --frames 4 --model flow --drags used.json") == 0
    np.testing.assert_array_equal(read_frames("first"), read_frames("second"))


def test_draw_tracks_marks_positions():
    assert run_interpolate("a.png a.png -o out --frames 3 --model flow --drags drags.json --draw-tracks") == 0
    assert [frame[y, x].tolist() for frame, (x, y) in zip(read_frames("out"), DRAG, strict=True)] == [[255, 64, 96]] * 3


def test_save_tracks_writes_autopilot_tracks_in_image_pixels(checkpoint):
    arguments = "a.png b.png -o out.mp4 --frames 4 --steps 2 --work-size 256x128 --save-tracks used.json"
    assert run_interpolate(arguments, "--model", checkpoint / "framer", "--base", checkpoint / "svd") == 0
    tracks = np.array(json.loads(Path("used.json").read_text())["tracks"])
    assert tracks.shape == (5, 4, 2)
    np.testing.assert_allclose(tracks[:, -1] - tracks[:, 0], [(8, 0)] * 5, atol=0.3)
    with av.open("out.mp4") as video:
        assert video.streams[0].frames == 4


def test_output_preserves_transparency(monkeypatch):
    monkeypatch.setattr("framer.interpolators.model_spec.can_fit_diffusion", lambda _: True)  # which has no alpha
    Image.fromarray(np.dstack([PANORAMA, np.full(PANORAMA.shape[:2], 90, np.uint8)])).save("translucent.png")
    Image.fromarray(PANORAMA).save("opaque.png")
    assert run_interpolate("translucent.png opaque.png -o out --frames 3") == 0
    np.testing.assert_allclose(np.median(read_frames("out")[..., 3], axis=(1, 2)), [90, 172.5, 255], atol=1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("a.png -o out.mp4", "at least two images"),
        ("a.png missing.png -o out.mp4", "missing.png: No such file"),
        ("a.png drags.json -o out.mp4", "drags.json: it is not an image"),
        ("a.png tall.png -o out.mp4", "127x70 but tall.png is 70x127, another aspect ratio: pass --crop"),
        ("a.png b.png -o out.mp4 --drags a.png", "a.png is not valid JSON"),
        ("tall.png tall.png -o out.mp4 --drags far.json", "outside the 70x127 image"),
        ("a.png b.png -o out.avi", "use one of .mp4"),
        ("a.png b.png -o a.png/out.mp4", "cannot write a.png/out.mp4"),
        ("a.png b.png -o .", "would overwrite the input"),
        ("a.png still.webp -o still.webp", "would overwrite the input"),
        ("a.png b.png -o out.mp4 --save-tracks b.png", "would overwrite the input"),
        ("a.png b.png -o out --save-tracks out/used.json", "must be a file outside the output"),
        ("a.png b.png -o out.gif --fps 60", "50 frames a second"),
        ("a.png b.png -o out.mp4 --fps 1/0", "--fps"),
        ("a.png b.png -o out.mp4 --frames 2", "frame count"),
        ("a.png b.png -o out.mp4 --guidance nan", "guidance"),
        ("a.png b.png -o out.mp4 --control-steps 9:3", "controlled steps"),
        ("a.png b.png -o out.mp4 --work-size big", "--work-size"),
    ],
)
def test_invalid_input_reports_one_line_before_model_loads(arguments, message, capsys, monkeypatch):
    Image.fromarray(make_texture(70, 127)).save("tall.png")
    Image.fromarray(KEYFRAMES["b.png"]).save("still.webp")
    Path("far.json").write_text('{"tracks": [[[100, 10]]]}')
    monkeypatch.setattr("framer.interpolators.model_spec.ModelSpec.load", lambda *_: pytest.fail("a model was loaded"))
    before = {path: path.read_bytes() for path in Path().iterdir()}
    assert run_interpolate(arguments) in (1, 2)
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("framer: error: ")
    assert message in line
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def list_imported_modules(*arguments):
    command = [sys.executable, "-X", "importtime", "-m", "framer", *map(str, arguments)]
    import_log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    return {line.split("|")[-1].strip() for line in import_log.splitlines()}


def test_help_does_not_import_heavy_libraries():
    modules = list_imported_modules("interpolate", "--help")
    assert "argparse" in modules
    assert not modules & {"numpy", "torch", "cv2", "av"}


def test_flow_example_does_not_import_diffusion_libraries():
    images = (EXAMPLES / "start.jpg", EXAMPLES / "end.jpg")
    modules = list_imported_modules(
        "interpolate", *images, "--drags", EXAMPLES / "drags.json", "--model", "flow", "-o", "out.mp4"
    )
    assert not modules & {"diffusers", "transformers"}
    with av.open("out.mp4") as video:
        assert video.streams[0].frames == 14


def test_loop_returns_to_first_image_without_duplicating_it():
    assert run_interpolate("a.png b.png -o out --frames 3 --model flow --loop") == 0
    frames = read_frames("out")
    np.testing.assert_array_equal(frames[::2], [KEYFRAMES["a.png"], KEYFRAMES["b.png"]])
    assert len(frames) == 4
    assert compute_pixel_error(frames[3], PANORAMA[:, 12:139]).mean() < 2


def test_ease_spans_all_keyframes():
    assert run_interpolate("a.png b.png c.png -o out --frames 3 --model flow --ease in") == 0
    for frame, left in zip(read_frames("out"), (16, 15, 12, 7, 0), strict=True):
        assert compute_pixel_error(frame, PANORAMA[:, left : left + 127]).mean() < 2
