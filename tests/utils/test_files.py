import numpy as np
from safetensors.numpy import save_file

from framer.utils.files import write_atomically


def test_write_atomically_gives_weights_default_permissions(tmp_path):
    with write_atomically(tmp_path / "model") as temp_path:
        temp_path.mkdir()
        (temp_path / "config.json").touch()
        save_file({"a": np.ones(2)}, temp_path / "a.safetensors")
    assert len({file.stat().st_mode for file in (tmp_path / "model").iterdir()}) == 1
