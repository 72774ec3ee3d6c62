"""Retiming preserves color, bit depth and geometry."""

from fractions import Fraction

import av
import numpy as np
import pytest

from tests.retiming.videos import make_panning_frames, read_video, run_slowmo_cli, set_non_square_pixels, write_video
from tests.scenes import compute_pixel_error

COLOR_TAGS = ("colorspace", "color_range", "color_primaries", "color_trc")
HDR10_PARAMS = "master-display=G(13250,34500)B(7500,3000)R(34000,16000)WP(15635,16450)L(10000000,50):max-cll=1000,400"


def make_uniform_frame(levels, pixel_format):
    frame = av.VideoFrame(96, 64, pixel_format)
    for plane, level in zip(frame.planes, levels, strict=True):
        np.frombuffer(plane, np.uint16 if "10" in pixel_format else np.uint8)[:] = level
    return frame


def measure_plane_levels(frame):
    dtype = np.uint16 if "10" in frame.format.name else np.uint8
    return [np.frombuffer(plane, dtype)[:32].mean() for plane in frame.planes]


@pytest.mark.parametrize(
    ("tags", "pixel_format", "first_levels"),
    [
        ((1, 1, 1, 1), "yuv420p", (90, 100, 180)),
        ((6, 1, 6, 6), "yuv420p", (90, 100, 180)),
        ((5, 2, 5, 1), "yuv420p", (238, 120, 130)),
        ((1, 2, 1, 1), "yuv420p", (10, 128, 130)),
        ((9, 1, 9, 16), "yuv420p10le", (501, 451, 603)),
        ((9, 1, 9, 18), "yuv420p10le", (801, 499, 521)),
    ],
    ids=["709", "601", "601 full", "709 full", "HDR10", "HLG"],
)
def test_slowmo_keeps_levels_bit_depth_and_color_tags(tmp_path, tags, pixel_format, first_levels):
    def set_color_tags(target):
        for name, value in zip(COLOR_TAGS, tags, strict=True):
            setattr(target, name, value)
        return target

    high_bit_depth, luma_step = "10" in pixel_format, np.array([4, 0, 0])
    frames = [set_color_tags(make_uniform_frame(first_levels + step * luma_step, pixel_format)) for step in (0, 1)]
    codec, options = (
        ("libx265", {"x265-params": f"log-level=none:lossless=1:{HDR10_PARAMS}"}) if high_bit_depth else ("libx264", {})
    )
    setup = lambda stream: set_color_tags(stream.codec_context)  # noqa: E731
    video = write_video(
        tmp_path / "in.mp4", frames, pixel_format=pixel_format, codec=codec, options=options, setup=setup
    )
    with av.open(run_slowmo_cli(video, tmp_path / "out.mp4", "--factor 2")) as container, av.open(video) as original:
        output_frames, source = list(container.decode(video=0)), next(original.decode(video=0))
    assert tuple(getattr(output_frames[1], name) for name in COLOR_TAGS) == tags
    assert output_frames[1].format.components[0].bits == (10 if high_bit_depth else 8)
    np.testing.assert_allclose(
        list(map(measure_plane_levels, output_frames)), first_levels + np.outer([0, 0.5, 1, 1], luma_step), atol=1.1
    )
    for kind in ("MASTERING_DISPLAY_METADATA", "CONTENT_LIGHT_LEVEL") if high_bit_depth else ():
        assert bytes(output_frames[0].side_data[kind]) == bytes(source.side_data[kind])


@pytest.mark.parametrize(
    ("degrees", "mirrored", "transform"),
    [
        (90, False, np.rot90),
        (-90, False, lambda image: np.rot90(image, -1)),
        (180, False, lambda image: image[::-1, ::-1]),
        (0, True, np.fliplr),
    ],
)
def test_slowmo_applies_display_rotation(tmp_path, degrees, mirrored, transform):
    frames = make_panning_frames([0, 4])
    video = write_video(
        tmp_path / "in.mov", frames, setup=lambda stream: stream.set_display_rotation(degrees, hflip=mirrored)
    )
    output_frames, _ = read_video(run_slowmo_cli(video, tmp_path / "out.mp4", "--factor 2"))
    assert compute_pixel_error(output_frames[1], transform(make_panning_frames([2])[0])).mean() < 8


def test_slowmo_handles_odd_size_and_non_square_pixels(tmp_path):
    frames = make_panning_frames([0, 4], (99, 65))
    video = write_video(tmp_path / "in.mp4", frames, pixel_format="yuv444p", setup=set_non_square_pixels)
    with av.open(run_slowmo_cli(video, tmp_path / "out.mp4", "--factor 2")) as container:
        stream = container.streams.video[0]
        assert (stream.codec_context.width, stream.codec_context.height) == (100, 66)
        assert stream.sample_aspect_ratio == Fraction(4, 3)
    sequence = run_slowmo_cli(video, tmp_path / "out", "--factor 2")
    (image,), _ = read_video(sequence / "frame_00001.png")
    assert image.shape == (65, 132, 3)
