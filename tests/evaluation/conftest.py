import pytest

from tests.evaluation.clips import make_constant_frames, save_frames


@pytest.fixture
def dataset_root(tmp_path):
    """Three clips whose middle frames differ from a crossfade by 5, 20 and 10 levels."""
    for name, error in (("a", 5), ("<b>&", 20), ("c", 10)):
        save_frames(tmp_path / "data" / name, make_constant_frames(50, 100 + error, 150))
    return tmp_path / "data"
