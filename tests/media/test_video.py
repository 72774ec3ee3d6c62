import os
from fractions import Fraction

import av
import numpy as np
import pytest
from PIL import Image, ImageSequence

from framer.media.color_metadata import ColorMetadata
from framer.media.formats import choose_encoding
from framer.media.video import write_frames
from tests.scenes import compute_radial_distance, make_texture

COLORS = [(230, 20, 20), (20, 200, 40), (30, 40, 220), (0, 0, 0), (255, 255, 255), (128, 128, 128)]
FRAMES = [np.full((33, 47, 3), color, np.uint8) for color in COLORS]
FPS = Fraction(12)


def read_rgba_frames(path):
    """Return the RGBA frames and the duration in seconds, decoded by Pillow instead of FFmpeg where possible."""
    if path.is_dir():
        return [np.array(Image.open(file).convert("RGBA")) for file in sorted(path.iterdir())], None
    if path.suffix in (".gif", ".webp"):
        with Image.open(path) as image:
            assert image.info["loop"] == 0
            frames = [
                (np.array(frame.convert("RGBA")), frame.info["duration"]) for frame in ImageSequence.Iterator(image)
            ]
        return [frame for frame, _ in frames], sum(duration for _, duration in frames) / 1000
    with av.open(path) as container:
        # Only libvpx decodes WebM's transparency.
        decoder = av.CodecContext.create("libvpx-vp9", "r") if path.suffix == ".webm" else container.streams[0]
        frames = [frame for packet in container.demux() for frame in decoder.decode(packet)]
        return [frame.to_ndarray(format="rgba") for frame in frames], container.duration / av.time_base


@pytest.mark.parametrize("name", ["clip.mp4", "clip.webm", "clip.gif", "clip.webp", "clip", "new/a: 100% é.MP4"])
def test_write_frames_preserves_colors_count_and_duration(tmp_path, name):
    write_frames(tmp_path / name, iter(FRAMES), FPS)
    frames, duration = read_rgba_frames(tmp_path / name)
    assert frames[0].shape[:2] == ((34, 48) if name.lower().endswith("mp4") else (33, 47))
    np.testing.assert_allclose([frame[16, 20, :3] for frame in frames], COLORS, atol=3)
    assert duration is None or duration == pytest.approx(0.5, abs=0.011)


def test_write_frames_mp4_is_browser_compatible(tmp_path):
    write_frames(tmp_path / "clip.mp4", FRAMES, Fraction(30000, 1001))
    data = (tmp_path / "clip.mp4").read_bytes()
    assert data.index(b"moov") < data.index(b"mdat")
    with av.open(tmp_path / "clip.mp4") as container:
        stream = container.streams.video[0]
        decoder = stream.codec_context
        assert (stream.name, decoder.pix_fmt, stream.average_rate) == ("h264", "yuv420p", Fraction(30000, 1001))
        assert (decoder.colorspace, decoder.color_primaries, decoder.color_trc, decoder.color_range) == (1, 1, 13, 1)
        luma = next(container.decode(stream)).to_ndarray()[5, 5]
    assert luma == pytest.approx(16 + 219 / 255 * np.dot((0.2126, 0.7152, 0.0722), COLORS[0]), abs=1)  # BT.709


@pytest.mark.parametrize("name", ["clip.mp4", "clip.webm", "clip.gif", "clip.webp", "clip"])
def test_write_frames_keeps_alpha_or_composites_on_white(tmp_path, name):
    frames = np.zeros((3, 32, 96, 4), np.uint8)
    for index, frame in enumerate(frames):
        frame[compute_radial_distance((32 * index + 16, 16), frame.shape) < 14] = (200, 30, 30, 255)
    write_frames(tmp_path / name, frames, FPS)
    last = read_rgba_frames(tmp_path / name)[0][-1]
    np.testing.assert_allclose(last[16, 80], (200, 30, 30, 255), atol=4)
    if name == "clip.mp4":
        assert last[16, 48].min() >= 253
    else:
        assert last[16, 48, 3] <= 2  # the position of the disc in the previous frame must be cleared


@pytest.mark.parametrize("name", ["clip.mp4", "clip.gif", "clip"])
def test_write_frames_failure_keeps_old_output_and_removes_temp_files(tmp_path, name):
    def iter_interrupted_frames():
        yield FRAMES[0]
        raise KeyboardInterrupt

    write_frames(tmp_path / name, FRAMES, FPS)
    with pytest.raises(KeyboardInterrupt):
        write_frames(tmp_path / name, iter_interrupted_frames(), FPS)
    assert [path.name for path in tmp_path.iterdir()] == [name]
    assert len(read_rgba_frames(tmp_path / name)[0]) == len(FRAMES)


@pytest.mark.skipif(not hasattr(os, "sched_getscheduler"), reason="needs Linux")
def test_write_frames_av1_keeps_scheduling_policy(tmp_path):
    policy = os.sched_getscheduler(0)
    path = tmp_path / "out.mp4"
    encoding = choose_encoding(path, Fraction(25), codec="av1")
    write_frames(path, [make_texture(64, 64)] * 2, Fraction(25), ColorMetadata(), encoding)
    assert os.sched_getscheduler(0) == policy
