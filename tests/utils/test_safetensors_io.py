import pytest
import torch
from safetensors import SafetensorError
from safetensors.torch import save_file

from framer.utils.safetensors_io import read_metadata


@pytest.mark.parametrize("metadata", [None, {"framer": "{}"}])
def test_read_metadata_returns_dictionary(tmp_path, metadata):
    path = tmp_path / "weights.safetensors"
    save_file({"weight": torch.ones(4, dtype=torch.bfloat16)}, path, metadata)
    assert read_metadata(path) == (metadata or {})


def test_read_metadata_rejects_truncated_file(tmp_path):
    path = tmp_path / "weights.safetensors"
    save_file({"weight": torch.ones(4)}, path, {"framer": "{}"})
    path.write_bytes(path.read_bytes()[:-4])
    with pytest.raises(SafetensorError):
        read_metadata(path)
