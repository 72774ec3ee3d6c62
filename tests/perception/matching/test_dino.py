import logging

import numpy as np
import pytest
import torch
from transformers import Dinov2Config, Dinov2Model

import framer
from framer.perception.matching import dino, registry
from framer.utils.download import DownloadError
from tests.scenes import load_photograph, make_texture, paste_disc

START, END = (paste_disc(load_photograph(256, 160), (x, 80), make_texture(61, 61, seed=x)) for x in (60, 190))


@pytest.fixture
def failed_downloads(monkeypatch):
    """Make every model download fail, and yield the list of requested repositories."""
    repositories = []

    def fail_download(repository):
        repositories.append(repository)
        raise DownloadError("no route")

    monkeypatch.setattr(dino, "fetch_model", fail_download)
    registry._load_dino_matcher.cache_clear()
    yield repositories
    registry._load_dino_matcher.cache_clear()


def test_flow_model_downloads_no_matcher(failed_downloads):
    framer.load("flow").interpolate(START, END, 3)
    assert failed_downloads == []


def test_auto_matcher_warns_once_and_falls_back_to_sift(failed_downloads, caplog):
    model = framer.load("auto", device="cpu")
    caplog.clear()
    with caplog.at_level(logging.WARNING, "framer"):
        frames = [model.interpolate(START, END, 3) for _ in range(2)]
    assert caplog.messages == ["cannot download facebook/dinov2-small (no route): falling back to SIFT"]
    np.testing.assert_array_equal(frames[1], framer.load("flow", device="cpu").interpolate(START, END, 3))


def test_explicit_dino_matcher_raises_when_download_fails(failed_downloads):
    with pytest.raises(framer.FramerError, match=r"no route.*--matcher sift"):
        framer.load("flow").interpolate(START, END, 3, matcher="dino")


def test_dino_matches_are_in_image_coordinates(tmp_path, monkeypatch):
    """A randomly initialized network is sufficient to match identical patches."""
    torch.manual_seed(0)
    network = Dinov2Model(Dinov2Config(hidden_size=48, num_attention_heads=2, mlp_ratio=1, patch_size=14))
    torch.nn.init.zeros_(network.embeddings.position_embeddings)
    network.save_pretrained(tmp_path)
    monkeypatch.setattr(dino, "fetch_model", lambda _: tmp_path)
    scene = make_texture(900, 300, blob_size=5)  # One DINOv2 patch covers 7 pixels of the crops below.
    matcher = dino.DinoMatcher(torch.device("cpu"), torch.float32)
    points, confidence = matcher(scene[:175, 35:315], scene[14:189, :280])
    assert len(points) > 700
    assert np.percentile(np.abs(points[:, 1] - points[:, 0] - (35, -14)), 99) < 1
    assert np.all(np.diff(confidence) <= 0)
