"""Timing curves for whole clips and for single objects."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image

import framer
from framer.cli.main import main
from framer.diffusion.base_model import SampledClip
from framer.diffusion.svd.base_model import SvdModel
from framer.perception import segmentation
from tests.checkpoints import make_diffusion_interpolator
from tests.scenes import (
    compute_pixel_error,
    compute_radial_distance,
    load_photograph,
    locate_template,
    make_texture,
    paste_disc,
)

BACKGROUND, TEXTURES = load_photograph(512, 320), (make_texture(61, 61, seed=1), make_texture(61, 61, seed=2))
ENDPOINTS = np.array([[(100, 70), (340, 90)], [(420, 240), (180, 250)]])
MASK = (
    compute_radial_distance(ENDPOINTS[0, 0], BACKGROUND.shape) < 28
)  # slightly smaller than the object, like a real mask
CURVE = [[0.25, 0], [0.5, 0.8], [0.75, 0.3]]  # stationary, then fast, then in reverse
DISTANCES = np.array([[0, 0], [0, 0.25], [0.8, 0.5], [0.3, 0.75], [1, 1]])


def compute_positions(distances):
    return ENDPOINTS[:, 0] + np.array(distances)[:, None] * (ENDPOINTS[:, 1] - ENDPOINTS[:, 0])


def render_scene(distances):
    first, second = compute_positions(distances)
    return paste_disc(paste_disc(BACKGROUND, first, TEXTURES[0]), second, TEXTURES[1])


START, END = render_scene([0, 0]), render_scene([1, 1])


def assert_retimed(frames):
    np.testing.assert_array_equal(frames[[0, -1]], [START, END])
    for frame, distances in zip(frames, DISTANCES, strict=True):
        assert (
            np.linalg.norm(
                [locate_template(frame, texture) for texture in TEXTURES] - compute_positions(distances), axis=1
            ).max()
            <= 2
        )
        background_mask = (
            np.min(
                [compute_radial_distance(position, frame.shape) for position in compute_positions(distances)], axis=0
            )
            > 36
        )
        assert (compute_pixel_error(frame, BACKGROUND)[background_mask] > 24).sum() < 60  # no ghosting


def test_region_retimes_one_of_two_objects():
    assert_retimed(framer.load("flow").interpolate(START, END, 5, regions=[{"mask": MASK, "curve": CURVE}]))


def test_save_tracks_embeds_mask_file(tmp_path):
    for name, image in {"a": START, "b": END, "mask": MASK}.items():
        Image.fromarray(image).save(tmp_path / f"{name}.png")
    (tmp_path / "drags.json").write_text(json.dumps({"regions": [{"mask": "mask.png", "curve": CURVE}]}))
    command = f"interpolate {tmp_path}/a.png {tmp_path}/b.png --model flow --frames 5 -o {tmp_path}/out --drags"
    assert main([*command.split(), f"{tmp_path}/drags.json", "--save-tracks", f"{tmp_path}/saved.json"]) == 0
    (tmp_path / "mask.png").unlink()
    assert main([*command.split(), f"{tmp_path}/saved.json"]) == 0
    assert_retimed(np.stack([Image.open(file) for file in sorted((tmp_path / "out").glob("*.png"))]))


def test_point_prompts_are_rescaled_for_sam_and_best_mask_is_used(monkeypatch):
    def mock_sam(image_embeddings, input_points, input_labels):
        assert input_labels.tolist() == [[[1, 0]]]
        x, y = (input_points[0, 0, 0] + 0.5) / 4 - 0.5
        rows, columns = torch.meshgrid(torch.arange(256), torch.arange(256), indexing="ij")
        disc = 30 - torch.hypot((columns - x) * 2, (rows - y) * 1.25)
        masks = torch.stack([-disc, disc, -disc])[None, None]
        return SimpleNamespace(pred_masks=masks, iou_scores=torch.tensor([[[0.1, 0.9, 0.2]]]))

    mock_sam.device, mock_sam.get_image_embeddings = "cpu", lambda pixels: pixels.view(1, 3, 1024, 1024)
    monkeypatch.setattr(segmentation, "load_sam", lambda _: mock_sam)
    regions = [{"points": ENDPOINTS[0, :1], "exclude": [(5, 5)], "curve": CURVE}]
    assert_retimed(framer.load("flow").interpolate(START, END, 5, regions=regions))


def test_drag_in_region_follows_region_timing():
    arc = [ENDPOINTS[0, 0], (220, 140), ENDPOINTS[0, 1]]
    frames = framer.load("flow").interpolate(START, END, 5, [arc], regions=[{"mask": MASK, "curve": "0.25:0.5"}])
    assert np.abs(locate_template(frames[1], TEXTURES[0]) - arc[1]).max() <= 2


def test_ease_applies_to_all_objects():
    middle = framer.load("flow").interpolate(START, END, 3, ease="in")[1]
    assert (
        np.abs([locate_template(middle, texture) for texture in TEXTURES] - compute_positions([0.25, 0.25])).max() <= 1
    )


def test_diffusion_model_receives_retimed_tracks(pipeline, monkeypatch):
    received = []

    def mock_sample_clip(self, request, options):
        received.extend(request.tracks.swapaxes(0, 1))
        return SampledClip(np.stack([START] * request.frame_count) / 255)

    monkeypatch.setattr(SvdModel, "sample_clip", mock_sample_clip)
    make_diffusion_interpolator(pipeline).interpolate(START, END, 5, regions=[{"mask": MASK, "curve": CURVE}])
    for object_index in (0, 1):
        object_trajectories = [
            trajectory for trajectory in received if np.linalg.norm(trajectory[0] - ENDPOINTS[object_index, 0]) < 30
        ]
        assert object_trajectories
        for trajectory in object_trajectories:
            np.testing.assert_allclose(
                trajectory - trajectory[0],
                np.outer(DISTANCES[:, object_index], np.diff(ENDPOINTS[object_index].T)),
                atol=2,
            )


@pytest.mark.parametrize(
    ("region", "message"),
    [
        ({"mask": MASK}, 'expected "curve"'),
        ({"curve": "in", "points": []}, 'expected a "mask" or a non-empty list of "points"'),
        ({"curve": "in", "points": [[600, 1]]}, "inside the 512x320 image"),
        ({"curve": "in", "mask": "missing.png"}, "cannot read missing.png"),
        ({"curve": "in", "mask": "data:image/png;base64,AAAA"}, "not an image"),
        ({"curve": "in", "mask": 7}, "not int"),
        ({"curve": "in", "mask": MASK[:100]}, "512x100, but the image is 512x320"),
        ({"curve": "in", "mask": MASK & False}, "empty"),
    ],
)
def test_invalid_regions_are_rejected(region, message):
    with pytest.raises(framer.FramerError, match=f"region 1: .*{message}"):
        framer.load("flow").interpolate(START, END, 3, regions=[region])


@pytest.mark.parametrize("model", ["flow", "draft"])
@pytest.mark.parametrize("distance", [0, 0.02])
def test_waiting_object_stays_in_front_of_panning_background(model, distance):
    panorama = make_texture(400, 200, seed=3, blob_size=9)
    sprite = make_texture(61, 61, seed=1, blob_size=20)
    start, end = (paste_disc(panorama[:, x : x + 320], (160, 100), sprite) for x in (0, 60))  # the camera tracks it
    mask = compute_radial_distance((160, 100), start.shape) < 30
    frame = framer.load(model).interpolate(start, end, 3, regions=[{"mask": mask, "curve": [[0.5, distance]]}])[1]
    error = compute_pixel_error(frame, start)[mask]
    assert (error > 40).mean() <= 0.02
    assert distance > 0 or error.max() == 0
