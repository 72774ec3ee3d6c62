"""Listing training videos, and reading their frames with each reader."""

import av
import numpy as np
import pytest
from PIL import Image

from framer.data import videos
from framer.data.videos import count_frames, is_decord_compatible, list_training_videos, read_frames
from framer.utils.errors import FramerError
from tests.retiming.videos import find_pan_offsets, make_panning_frames, write_video
from tests.scenes import compute_pixel_error, make_texture
from tests.training.runs import save_video


@pytest.fixture(params=["decord", "pyav"])
def each_reader(request, monkeypatch):
    """Run the test with decord, and as if it were not installed."""
    if request.param == "pyav":
        monkeypatch.setattr(videos, "_is_decord_installed", lambda: False)
    elif not videos._is_decord_installed():
        pytest.skip("needs decord")


@pytest.mark.parametrize(
    "text",
    [
        'video,caption\n-a.mp4,"two\nlines, and a comma"\nb.mp4,x\n',
        "\ufeffcaption;Video\r\nx;-a.mp4\r\n\r\ny; b.mp4\r\nz;b.mp4\r\n",
        "video\n-a.mp4\nb.mp4",
        "sep=;\nvideo;caption\n-a.mp4;a, b, c\nb.mp4;d, e\n",
        "Clips, as of May\n\ncaption\tvideo\nx\t-a.mp4\ny\tb.mp4\n",
    ],
)
def test_list_videos_finds_openvid_video_directory(tmp_path, text):
    (tmp_path / "data/train").mkdir(parents=True)
    (tmp_path / "video").mkdir()
    (tmp_path / "video/b.mp4").touch()
    (tmp_path / "data/train/OpenVidHD.csv").write_bytes(text.encode())
    assert list_training_videos(tmp_path / "data/train/OpenVidHD.csv") == (tmp_path / "video", ["-a.mp4", "b.mp4"])


@pytest.mark.parametrize(("text", "message"), [("name\na.mp4", "column named video"), ("video\na.mp4", "--videos")])
def test_list_videos_rejects_csv_without_videos(tmp_path, text, message):
    (tmp_path / "list.csv").write_text(text)
    with pytest.raises(FramerError, match=message):
        list_training_videos(tmp_path / "list.csv")


@pytest.mark.parametrize("width", [32, 50, 96, 100, 130, 426, 854])
@pytest.mark.usefixtures("each_reader")
def test_read_frames_supports_any_width(tmp_path, width):
    image = make_texture(width, 64, blob_size=24)
    save_video(tmp_path / "video.mp4", [image] * 3)
    assert compute_pixel_error(read_frames(tmp_path / "video.mp4", [1], (width, 64))[0], image).mean() < 8


@pytest.mark.parametrize(
    ("name", "codec", "options"),
    [
        ("v.mpg", "mpeg2video", {"bf": "2", "b": "4M"}),
        ("v.ts", "libx264", {}),
        ("v.mkv", "libx264", {}),
        ("v.mp4", "libx264", {}),
        ("open.mp4", "libx264", {"x264-params": "open-gop=1"}),
        ("frames", None, {}),
    ],
)
@pytest.mark.usefixtures("each_reader")
def test_read_frames_returns_requested_indices(tmp_path, name, codec, options):
    frames, path = make_panning_frames(range(0, 180, 3)), tmp_path / name
    if codec:
        write_video(path, frames, 25, codec=codec, options={"g": "12", **options})
    else:
        path.mkdir()
        for index, frame in enumerate(frames):
            Image.fromarray(frame).save(path / f"{index}.png")
    assert list_training_videos(tmp_path)[1] == [name]
    assert count_frames(path) == 60
    for indices in ([34, 36, 47], [46, 48, 59], [0, 11, 12]):
        assert find_pan_offsets(read_frames(path, indices, (96, 64))) == list(3 * np.array(indices))


def write_h264_video(path, size, rotation=0, x264_params="bframes=2"):
    """Write 30 frames, with B-frames and a keyframe at least every 12 frames."""
    with av.open(str(path), "w") as container:
        options = {"g": "12", "x264-params": x264_params}
        stream = container.add_stream("libx264", 25, options, width=size[0], height=size[1], pix_fmt="yuv420p")
        stream.set_display_rotation(rotation)
        for frame in make_panning_frames(range(0, 90, 3), size):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.ascontiguousarray(frame), "rgb24")))
        container.mux(stream.encode())


@pytest.mark.skipif(not videos._is_decord_installed(), reason="needs decord")
@pytest.mark.parametrize(
    ("size", "options"),
    [
        ((96, 64), {}),
        ((130, 64), {}),
        ((96, 64), {"x264_params": "colormatrix=bt709"}),
        ((96, 64), {"rotation": 90}),
        ((96, 64), {"rotation": 180}),
        ((96, 64), {"rotation": -90}),
    ],
    ids=str,
)
def test_pyav_and_decord_read_identical_frames(tmp_path, monkeypatch, size, options):
    path = tmp_path / "video.mp4"
    write_h264_video(path, size, **options)
    assert is_decord_compatible(path)
    clips = ([0, 1, 2], [10, 12, 14], [13, 25, 29])
    decord_frames = [read_frames(path, indices, (64, 64)) for indices in clips]
    assert count_frames(path) == 30

    monkeypatch.setattr(videos, "_is_decord_installed", lambda: False)
    monkeypatch.delattr(videos, "_open_with_decord")
    np.testing.assert_array_equal([read_frames(path, indices, (64, 64)) for indices in clips], decord_frames)
    assert count_frames(path) == 30


def test_pyav_reader_rejects_index_past_end(tmp_path, monkeypatch):
    monkeypatch.setattr(videos, "_is_decord_installed", lambda: False)
    write_h264_video(tmp_path / "video.mp4", (96, 64))
    with pytest.raises(FramerError, match="frame 30 is out of range"):
        read_frames(tmp_path / "video.mp4", [28, 30], (96, 64))
