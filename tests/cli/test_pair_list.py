from pathlib import Path

import pytest
from PIL import Image

from framer import FramerError
from framer.cli.main import main
from framer.cli.pair_list import read_pairs


@pytest.mark.parametrize(
    "text",
    [
        "a.png,b.png,take 1.5",
        "name,end,start\ntake 1.5,b.png,a.png",
        "Shot list;;;\n\nID;Last frame;firstFrame;Output name\n7;b.png;a.png;take 1.5",
        "name,img0,img1\ntake 1.5,a.png,b.png",
        "img0,img1,label\na.png,b.png,take 1.5",
    ],
)
def test_read_pairs_follows_header_names(tmp_path, text):
    (tmp_path / "pairs.csv").write_text(text)
    (pair,) = read_pairs(tmp_path / "pairs.csv")
    assert (pair.start.name, pair.end.name, pair.get_output_name(".mp4")) == ("a.png", "b.png", "take 1.5.mp4")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a.png,b\nb.png,a.png", "line 1 .* must name two images"),
        ("a.png\nb.png,a.png", "line 1 .* must be START,END"),
        ("start,end\na.png,b.png\n,b.png", "line 3"),
        ("start,start\na.png,b.png", "header on line 1"),
        ("a.png,b.png,..", "line 1"),
        ("x" * 2_000_000, "line of more than"),
    ],
    ids=range(6),
)
def test_read_pairs_rejects_malformed_row(tmp_path, text, message):
    (tmp_path / "pairs.csv").write_text(text)
    with pytest.raises(FramerError, match=message):
        read_pairs(tmp_path / "pairs.csv")


def test_read_pairs_rejects_large_file_by_size(tmp_path):
    with (tmp_path / "pairs.csv").open("wb") as file:
        file.truncate(40 * 10**6)
    with pytest.raises(FramerError, match="the limit is 32 MB"):
        read_pairs(tmp_path / "pairs.csv")


def test_pairs_write_frames_to_directory_with_dot_in_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Image.new("RGB", (32, 32)).save("a.png")
    Path("pairs.csv").write_text("a.png,a.png,take 1.5")
    assert (
        main(
            [
                "interpolate",
                *["--pairs", "pairs.csv", "--frames", "3", "--codec", "png", "--model", "draft", "-o", "out"],
            ]
        )
        == 0
    )
    assert len(list(Path("out/take 1.5").glob("frame_*.png"))) == 3
