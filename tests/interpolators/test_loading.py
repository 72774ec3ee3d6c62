import logging

import pytest
import torch

import framer
from framer.interpolators.clip_diffusion import DiffusionModel
from framer.interpolators.flow import BackboneModel
from framer.interpolators.warping import WarpingModel


@pytest.mark.parametrize(("count", "device"), [(0, None), (1, "cpu")])
def test_auto_selects_flow_without_gpu(mock_gpus, caplog, count, device):
    mock_gpus(count)
    with caplog.at_level(logging.INFO, "framer"):
        assert isinstance(framer.load("auto", device=device).model, WarpingModel)
    assert caplog.messages == ["using the flow model on cpu"]


def test_auto_selects_half_precision_diffusion_on_gpu(mock_gpus, monkeypatch, caplog):
    mock_gpus(1)
    monkeypatch.setattr(BackboneModel, "to", lambda *_: None)
    monkeypatch.setattr(framer.FramerPipeline, "from_checkpoint", lambda *arguments: arguments)
    monkeypatch.setattr("framer.interpolators.diffusion.SvdModel", lambda pipeline: pipeline)
    with caplog.at_level(logging.INFO, "framer"):
        model = framer.load().model
    assert isinstance(model, DiffusionModel)
    assert model.base_model == ("wwen1997/framer_512x320", None, torch.float16, torch.device("cuda"), False, None)
    assert caplog.messages == ["using the diffusion model on cuda"]


def test_auto_does_not_fall_back_when_download_fails(mock_gpus, monkeypatch):
    def fail_download(*_, **__):
        raise ConnectionError("no route")

    mock_gpus(1)
    monkeypatch.setattr("framer.utils.download.hf_hub_download", fail_download)
    with pytest.raises(framer.FramerError, match="--model flow"):
        framer.load("auto")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"model": "flwo"}, "flwo is not a model's name"),
        ({"device": "cuda"}, "cuda is not available"),
        ({"device": "gpu"}, "must be cpu, mps, cuda"),
        ({"model": "diffusion", "dtype": "int8"}, "dtype must be"),
    ],
)
def test_load_rejects_invalid_arguments(mock_gpus, arguments, message):
    mock_gpus(0)
    with pytest.raises(framer.FramerError, match=message):
        framer.load(**arguments)
