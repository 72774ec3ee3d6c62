"""Input and output formats: intermediate codecs, alpha, bit depth, HDR and interlacing."""

from fractions import Fraction

import av
import cv2
import numpy as np
import pytest
from PIL import Image

from framer.cli.main import main
from framer.media.images import read_image, read_image_with_metadata
from framer.media.source import VideoSource
from tests.retiming.multistream_videos import (
    make_indexed_frames,
    read_frame_indices,
    retime_with_crossfade,
    write_multistream_video,
)
from tests.retiming.videos import find_pan_offsets, make_panning_frames, read_video, set_non_square_pixels, write_video
from tests.scenes import make_texture


def make_fading_frames(count=3, dtype=np.uint8):
    """Return red frames with increasing alpha."""
    frames = [np.full((64, 64, 4), (200, 40, 40, 60 + 40 * index), dtype) for index in range(count)]
    return [frame * (np.iinfo(dtype).max // 255) for frame in frames]


def read_center_pixels(path):
    return np.array(
        [frame.get_pixels()[32, 32] / np.iinfo(frame.get_pixels().dtype).max * 255 for frame in VideoSource(path)]
    )


def test_slowmo_prores_4444_keeps_alpha_depth_and_timecode(tmp_path):
    video = write_multistream_video(
        tmp_path / "in.mov", make_fading_frames(3, np.uint16), 25, "prores_ks", "yuva444p10le", timecode="01:02:03:04"
    )
    with av.open(retime_with_crossfade(video, tmp_path / "out.mov", factor=2, start=0.04)) as file:
        stream = file.streams.video[0]
        assert (stream.codec_context.codec_tag, stream.metadata["timecode"]) == ("ap4h", "01:02:03:05")
        frames = list(file.decode(stream))
    assert frames[0].format.name == "yuva444p12le"
    np.testing.assert_allclose(
        [frame.to_ndarray(format="rgba")[9, 9, 3] for frame in frames], [100, 120, 140, 140], atol=1
    )


@pytest.mark.parametrize(
    ("name", "codec", "pixel_format", "output"),
    [
        ("in.webm", "libvpx-vp9", "yuva420p", "out.webm"),
        ("in.apng", "apng", "rgba", "out.mov"),
        ("in.webp", "libwebp_anim", "bgra", "out.webp"),
        ("in.mkv", "ffv1", "bgra", "out.mkv"),
        ("in.mov", "qtrle", "argb", "out"),
    ],
)
def test_slowmo_keeps_alpha(tmp_path, name, codec, pixel_format, output):
    center_pixels = read_center_pixels(
        retime_with_crossfade(
            write_multistream_video(tmp_path / name, make_fading_frames(), 10, codec, pixel_format),
            tmp_path / output,
            factor=2,
        )
    )
    np.testing.assert_allclose(center_pixels[:5], [(200, 40, 40, alpha) for alpha in range(60, 141, 20)], atol=6)


@pytest.mark.parametrize(
    ("codec", "suffix", "decoder", "pixel_format"),
    [
        ("h264", ".mp4", "h264", "yuv420p"),
        ("hevc", ".mov", "hevc", "yuv420p10le"),
        ("av1", ".mp4", "av1", "yuv420p10le"),
        (None, ".webm", "av1", "yuv420p10le"),
        ("vp9", ".mp4", "vp9", "yuv420p"),
        (None, ".mov", "prores", "yuv422p10le"),
        ("prores4444", ".mkv", "prores", "yuv444p12le"),
        ("ffv1", ".mkv", "ffv1", "yuv422p10le"),
    ],
)
def test_slowmo_codec_keeps_frames_and_pixel_aspect_ratio(tmp_path, monkeypatch, codec, suffix, decoder, pixel_format):
    monkeypatch.setattr("framer.retiming.job.CHUNK_FRAMES", 3)

    video = write_video(
        tmp_path / "in.mov",
        make_indexed_frames(4),
        pixel_format="yuv422p10le",
        codec="prores_ks",
        setup=set_non_square_pixels,
    )
    output = retime_with_crossfade(video, tmp_path / f"out{suffix}", factor=2, codec=codec, quality=90)
    np.testing.assert_allclose(read_frame_indices(output)[0], [0, 0.5, 1, 1.5, 2, 2.5, 3, 3], atol=0.5)
    with av.open(output) as file:
        context = file.streams.video[0].codec_context
        assert (context.codec.canonical_name, context.pix_fmt) == (decoder, pixel_format)
        assert decoder != "hevc" or context.codec_tag == "hvc1"
    assert VideoSource(output).color_metadata.pixel_aspect_ratio == pytest.approx(4 / 3, abs=0.01)


@pytest.mark.parametrize("pixel_format", ["yuv420p", "yuv422p10le"])
def test_slowmo_ffv1_source_frames_are_bit_exact(tmp_path, pixel_format):
    def read_u_planes(path):
        dtype = np.uint16 if "10" in pixel_format else np.uint8
        height = 32 if "420" in pixel_format else 64
        with av.open(path) as file:
            planes = [np.frombuffer(frame.planes[1], dtype) for frame in file.decode(video=0)]
        return [plane.reshape(height, -1)[:, :32].astype(int) for plane in planes]

    first = make_texture(64, 64, blob_size=3) // 2 + 64
    second = first.copy()
    second[:2] = 0
    video = write_multistream_video(tmp_path / "in.mkv", [first, second], 25, "ffv1", pixel_format)
    source_planes = read_u_planes(video)
    output_planes = read_u_planes(retime_with_crossfade(video, tmp_path / "out.mkv", factor=2))
    np.testing.assert_array_equal(output_planes[::2], source_planes)
    assert np.abs(output_planes[1] - source_planes[0])[8:].max() <= 1  # the interpolated frame matches them


@pytest.mark.parametrize("codec", ["png", "tiff"])
def test_slowmo_image_sequence_keeps_16_bits(tmp_path, codec):
    (tmp_path / "in").mkdir()
    ramp = np.dstack([np.tile(np.arange(30_000, 30_064, dtype=np.uint16) + step, (16, 1)) for step in (0, 1, 2, 3)])
    for index in (0, 1):
        cv2.imwrite(str(tmp_path / f"in/{index}.tif"), ramp + 10 * index)
    files = sorted(retime_with_crossfade(tmp_path / "in", tmp_path / "out", factor=2, codec=codec).glob("frame_*"))
    np.testing.assert_array_equal(cv2.imread(str(files[1]), cv2.IMREAD_UNCHANGED), ramp + 5)


def test_slowmo_exr_keeps_values_outside_unit_range(tmp_path):
    (tmp_path / "in").mkdir()
    linear = np.tile(np.float32([-0.01, 0, 0.002, 0.18, 1, 4.5, 300, 9000]), (16, 2))[..., None] * np.float32(
        [1, 0.5, 0.25]
    )
    for index in (0, 1):
        encoder = av.CodecContext.create("exr", "w")
        encoder.width, encoder.height, encoder.pix_fmt, encoder.time_base = 16, 16, "gbrpf32le", Fraction(1)
        (tmp_path / f"in/{index}.exr").write_bytes(encoder.encode(av.VideoFrame.from_ndarray(linear, "gbrpf32le"))[0])
    with av.open(retime_with_crossfade(tmp_path / "in", tmp_path / "out", factor=2) / "frame_00001.exr") as file:
        green = np.frombuffer(next(file.decode(video=0)).planes[0], np.float16)[:8]
    np.testing.assert_allclose(green, linear[0, :8, 1], rtol=3e-3, atol=1e-5)
    srgb = read_image(
        retime_with_crossfade(tmp_path / "in", tmp_path / "pngs", factor=2, codec="png") / "frame_00001.png"
    )
    assert srgb[0, :8, 0].tolist() == [0, 0, 7, 118, 255, 255, 255, 255]


def test_slowmo_hdr_tags_survive_png_round_trip(tmp_path):
    def set_hdr_tags(stream):
        context = stream.codec_context
        context.colorspace, context.color_primaries, context.color_trc = 9, 9, 16

    video = write_video(tmp_path / "in.mp4", make_indexed_frames(2), pixel_format="yuv420p10le", setup=set_hdr_tags)
    pngs = retime_with_crossfade(video, tmp_path / "pngs", factor=1)
    assert b"cICP\x09\x10\x00\x01" in (pngs / "frame_00000.png").read_bytes()
    with av.open(retime_with_crossfade(pngs, tmp_path / "out.mp4", factor=2)) as file:
        frame = next(file.decode(video=0))
    assert (frame.color_primaries, frame.color_trc, frame.format.name) == (9, 16, "yuv420p10le")
    assert read_image_with_metadata(pngs / "frame_00000.png")[0].dtype == np.uint16


def test_slowmo_converts_gif_and_mixed_image_formats_to_gif(tmp_path):
    (tmp_path / "in").mkdir()
    images = [Image.fromarray(frame) for frame in make_indexed_frames(3)]
    images[0].save(tmp_path / "in.gif", save_all=True, append_images=images[1:], duration=100)
    for image, name in zip(images, ("0.png", "1.tga", "2.ppm"), strict=True):
        image.save(tmp_path / "in" / name)
    for source in ("in.gif", "in"):
        indices, times = read_frame_indices(
            retime_with_crossfade(tmp_path / source, tmp_path / "out.gif", fps=20, input_fps=10, overwrite=True)
        )
        np.testing.assert_allclose(indices[:5], [0, 0.5, 1, 1.5, 2], atol=0.2)
        assert times[:5] == pytest.approx([0, 0.05, 0.1, 0.15, 0.2])


def weave_fields(fields):
    """Return one interlaced frame for each pair of (top field, bottom field) pan offsets."""
    frames = make_panning_frames([top for top, _ in fields])
    for frame, (_, bottom) in zip(frames, fields, strict=True):
        frame[1::2] = make_panning_frames([bottom])[0][1::2]
    return frames


@pytest.mark.parametrize("is_flagged", [True, False])
@pytest.mark.parametrize(
    ("fields", "offsets", "rate"),
    [
        ([(6 * n, 6 * n + 3) for n in range(20)], range(0, 120, 3), 60),
        ([(6 * n + 3, 6 * n) for n in range(20)], range(0, 120, 3), 60),
        (
            [(16 * n + a, 16 * n + b) for n in range(6) for a, b in ((0, 0), (4, 4), (4, 8), (8, 12), (12, 12))],
            range(0, 96, 4),
            24,
        ),
        ([(4 * n, 4 * n) for n in range(20)], range(0, 80, 4), 30),
    ],
    ids=["top first", "bottom first", "pulldown", "progressive"],
)
def test_slowmo_detects_scan_type_regardless_of_flag(tmp_path, fields, offsets, rate, is_flagged):
    video = write_video(
        tmp_path / "in.mp4",
        weave_fields(fields),
        30,
        pixel_format="yuv444p",
        options={"x264-params": "tff=1"} if is_flagged else {},
    )
    frames, times = read_video(retime_with_crossfade(video, tmp_path / "out.mp4", factor=1))
    assert find_pan_offsets(frames) == list(offsets)
    assert times[1] == pytest.approx(1 / rate)
    assert (
        max(
            np.abs(np.int16(frame) - make_panning_frames([offset])[0]).mean()
            for frame, offset in zip(frames, offsets, strict=True)
        )
        < 5
    )


@pytest.mark.parametrize("speed", [0.3, 1, 2])
def test_video_source_treats_slow_vertical_pan_as_progressive(tmp_path, speed):
    texture = make_texture(96, 400, blob_size=2)
    offsets = np.cumsum(speed * np.linspace(0.5, 2, 30))
    frames = [cv2.warpAffine(texture, np.float32([[1, 0, 0], [0, 1, -offset]]), (96, 64)) for offset in offsets]
    assert VideoSource(write_video(tmp_path / "in.mp4", frames, 30)).rate == 30


@pytest.mark.parametrize("name", ["in.mp4", "in.ts", "in.h264"])
def test_video_source_finds_interlacing_after_black_leader(tmp_path, name):
    frames = [np.zeros((64, 96, 3), np.uint8)] * 100 + weave_fields([(6 * n, 6 * n + 3) for n in range(20)])
    assert VideoSource(write_video(tmp_path / name, frames, 25, pixel_format="yuv444p")).rate == 50


def test_video_source_keeps_bit_depth_that_rises_midstream(tmp_path):
    parts = [
        write_video(tmp_path / f"{pixel_format}.h264", make_indexed_frames(2), pixel_format=pixel_format).read_bytes()
        for pixel_format in ("yuv420p", "yuv420p10le")
    ]
    (tmp_path / "in.h264").write_bytes(b"".join(parts))
    assert VideoSource(tmp_path / "in.h264").color_metadata.bit_depth == 10
    np.testing.assert_allclose(read_center_pixels(tmp_path / "in.h264")[:, 0], [40, 44, 40, 44], atol=1.5)


def test_batch_names_unsupported_matrix_and_continues(tmp_path, capsys):
    def set_ycgco_matrix(stream):
        stream.codec_context.colorspace = 8

    write_video(tmp_path / "first.mkv", make_indexed_frames(2), setup=set_ycgco_matrix)
    write_video(tmp_path / "second.mkv", make_indexed_frames(2))
    assert main(["slowmo", str(tmp_path), "--factor", "1", "--model", "draft", "-o", str(tmp_path / "out")]) == 1
    assert "first.mkv: the color matrix YCgCo is not supported" in capsys.readouterr().err
    assert (tmp_path / "out/second.mkv").exists()


def test_truncated_video_with_timecode_track_is_reported(tmp_path, caplog):
    noise = list(np.random.default_rng(0).integers(0, 256, (12, 32, 32, 3), np.uint8))
    video = write_multistream_video(tmp_path / "in.mov", noise, timecode="01:00:00:00")
    content = retime_with_crossfade(video, tmp_path / "faststart.mov", factor=1).read_bytes()
    assert not VideoSource(tmp_path / "faststart.mov").timeline.is_truncated
    video.write_bytes(content[: len(content) * 2 // 3])
    retime_with_crossfade(video, tmp_path / "out.mov", factor=1)
    assert "the file is truncated" in caplog.text
