"""360-degree, stereo and HDR metadata. FFmpeg's demuxer is the independent reader."""

import struct

import av
import pytest

from tests.retiming.multistream_videos import make_indexed_frames, read_frame_indices, retime_with_crossfade
from tests.retiming.videos import write_video


def make_box(box_type, payload):
    return struct.pack(">I4s", 8 + len(payload), box_type) + payload


PROJECTION = make_box(b"prhd", struct.pack(">4x3i", 90 << 16, 0, 0)) + make_box(
    b"equi", struct.pack(">4x4I", 0, 0, 2**29, 2**30)
)
BOXES = {
    "spherical": make_box(b"sv3d", make_box(b"svhd", bytes(5)) + make_box(b"proj", PROJECTION)),
    "stereo_3d": make_box(b"st3d", struct.pack(">4xB", 1)),
    "mastering_display_metadata": make_box(
        b"mdcv", struct.pack(">8H2I", 13250, 34500, 7500, 3000, 34000, 16000, 15635, 16450, 10**7, 50)
    ),
    "content_light_level": make_box(b"clli", struct.pack(">2H", 1000, 400)),
}


@pytest.fixture
def video(tmp_path):
    path = write_video(tmp_path / "in.mp4", make_indexed_frames(3))
    content, boxes = bytearray(path.read_bytes()), b"".join(BOXES.values())
    for box_type in (b"moov", b"trak", b"mdia", b"minf", b"stbl", b"stsd", b"avc1"):  # moov is last in the file
        offset = content.rindex(box_type) - 4
        (size,) = struct.unpack_from(">I", content, offset)
        struct.pack_into(">I", content, offset, size + len(boxes))
    path.write_bytes(content[: offset + size] + boxes + content[offset + size :])
    return path


def read_side_data(path):
    with av.open(path) as file:
        side_data = file.streams.video[0].codec_context.coded_side_data
    rationals = struct.iter_unpack("2i", side_data["mastering_display_metadata"][:80])
    return [
        *struct.unpack_from("4i4I", side_data["spherical"]),
        *struct.unpack_from("2i", side_data["stereo_3d"]),
        *(numerator / denominator for numerator, denominator in rationals),
        *struct.unpack_from("2I", side_data["content_light_level"]),
    ]


@pytest.mark.parametrize(
    ("suffix", "codec"),
    [(".mp4", "h264"), (".mp4", "av1"), (".mov", "prores422"), (".mkv", "ffv1"), (".mkv", "hevc"), (".webm", "vp9")],
)
def test_slowmo_keeps_side_data(video, caplog, suffix, codec):
    output = retime_with_crossfade(video, video.with_name("out" + suffix), factor=2, codec=codec)
    assert read_side_data(output) == pytest.approx(read_side_data(video))
    assert read_frame_indices(output)[0] == pytest.approx([0, 0.5, 1, 1.5, 2, 2], abs=0.5)
    assert "not kept" not in caplog.text


def test_slowmo_reports_side_data_that_animation_cannot_store(video, caplog):
    retime_with_crossfade(video, video.with_name("out.gif"), factor=2)
    assert "360-degree projection; stereo layout; HDR mastering metadata" in caplog.text
