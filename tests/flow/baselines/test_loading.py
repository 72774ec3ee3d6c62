"""`--model PATH` loads a checkpoint as it was released, without executing code from it."""

import pickle
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import framer
from framer.flow.baselines import BASELINE_NETWORKS
from framer.flow.loading import create_backbone, load_backbone, save_backbone
from framer.interpolators.model_spec import ModelSpec
from framer.interpolators.registry import DIFFUSION_MODEL_TYPE
from tests.flow.baselines.released import make_checkpoint_tensors


def save_pickle(content, file, **options):
    file.parent.mkdir(parents=True, exist_ok=True)
    torch.save(content, file, **options)
    return file


def rewrite_as_cuda_numpy_1_pickle(file):
    """Make `file` look as if it had been saved from a GPU, with NumPy 1."""
    with zipfile.ZipFile(file) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    pickle_name = next(name for name in members if name.endswith("data.pkl"))
    for original, replacement in ((b"numpy._core", b"numpy.core"), (b"X\x03\0\0\0cpu", b"X\x06\0\0\0cuda:0")):
        assert original in members[pickle_name]
        members[pickle_name] = members[pickle_name].replace(original, replacement)
    with zipfile.ZipFile(file, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)


def detect_architecture(path):
    """Load `path`, and return the name of its network and its iteration count."""
    backbone = framer.load(path, device="cpu").model.backbone
    names = {network_class: name for name, network_class in BASELINE_NETWORKS.items()}
    return names[type(backbone.network)], backbone.iterations


@pytest.mark.parametrize(
    ("checkpoint", "relative_path", "state_dict_key", "expected"),
    [
        ("DR-RIFE", "train_sdi_log/flownet_sdi.pkl", "model", ("rife", 2)),
        ("D-IFRNet", "ckpts/latest.pth", "state_dict", ("ifrnet", 1)),
        ("DR-AMT-S", "ckpts/latest.pth", "state_dict", ("amt-s", 2)),
    ],
)
def test_load_accepts_pickle_with_optimizer_state(tmp_path, checkpoint, relative_path, state_dict_key, expected):
    optimizer = {"state": {}, "param_groups": [{"lr": np.float64(3e-6)}]}
    content = {state_dict_key: make_checkpoint_tensors(checkpoint), "optimizer": optimizer, "epoch": 1}
    file = save_pickle(content, tmp_path / checkpoint / relative_path)
    rewrite_as_cuda_numpy_1_pickle(file)
    for path in (file, file.parent, tmp_path):
        assert detect_architecture(path) == expected


def test_load_detects_architecture_from_tensors_not_file_name(tmp_path):
    save_pickle(make_checkpoint_tensors("RIFE-HDv3"), tmp_path / "a/ema-vfi.pkl", _use_new_zipfile_serialization=False)
    (tmp_path / "a/._ema-vfi.pkl").write_bytes(b"macOS metadata")
    (tmp_path / "a/contextnet.pkl").write_bytes(b"")
    assert detect_architecture(tmp_path) == ("rife-hdv3", 1)

    half_tensors = {name: tensor.half() for name, tensor in make_checkpoint_tensors("RIFE-4.26").items()}
    save_file(half_tensors, tmp_path / "b.safetensors")
    assert detect_architecture(tmp_path / "b.safetensors") == ("rife-4.26", 1)
    with pytest.raises(framer.FramerError, match="contains 2 checkpoints"):
        framer.load(tmp_path)


def test_rife_variant_keeps_its_channels_when_saved(tmp_path):
    tensors = {f"flownet.{name}": tensor for name, tensor in make_checkpoint_tensors("RIFE-4.26-heavy").items()}
    save_file(tensors, tmp_path / "released.safetensors")
    backbone = load_backbone(tmp_path / "released.safetensors")
    save_backbone(backbone, tmp_path / "flow.safetensors")
    loaded = load_backbone(tmp_path / "flow.safetensors")
    assert loaded.network.channels["feature_channels"] == 16
    torch.testing.assert_close(loaded.state_dict(), backbone.state_dict(), rtol=0, atol=0)


def test_rife_loads_from_hub_cache(tmp_path, monkeypatch):
    repository = tmp_path / "models--Comfy-Org--frame_interpolation"
    file = repository / "snapshots" / ("0" * 40) / "frame_interpolation/rife_v4.26.safetensors"
    file.parent.mkdir(parents=True)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text("0" * 40)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(framer.FramerError, match=r"cannot download .*rife.*--model flow"):
        framer.load("rife")
    save_file(make_checkpoint_tensors("RIFE-4.26 on the hub"), file)
    assert detect_architecture("rife") == ("rife-4.26", 1)


def test_load_does_not_execute_pickled_code(tmp_path):
    marker_file = tmp_path / "executed"

    class CodePayload:
        def __reduce__(self):
            return Path.touch, (marker_file,)

    with pytest.raises(framer.FramerError, match="could execute code"):
        framer.load(save_pickle({"model": CodePayload()}, tmp_path / "flownet.pkl"))
    assert not marker_file.exists()


@pytest.mark.parametrize(
    ("make_content", "message"),
    [
        (lambda tensors: [1, 2], "no state dict"),
        (lambda tensors: {"model": {"weight": 1}}, "no state dict"),
        (lambda tensors: {"weight": torch.ones(3)}, "unknown architecture; .* rife, "),
        (lambda tensors: dict(list(tensors.items())[2:]), "closest architecture is amt-s, but 2 tensors"),
    ],
)
def test_load_rejects_unsupported_checkpoint(tmp_path, make_content, message):
    file = save_pickle(make_content(make_checkpoint_tensors("D-AMT-S")), tmp_path / "latest.pth")
    with pytest.raises(framer.FramerError, match=message):
        framer.load(file)


@pytest.mark.parametrize("name", ["flownet.pkl", "rife.safetensors"])
@pytest.mark.parametrize("content", [b"", b"<html>Quota exceeded</html>", b"PK\3\4 cut", pickle.dumps({}, 2)])
def test_load_rejects_corrupt_file(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(framer.FramerError, match=f"cannot load .*{name}"):
        framer.load(tmp_path)


@pytest.mark.parametrize("relative_path", ["", "Framer_unet_fp16.safetensors"])
def test_single_file_framer_checkpoint_resolves_to_diffusion(tmp_path, relative_path):
    for network in ("unet", "controlnet"):
        (tmp_path / f"Framer_{network}_fp16.safetensors").touch()
    assert ModelSpec(str(tmp_path / relative_path)).entry.model_type is DIFFUSION_MODEL_TYPE


@pytest.mark.parametrize("name", BASELINE_NETWORKS)
def test_save_backbone_round_trips(tmp_path, name):
    backbone = create_backbone(name, 3 if BASELINE_NETWORKS[name].supports_reference else 1, width=0.125)
    save_backbone(backbone, tmp_path / "flow.safetensors")
    loaded = load_backbone(tmp_path / "flow.safetensors")
    assert loaded.iterations == backbone.iterations
    torch.testing.assert_close(loaded.state_dict(), backbone.state_dict(), rtol=0, atol=0)
