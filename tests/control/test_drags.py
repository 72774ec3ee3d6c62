import json

import numpy as np
import pytest

from framer import FramerError
from framer.control.controls import MotionControl
from framer.control.drags import Drags, format_drags, read_drags
from framer.media.masks import encode_mask_data_url


@pytest.fixture
def parse_file(tmp_path):
    def write_and_parse(text, segment_count=1, frame_count=3, encoding="utf-8"):
        (tmp_path / "drags.json").write_text(text, encoding=encoding)
        drags = read_drags(tmp_path / "drags.json", (100, 50), segment_count, frame_count)
        return [
            [trajectory.tolist() for trajectory in motion_control.trajectories] for motion_control in drags.segments
        ]

    return write_and_parse


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "text",
    [
        '{"tracks": [[[1, 2], [3.5, 4]]]}',
        '{"version": 1,\r\n "tracks": [[[1, 2], [3.5, 4]]]}\r\n',
        '{"version": 1, "segments": [{"tracks": [[[1, 2], [3.5, 4]]]}]}',
        '[{"x": 1, "y": 2}, {"x": 3.5, "y": 4}]',
        '[[{"x": 1, "y": 2}, {"y": 4, "x": 3.5}]]',
    ],
)
def test_equivalent_drags_formats_parse_identically(parse_file, text, encoding):
    assert parse_file(text, encoding=encoding) == [[[[1, 2], [3.5, 4]]]]


def test_trajectory_spanning_several_keyframes_is_split(parse_file):
    text = '{"tracks": [[[0, 10], [40, 10]], [[90, 0], [130, 0]]]}'
    first, second = parse_file(text, segment_count=2)
    assert first == [[[0, 10], [10, 10], [20, 10]], [[90, 0], [100, 0], [110, 0]]]
    assert second == [[[20, 10], [30, 10], [40, 10]]]


@pytest.mark.parametrize("seed", range(20))
def test_format_drags_round_trips(parse_file, seed):
    rng = np.random.default_rng(seed)
    segments = [
        [rng.uniform(0, 49, (rng.integers(1, 6), 2)) for _ in range(rng.integers(4))] for _ in range(1 + seed % 3)
    ]
    text = format_drags(Drags(list(map(MotionControl, segments))), encode_mask_data_url)
    assert parse_file(text, len(segments)) == [
        [trajectory.tolist() for trajectory in trajectories] for trajectories in segments
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "not valid JSON"),
        ('{"tracks": [[[1, 2],]]}', "not valid JSON.*line 1"),
        pytest.param("[" * 100_000, "not valid JSON", id="deep"),
        ('{"track": []}', "found the key 'track'"),
        ('{"tracks": [], "tracks": []}', "appears twice"),
        ('{"tracks": null}', "expected"),
        ('{"tracks": [[1, 2], [3, 4]]}', "point 1 of track 1"),
        ('{"tracks": [[[1, 2], [NaN, 4]]]}', "point 2 of track 1"),
        ('{"tracks": [[[101, 2]]]}', "outside the 100x50 image"),
        ('{"version": 2, "tracks": []}', "version is 2"),
        ('{"segments": []}', "list of 1"),
        pytest.param(json.dumps({"tracks": [[[1, 2]]] * 257}), "limit is 256", id="many"),
    ],
)
def test_drags_errors_name_file_and_cause(parse_file, text, message):
    with pytest.raises(FramerError, match=rf"drags\.json.*{message}"):
        parse_file(text)


def test_random_json_is_parsed_or_raises_framer_error(parse_file):
    rng = np.random.default_rng(0)

    def generate_value(depth):
        node_type = rng.integers(5) if depth else 0
        if node_type == 0:
            return [1, 2.5, 7, None, True, "x", 10**400][rng.integers(7)]
        if node_type == 1:
            return {
                str(key): generate_value(depth - 1)
                for key in rng.choice(
                    ["tracks", "segments", "version", "x", "y", "regions", "ease", "curve"], rng.integers(3)
                )
            }
        return [generate_value(depth - 1) for _ in range(rng.integers(3))]

    outcomes = set()
    for _ in range(500):
        try:
            outcomes.add(len(parse_file(json.dumps(generate_value(4)))))
        except FramerError:
            outcomes.add("rejected")
    assert outcomes == {1, "rejected"}
