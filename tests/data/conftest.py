import pytest
from accelerate.state import AcceleratorState

from framer.cli.main import main
from tests.training.runs import PREPARE_OPTIONS, make_panning_clip, save_video


@pytest.fixture(scope="session")
def video_directory(tmp_path_factory):
    """Two valid videos, the second with a scene cut at frame 10, and three that yield no clip."""
    directory = tmp_path_factory.mktemp("videos")
    save_video(directory / "-slide.mp4", make_panning_clip(20, seed=1))
    save_video(directory / "more" / "cüt.mp4", make_panning_clip(10, seed=2) + make_panning_clip(10, seed=3))
    save_video(directory / "short.mp4", make_panning_clip(3, seed=4))
    (directory / "damaged.mp4").write_bytes((directory / "-slide.mp4").read_bytes()[:300])
    (directory / "=empty.mov").touch()
    return directory


@pytest.fixture(scope="session")
def prepared_directory(video_directory, tmp_path_factory):
    """The four clips of `video_directory`, with cached latents."""
    directory = tmp_path_factory.mktemp("prepared")
    assert main(["prepare", str(video_directory), "-o", str(directory), *PREPARE_OPTIONS]) == 0
    AcceleratorState._reset_state(reset_partial_state=True)
    return directory
