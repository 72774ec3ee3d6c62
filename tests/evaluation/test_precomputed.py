import av
import numpy as np
import pytest
from PIL import Image

from framer.cli.main import main
from tests.evaluation.clips import (
    make_benchmark_arguments,
    make_constant_frames,
    make_sliding_frames,
    read_frames,
    run_benchmark,
    save_frames,
)


def write_mp4(path, images):
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", 8, {"crf": "18"}, width=images[0].width, height=images[0].height)
        for frame in [*map(av.VideoFrame.from_image, images), None]:
            container.mux(stream.encode(frame))


def test_external_crossfade_of_exported_inputs_scores_like_baseline(tmp_path):
    save_frames(tmp_path / "data/v1.5", make_sliding_frames(35)[::2])
    assert main(["benchmark", "folder", str(tmp_path / "data"), "--export-inputs", str(tmp_path / "inputs")]) == 0
    clip_directories = sorted((tmp_path / "inputs").glob("[!.]*"))
    assert [directory.name for directory in clip_directories] == ["v1.5-00000", "v1.5-00009"]
    for directory in clip_directories:
        assert sorted(path.name for path in directory.iterdir()) == ["end.png", "start.png"]
        start, end = (Image.open(directory / name).resize((128, 128)) for name in ("start.png", "end.png"))
        write_mp4(tmp_path / f"inputs/{directory.name}.mp4", [Image.blend(start, end, index / 8) for index in range(9)])

    expected = run_benchmark("folder", tmp_path / "data", tmp_path / "fade", "--metrics psnr --model crossfade")
    report = run_benchmark("folder", tmp_path / "data", tmp_path / "out", f"--metrics psnr --results {tmp_path}/inputs")
    assert report["metrics"] == pytest.approx(expected["metrics"], abs=0.5)
    expected_note = "2 of 2 clips were resized from 128x128 to 48x32 by area averaging, which changes the aspect ratio"
    assert expected_note in (tmp_path / "out/report.md").read_text()


def test_exported_drags_reproduce_frames_of_benchmark(tmp_path):
    options = f"--model draft --clips 1 --gap 3 --tracks known --metrics psnr --export-inputs {tmp_path / 'inputs'}"
    run_benchmark("scenes", None, tmp_path / "out", options)
    start, end, drags = (str(tmp_path / "inputs/0000" / name) for name in ("start.png", "end.png", "drags.json"))
    assert main(["interpolate", start, end, "--drags", drags, "--model", "draft", "-o", f"{tmp_path}/frames/"]) == 0
    np.testing.assert_array_equal(read_frames(tmp_path / "frames"), read_frames(tmp_path / "out/frames/0000"))

    assert main(["benchmark", "scenes", "--clips", "1", "--export-inputs", str(tmp_path / "inputs")]) == 0
    assert not (tmp_path / "inputs/0000/drags.json").exists()


def test_frames_of_any_size_are_scored_with_or_without_keyframes(dataset_root, tmp_path):
    for name, levels, size in (("a", [104], (16, 16)), ("<b>&", [0, 119, 0], (8, 8)), ("c", [111], (8, 8))):
        save_frames(tmp_path / "results" / name, make_constant_frames(*levels, size=size))
    options = f"--gap 2 --metrics psnr --results {tmp_path}/results"
    report = run_benchmark("folder", dataset_root, tmp_path / "out", options)
    assert report["metrics"]["psnr"] == pytest.approx(20 * np.log10(255))
    assert report["resized"] == {"from 8x8 to 16x16 by Lanczos interpolation": 2}


def test_tracks_give_track_error_of_results(tmp_path):
    frames = make_sliding_frames(5, size=(96, 64))
    save_frames(tmp_path / "data/a", frames)
    save_frames(tmp_path / "results/a", frames[[0, 0, 0]])
    options = f"--gap 4 --metrics track_error --tracks opencv --results {tmp_path}/results"
    report = run_benchmark("folder", tmp_path / "data", tmp_path / "out", options)
    assert report["metrics"]["track_error"] == pytest.approx(2, abs=0.3)


@pytest.mark.parametrize(
    ("frame_counts", "expected_message"),
    [
        ({"b.mp4": 3}, "has neither a.mp4 nor frames in a/"),
        ({"a.mp4": 2}, "must have 1 frames, or 3 with the keyframes, but has 2"),
        ({"a/out.mp4": 9}, "but has more"),
        ({"a.mp4": 3, "a.mkv": 3}, "are both results for clip a"),
    ],
)
def test_invalid_results_print_one_line_error(tmp_path, capsys, frame_counts, expected_message):
    save_frames(tmp_path / "data/a", make_constant_frames(0, 50, 100))
    for name, frame_count in frame_counts.items():
        write_mp4(tmp_path / "results" / name, [Image.new("RGB", (16, 16))] * frame_count)
    options = f"--gap 2 --metrics psnr --results {tmp_path}/results"
    assert main(make_benchmark_arguments("folder", tmp_path / "data", tmp_path / "out", options)) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert expected_message in line


def test_export_keeps_foreign_files(dataset_root, tmp_path, capsys):
    save_frames(tmp_path / "inputs/a", make_constant_frames(7), "start.png")
    arguments = ["benchmark", "folder", str(dataset_root), "--gap", "2", "--export-inputs", str(tmp_path / "inputs")]
    assert main(arguments) == 1
    assert "--overwrite" in capsys.readouterr().err
    assert (read_frames(tmp_path / "inputs/a") == 7).all()
