from unittest.mock import Mock

import numpy as np
import pytest
import torch
from PIL import Image

import framer
from framer.evaluation import subjects
from tests.scenes import make_texture


def test_subject_metric_receives_crops_of_ground_truth_and_output(tmp_path, monkeypatch):
    panorama = make_texture(260, 160, blob_size=16)
    mask = np.zeros((160, 200), np.uint8)
    mask[60:100, 160:200] = 255
    for name in ("JPEGImages", "Annotations"):
        (tmp_path / name / "480p/pan").mkdir(parents=True)
    for index in range(9):
        frame = panorama[:, 2 * index : 2 * index + 200]
        Image.fromarray(frame).save(tmp_path / f"JPEGImages/480p/pan/{index:05}.jpg", quality=98)
    Image.fromarray(mask).save(tmp_path / "Annotations/480p/pan/00004.png")
    # The mask touches the right border, so the crop is shifted left.
    expected_crop = np.array(Image.fromarray(panorama[56:104, 160:208]).resize((192, 192)), int)

    def compute_max_crop_error(*clips):
        crops = torch.stack(clips)[:, 1].permute(0, 2, 3, 1).numpy()
        return torch.tensor([np.abs(crops - expected_crop).mean((1, 2, 3)).max()])

    monkeypatch.setattr(subjects, "TARGET_FRAME_INDICES", (4,))
    monkeypatch.setattr(subjects, "VGG", Mock())
    monkeypatch.setattr(subjects, "load_dists", lambda *_: compute_max_crop_error)
    lines = list(subjects.format_subject_scores(tmp_path, framer.load("draft").model))
    assert [line.split(":")[0] for line in lines] == ["video", "pair"]
    assert [float(line.split()[3].rstrip(",")) for line in lines] == pytest.approx([0, 0], abs=5)
