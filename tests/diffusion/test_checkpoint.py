import json
import shutil

import pytest
import torch
from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError
from safetensors.torch import load_file, save_file

from framer import FramerError, FramerPipeline
from framer.diffusion.svd import checkpoint as checkpoint_module
from tests.checkpoints import WEIGHT_FILES, read_manifest
from tests.diffusion.helpers import sample_clip

SVD = "stabilityai/stable-video-diffusion-img2vid-xt"


@pytest.fixture
def checkpoint_copy(checkpoint, tmp_path):
    return shutil.copytree(checkpoint, tmp_path / "copy")


@pytest.fixture
def hub_downloads(checkpoint_copy, monkeypatch):
    """Mock the Hub with the small checkpoint, and return the list of downloaded files."""
    downloads = []

    def fake_download(repository, name, **_):
        path = checkpoint_copy / {"wwen1997/framer_512x320": "framer", SVD: "svd"}[repository] / name
        if not path.exists():
            raise EntryNotFoundError(name)
        downloads.append(name)
        return str(path)

    monkeypatch.setattr("framer.utils.download.hf_hub_download", fake_download)
    return downloads


@pytest.mark.parametrize(("dtype", "variant"), [(torch.float32, ""), (torch.float16, ".fp16")])
def test_from_checkpoint_downloads_only_required_files(checkpoint_copy, hub_downloads, dtype, variant):
    for name in ("vae", "image_encoder"):
        shutil.copy(
            checkpoint_copy / WEIGHT_FILES[name],
            (checkpoint_copy / WEIGHT_FILES[name]).with_suffix(".fp16.safetensors"),
        )
    shutil.copytree(checkpoint_copy / "framer/unet", checkpoint_copy / "svd/unet")
    pipeline = FramerPipeline.from_checkpoint(dtype=dtype)
    assert sorted(hub_downloads) == [
        "controlnet/config.json",
        "controlnet/diffusion_pytorch_model.safetensors",
        "image_encoder/config.json",
        f"image_encoder/model{variant}.safetensors",
        "scheduler/scheduler_config.json",
        "unet/config.json",
        "unet/diffusion_pytorch_model.safetensors",
        "vae/config.json",
        f"vae/diffusion_pytorch_model{variant}.safetensors",
    ]
    assert pipeline.unet.dtype == pipeline.image_encoder.dtype == dtype


@pytest.mark.parametrize("failure", [OSError("403 Forbidden\nmore"), LocalEntryNotFoundError("offline")])
def test_from_checkpoint_failed_download_reports_alternatives(monkeypatch, failure):
    def fake_download(*_, **__):
        raise failure

    monkeypatch.setattr("framer.utils.download.hf_hub_download", fake_download)
    with pytest.raises(FramerError, match=rf"^{SVD} .*(403 Forbidden|offline).*--base.*--model flow[^\n]*$"):
        FramerPipeline.from_checkpoint()


@pytest.mark.parametrize("name", [".", "Framer_unet_fp16.safetensors"])
def test_from_checkpoint_loads_single_files_without_configs(checkpoint, pipeline, tmp_path, monkeypatch, name):
    for network, file in checkpoint_module.SINGLE_FILES.items():
        save_file({k: v.half() for k, v in load_file(checkpoint / WEIGHT_FILES[network]).items()}, tmp_path / file)
        # Without a config, a network is built at its default size. Here, that has to be the small one.
        network_class, stem = checkpoint_module.NETWORKS[network]
        config = read_manifest("small")[network]["config"]
        monkeypatch.setitem(
            checkpoint_module.NETWORKS, network, (lambda k=network_class, c=config: k.from_config(c), stem)
        )
    loaded = FramerPipeline.from_checkpoint(tmp_path / name, checkpoint / "svd")
    assert torch.equal(loaded.unet.mask_token, pipeline.unet.mask_token.half().float())
    assert torch.equal(loaded.controlnet.conv_in.weight, pipeline.controlnet.conv_in.weight.half().float())


def test_save_pretrained_preserves_weights(pipeline, tmp_path):
    pipeline.save_pretrained(tmp_path)
    loaded = FramerPipeline.from_checkpoint(tmp_path, base=tmp_path)
    for name in WEIGHT_FILES:
        torch.testing.assert_close(getattr(loaded, name).state_dict(), getattr(pipeline, name).state_dict())


@pytest.mark.parametrize("offload", [False, True])
def test_save_pretrained_preserves_trained_size_and_output(tmp_path, offload):
    tiny = FramerPipeline.from_checkpoint("tiny", offload=offload)
    tiny.save_pretrained(tmp_path)
    pipelines = tiny, FramerPipeline.from_checkpoint(tmp_path), FramerPipeline.from_pretrained(tmp_path)
    original_frames, *loaded = (
        sample_clip(candidate, width=None, height=None, autopilot=False, output_type="pt").frames
        for candidate in pipelines
    )
    assert original_frames.shape[-1] < 128
    assert all(torch.equal(frames, original_frames) for frames in loaded)
    assert (tiny.image_encoder is None) == offload


def test_from_pretrained_ignores_module_names_of_earlier_releases(tmp_path):
    FramerPipeline.from_checkpoint("tiny").save_pretrained(tmp_path)
    index_file = tmp_path / "model_index.json"
    release_0_3_entries = {
        "unet": ["framer.diffusion.unet", "FramerUNet"],
        "controlnet": ["framer.diffusion.controlnet", "TrajectoryControlNet"],
    }
    index_file.write_text(json.dumps(json.loads(index_file.read_text()) | release_0_3_entries))
    assert FramerPipeline.from_pretrained(tmp_path).supports_trajectory_control()


def remove_mask_token(path):
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items() if name != "mask_token"}
    save_file(tensors, path)


@pytest.mark.parametrize(
    ("corrupt_file", "message"),
    [
        (remove_mask_token, "not Framer's unet.*mask_token"),
        (lambda path: path.write_bytes(path.read_bytes()[:500_000]), "cannot load .*safetensors"),
        (lambda path: path.rename(path.with_suffix(".bin")), "has no unet/diffusion_pytorch_model.safetensors"),
        (lambda path: path.with_name("config.json").write_text("{"), "cannot load .*config.json"),
        (lambda path: shutil.rmtree(path.parents[1]), "not a model's name, a checkpoint directory"),
    ],
)
def test_from_checkpoint_reports_corrupt_file(checkpoint_copy, corrupt_file, message):
    corrupt_file(checkpoint_copy / WEIGHT_FILES["unet"])
    with pytest.raises(FramerError, match=message):
        FramerPipeline.from_checkpoint(checkpoint_copy / "framer", checkpoint_copy / "svd")
