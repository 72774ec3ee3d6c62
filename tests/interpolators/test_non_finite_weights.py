"""A checkpoint with NaN or infinite weights is refused, instead of giving blank frames."""

import math
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import framer
from framer.flow.settings import WEIGHTS_DIRECTORY
from framer.utils.networks import check_finite_weights
from framer.utils.safetensors_io import read_metadata
from tests.flow.baselines.released import make_checkpoint_tensors
from tests.scenes import make_texture
from tests.video_checkpoints import make_vace_pipeline

TINY_DIRECTORY = Path(framer.__file__).parent / "diffusion/tiny"
MESSAGE = "1 of its tensors have non-finite values"


def corrupt_weight(file, value=math.nan):
    """Replace one element of one tensor of a safetensors file."""
    metadata = read_metadata(file)
    tensors = load_file(file, backend="pread")
    name = max(name for name in tensors if name.endswith("weight"))
    tensors[name].view(-1)[-1] = value
    save_file(tensors, file, metadata)


@pytest.mark.parametrize("name", ["flow", "draft"])
@pytest.mark.parametrize("value", [math.nan, -math.inf])
def test_load_rejects_non_finite_flow_model(tmp_path, name, value):
    file = shutil.copy(WEIGHTS_DIRECTORY / f"{name}.safetensors", tmp_path)
    corrupt_weight(file, value)
    with pytest.raises(framer.FramerError, match=f"{name}.safetensors: {MESSAGE}"):
        framer.load(file, device="cpu")


def test_load_rejects_non_finite_released_checkpoint(tmp_path):
    save_file(make_checkpoint_tensors("RIFE-4.26 on the hub"), tmp_path / "rife.safetensors")
    corrupt_weight(tmp_path / "rife.safetensors")
    with pytest.raises(framer.FramerError, match=MESSAGE):
        framer.load(tmp_path, device="cpu")


@pytest.mark.parametrize("network", ["unet", "controlnet", "vae", "image_encoder", "turbo"])
def test_diffusion_model_rejects_non_finite_network(tmp_path, network):
    directory = shutil.copytree(TINY_DIRECTORY, tmp_path / "model")
    corrupt_weight(next(directory.glob(f"{network}/*.safetensors")))
    images = make_texture(64, 64), make_texture(64, 64, seed=1)
    with pytest.raises(framer.FramerError, match=f"{network}.*: {MESSAGE}"):
        framer.load(directory, device="cpu").interpolate(*images, 3, preset="turbo", matcher="sift")


def test_load_rejects_non_finite_video_model(tmp_path):
    make_vace_pipeline().save_pretrained(tmp_path)
    corrupt_weight(next(tmp_path.glob("transformer/*.safetensors")))
    with pytest.raises(framer.FramerError, match=f"transformer: {MESSAGE}"):
        framer.load(tmp_path, device="cpu")


@pytest.mark.parametrize("align", [False, True])
def test_flow_network_reports_overflow(align):
    model = framer.load("flow", device="cpu", dtype="float32", align=align)
    for weight in model.model.backbone.parameters():
        weight.data.fill_(1e30)
    panorama = make_texture(68, 64)
    with pytest.raises(framer.FramerError, match="produced non-finite values"):
        model.interpolate(panorama[:, :64], panorama[:, 4:], 3)


def test_check_finite_weights_accepts_any_finite_tensor():
    dtypes = (torch.int64, torch.bool, torch.float8_e4m3fn, torch.bfloat16)
    state_dict = {str(dtype): torch.ones(3).to(dtype) for dtype in dtypes} | {"empty": torch.ones(0)}
    check_finite_weights(state_dict | {"large": torch.full((9,), 65504, dtype=torch.float16)})
    with pytest.raises(ValueError, match="such as scalar"):
        check_finite_weights(state_dict | {"scalar": torch.tensor(math.inf)})
