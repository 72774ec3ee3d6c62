"""Overwrite protection, output locking, and resuming after corruption."""

from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image

from framer import FramerError
from framer.cli.main import main
from framer.control.video_edits import VideoEdit
from framer.interpolators.model_spec import ModelSpec
from framer.media.masks import read_mask
from framer.media.source import VideoSource
from framer.retiming.job import retime_video
from framer.utils.outputs import _get_digest_record_path, lock_output
from tests.media.test_color import make_display_p3_profile
from tests.retiming.multistream_videos import (
    CrossfadeModel,
    make_indexed_frames,
    read_frame_indices,
    retime_with_crossfade,
)
from tests.retiming.videos import write_video


@pytest.fixture(autouse=True)
def setup_keyframes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(ModelSpec, "load", lambda _: CrossfadeModel())
    for name, frame in zip(("a.png", "b.png"), make_indexed_frames(2), strict=True):
        Image.fromarray(frame).save(name)


def run_interpolate(options):
    return main(["interpolate", "a.png", "b.png", *options.split()])


def list_visible_names(directory):
    return sorted(file.name for file in Path(directory).glob("[!.]*"))


def test_output_directory_is_replaced_only_if_unmodified():
    Path("shots").mkdir()
    inode = Path("shots").stat().st_ino  # it must not change, because a mount point cannot be renamed
    assert run_interpolate("-o shots --frames 5") == 0
    Path("shots/.DS_Store").touch()
    assert run_interpolate("-o shots --frames 3") == 0
    assert (len(list_visible_names("shots")), Path("shots").stat().st_ino) == (3, inode)
    for name in ("frame_00001.png", "frame_0007.png", "notes.txt"):
        Path("shots", name).write_text("user data")
        assert run_interpolate("-o shots --frames 3") == 1
        assert Path("shots", name).read_text() == "user data"
        assert run_interpolate("-o shots --frames 3 --overwrite") == 0
    assert list_visible_names("shots") == ["frame_00000.png", "frame_00001.png", "frame_00002.png", "notes.txt"]


def test_output_file_is_replaced_only_if_owned_and_keeps_permissions(capsys):
    file = Path("clip.mp4")
    file.write_text("user data")
    assert (run_interpolate("-o clip.mp4"), file.read_text()) == (1, "user data")
    file.chmod(0o600)
    assert (run_interpolate("-o clip.mp4 --overwrite"), run_interpolate("-o clip.mp4")) == (0, 0)
    assert file.stat().st_mode & 0o777 == 0o600
    file.chmod(0o400)
    assert run_interpolate("-o clip.mp4 --overwrite") == 1
    assert "read-only" in capsys.readouterr().err


@pytest.mark.parametrize(
    "options",
    ["-o loop.mp4", f"-o {'x' * 300}.mp4", "-o a.png/clip.mp4", "-o o --drags d.json --save-tracks m.png --overwrite"],
)
def test_invalid_output_is_rejected_before_model_loads(monkeypatch, capsys, options):
    monkeypatch.setattr(ModelSpec, "load", lambda _: pytest.fail("the model was loaded"))
    Path("loop.mp4").symlink_to("loop.mp4")
    Path("m.png").write_bytes(Path("a.png").read_bytes())
    Path("d.json").write_text('{"regions": [{"mask": "m.png", "curve": "in"}]}')
    assert run_interpolate(options) == 1
    assert len(capsys.readouterr().err.splitlines()) == 1


@pytest.mark.parametrize("options", ["", "--codec png"])
def test_batch_replaces_result_of_another_source_only_with_overwrite(capsys, options):
    Path("card").mkdir()
    command = ["slowmo", "card", "--factor", "2", "-o", "out", *options.split()]
    write_video(Path("card/C0001.mp4"), make_indexed_frames(2))
    assert (main(command), main([*command, "--fps", "5"])) == (0, 0)
    first_result = {file: file.read_bytes() for file in Path("out").rglob("*.[mp][pn][4g]")}
    write_video(Path("card/C0001.mp4"), make_indexed_frames(3))  # another card, mounted at the same path
    assert main(command) == 1
    assert "is the result of another source" in capsys.readouterr().err
    assert first_result == {file: file.read_bytes() for file in first_result} != {}
    assert main([*command, "--overwrite"]) == 0


def test_output_file_without_recorded_source_is_replaced():
    assert run_interpolate("-o clip.mp4") == 0
    record_path = _get_digest_record_path(Path("clip.mp4"))
    record_path.write_text(record_path.read_text().split()[0])  # as earlier releases wrote it
    assert main(["interpolate", "b.png", "a.png", "-o", "clip.mp4"]) == 0


@pytest.mark.parametrize(
    ("output", "user_file", "result"),
    [
        ("out.mp4", "out.mp4", "out-1.mp4"),
        ("out.gif", "out.gif", "out-1.gif"),
        ("out", "out/frame_0500.png", "out-1"),
        ("out", "out/frame_00001.png", "out-1"),
    ],
)
@pytest.mark.parametrize("has_earlier_result", [False, True])
def test_file_written_during_job_is_kept_beside_result(output, user_file, result, has_earlier_result):
    video = write_video(Path("in.mp4"), make_indexed_frames(2))
    if has_earlier_result:
        retime_with_crossfade(video, output, factor=1)

    def write_user_file(done, total):
        Path(user_file).parent.mkdir(exist_ok=True)
        Path(user_file).write_text("user data")

    with pytest.raises(FramerError, match=f"changed during the job .* the result is .*{result}$"):
        retime_with_crossfade(video, output, factor=2, on_frame=write_user_file)
    assert Path(user_file).read_text() == "user data"
    assert len(VideoSource(Path(result)).times) == 4


@pytest.mark.parametrize("make_link", [Path.symlink_to, Path.hardlink_to])
def test_output_that_holds_linked_input_is_rejected(capsys, make_link):
    assert run_interpolate("-o out --frames 3") == 0
    Path("links").mkdir()
    for index in range(2):
        make_link(Path(f"links/{index}.png"), Path(f"out/frame_0000{index}.png").absolute())
    make_link(Path("middle.png"), Path("a.png").absolute())
    Path("pairs.csv").write_text("b.png,b.png,middle.png\na.png,b.png,other.png")
    for command in ("slowmo links --factor 2 -o out", "interpolate --pairs pairs.csv --at 0.5 -o ."):
        assert main([*command.split(), "--overwrite"]) == 1
        assert "would overwrite the input" in capsys.readouterr().err


def test_locked_output_rejects_second_job(capsys):
    with lock_output(Path("clip.mp4")):
        assert run_interpolate("-o clip.mp4") == 1
    assert "another Framer job" in capsys.readouterr().err


def test_resume_rerenders_corrupt_chunk_and_keeps_other_jobs_chunks(monkeypatch):
    monkeypatch.setattr("framer.retiming.job.CHUNK_FRAMES", 4)
    video, rendered_frames = write_video(Path("in.mp4"), make_indexed_frames(6)), []

    def run_job(factor, stop_at=None):
        def on_frame(done, total):
            rendered_frames.append(done)
            if done == stop_at:
                raise InterruptedError

        rendered_frames.clear()
        retime_video(
            video,
            Path("out.mp4"),
            VideoEdit().with_values(factor=factor),
            CrossfadeModel,
            "crossfade",
            on_frame=on_frame,
        )

    with pytest.raises((InterruptedError, FramerError)):
        run_job(2, stop_at=10)
    (chunk,) = Path().glob(".out*/*/0.mp4")
    chunk.write_bytes(chunk.read_bytes()[:-40])
    run_job(3)
    run_job(2)
    assert rendered_frames == [1, 2, 3, 4, 9, 10, 11, 12]
    np.testing.assert_allclose(read_frame_indices("out.mp4")[0][:11], np.arange(11) / 2, atol=0.5)
    assert not list(Path().glob(".*"))


@pytest.mark.parametrize("output", ["out", "out --codec tiff", "out.webp", "out.mp4"])
def test_output_preserves_display_p3(output):
    profile = make_display_p3_profile()
    for name, red in (("a.png", 255), ("b.png", 235)):  # both outside the sRGB gamut
        Image.new("RGB", (64, 64), (red, 0, 0)).save(name, icc_profile=profile)
    assert run_interpolate(f"--frames 3 -o {output}") == 0
    if output == "out.mp4":
        with av.open(output) as file:
            assert next(file.decode(video=0)).color_primaries == 12
        return
    with Image.open(output if "." in output else min(Path("out").glob("frame_00001.*"))) as image:
        assert image.info["icc_profile"] == profile
        assert image.convert("RGB").getpixel((9, 9)) == pytest.approx((255 if "." in output else 245, 0, 0), abs=2)


@pytest.mark.parametrize("alpha", [252, 0])
def test_read_mask_ignores_single_transparent_pixel(alpha):
    mask = np.zeros((20, 20, 4), np.uint8)
    mask[:5, :, :3], mask[..., 3], mask[19, 19, 3] = 255, 255, alpha
    assert read_mask(mask, (20, 20), None).mean() == 0.25
