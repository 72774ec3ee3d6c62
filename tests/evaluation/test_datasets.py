import numpy as np
import pytest

from framer.evaluation.datasets import BenchmarkDataset
from framer.evaluation.protocol import PROTOCOL_NAMES, Protocol, load_protocol
from framer.utils.errors import FramerError
from tests.evaluation.clips import make_constant_frames, make_sliding_frames, save_frames
from tests.training.runs import save_video


def make_indexed_frames(frame_count):
    """Frame i has the uniform gray level 8 * i, which survives lossy encoding."""
    return make_constant_frames(*range(0, 8 * frame_count, 8), size=(40, 30))


def read_frame_indices(clip):
    return np.rint(clip.load_frames().mean((1, 2, 3)) / 8).tolist()


@pytest.mark.parametrize("name", PROTOCOL_NAMES)
def test_protocol_loads_with_title(name):
    assert load_protocol(name).title


def test_davis_splits_480p_sequences_into_nine_frame_clips(tmp_path):
    for directory in ("JPEGImages/480p/bear", "JPEGImages/1080p/bear", "Annotations/480p/bear"):
        save_frames(tmp_path / "DAVIS" / directory, make_indexed_frames(20))  # 10.png must sort after 9.png.
    clips = list(BenchmarkDataset(load_protocol("davis7"), tmp_path))
    assert [read_frame_indices(clip) for clip in clips] == [list(range(9)), list(range(9, 18))]
    assert clips[0].load_frames().shape == (9, 256, 256, 3)


def test_davis_center_crops_and_downscales_in_linear_light(tmp_path):
    image = np.zeros((512, 800, 3), np.uint8)
    image[::2, 144:656] = 255
    save_frames(tmp_path / "stripes", [image] * 9)
    (clip,) = BenchmarkDataset(load_protocol("davis7"), tmp_path)
    assert np.unique(clip.load_frames()).tolist() == [186]  # 255 * 0.5 ** (1 / 2.2)


@pytest.mark.parametrize("name", ["davis7", "ucf101-7"])
def test_vidim_clip_directory_is_read_unchanged(tmp_path, name):
    frames = make_sliding_frames(9, size=(256, 256))
    save_frames(tmp_path / "0007", frames, "frame_{:03d}.png")
    dataset = BenchmarkDataset(load_protocol(name), tmp_path)
    (clip,) = dataset
    assert (clip.name, dataset.order_caveat) == ("0007", None)
    np.testing.assert_array_equal(clip.load_frames(), frames)


def test_ucf101_selects_test_list_1_and_reports_order_caveat(tmp_path):
    for name in ("Bowling/v_Bowling_g07_c01", "Bowling/v_Bowling_g08_c01"):
        save_video(tmp_path / f"{name}.mp4", make_indexed_frames(10))
    dataset = BenchmarkDataset(load_protocol("ucf101-7"), tmp_path)
    (clip,) = dataset
    assert "g07" in clip.name
    assert "not the paper's" in dataset.order_caveat
    assert read_frame_indices(clip) == list(range(9))


def test_vimeo_selects_test_list(tmp_path):
    for name in ("00001/0001", "00001/0002"):
        save_frames(tmp_path / "vimeo_septuplet/sequences" / name, make_indexed_frames(7), "im{}.png")
    (tmp_path / "vimeo_septuplet/sep_testlist.txt").write_bytes(b"\xef\xbb\xbf00001/0002\r\n\r\n")
    assert [clip.name for clip in BenchmarkDataset(load_protocol("vimeo90k"), tmp_path)] == ["00001-0002"]


def test_dataset_applies_gap_and_step_to_videos_and_frame_directories(tmp_path):
    save_video(tmp_path / "a.mp4", make_indexed_frames(15))
    save_frames(tmp_path / "b", make_indexed_frames(8))
    assert [read_frame_indices(clip) for clip in BenchmarkDataset(Protocol(gap=2, step=3), tmp_path)] == [
        [0, 3, 6],
        [7, 10, 13],
        [0, 3, 6],
    ]


def test_dataset_rejects_empty_directory(tmp_path):
    with pytest.raises(FramerError, match="contains no videos or frame directories"):
        BenchmarkDataset(Protocol(), tmp_path)
