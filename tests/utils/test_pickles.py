import os
import pickle

import pytest
import torch

from framer.utils.pickles import load_pickle

DTYPES = [
    torch.float64,
    torch.float32,
    torch.float16,
    torch.bfloat16,
    torch.int64,
    torch.int16,
    torch.uint8,
    torch.bool,
]


@pytest.mark.parametrize("as_zip", [False, True])
def test_load_pickle_restores_all_dtypes_and_views(tmp_path, as_zip):
    generator = torch.Generator().manual_seed(0)
    expected = {f"{n}": (9 * torch.rand(n % 5, 3, generator=generator)).to(DTYPES[n % 8]) for n in range(300)}
    expected |= {"view": expected["9"].T[1:], "step": 7, "nothing": None}
    torch.save(expected, tmp_path / "a.pt", _use_new_zipfile_serialization=as_zip)
    torch.testing.assert_close(load_pickle(tmp_path / "a.pt"), expected, rtol=0, atol=0)


def test_load_pickle_does_not_execute_code_in_legacy_file(tmp_path):
    class MkdirOnUnpickle:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "created"),)

    torch.save({"a": torch.ones(2), "b": MkdirOnUnpickle()}, tmp_path / "a.pt", _use_new_zipfile_serialization=False)
    with pytest.raises(pickle.UnpicklingError):
        load_pickle(tmp_path / "a.pt")
    assert not (tmp_path / "created").exists()


def test_load_pickle_rejects_truncated_legacy_file(tmp_path):
    torch.save({"a": torch.ones(200)}, tmp_path / "a.pt", _use_new_zipfile_serialization=False)
    (tmp_path / "a.pt").write_bytes((tmp_path / "a.pt").read_bytes()[:-40])
    with pytest.raises((RuntimeError, ValueError)):
        load_pickle(tmp_path / "a.pt")
