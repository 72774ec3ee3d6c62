"""The built-in network: its accuracy, its response to the distance map, and its weights files."""

import shutil

import cv2
import numpy as np
import pytest
import torch

import framer
from framer.data.shots.random_scenes import generate_scene
from framer.data.shots.scene_objects import render_ground_truth_motion, render_scene
from framer.flow.compositing import composite_frame
from framer.flow.distance import Reference
from framer.flow.network import InterpolationNet
from framer.flow.settings import WEIGHTS_DIRECTORY
from framer.flow.storage import FORMAT_VERSION, save_network
from framer.ops.arrays import warp_array
from framer.ops.tensors import to_array, to_tensor
from tests.scenes import compute_pixel_error, load_photograph, make_texture

PHOTOS = [load_photograph(400, 300), make_texture(400, 300, blob_size=10)]  # neither is in the training data


def make_scene(seed):
    return generate_scene(np.random.default_rng(seed), PHOTOS, 192)


def test_network_improves_on_classical_flow_for_nonrigid_scenes():
    trained, untrained = framer.load("flow"), framer.load("flow")
    untrained.model.backbone = InterpolationNet().eval()  # an untrained network returns its initial flow

    def compute_mean_error(model):
        errors = []
        for seed in range(10):
            start, expected, end = (render_scene(make_scene(seed), time) for time in (0, 0.5, 1))
            errors.append(compute_pixel_error(model.interpolate(start, end, 3)[1], expected).mean())
        return np.mean(errors)

    assert compute_mean_error(trained) < 0.85 * compute_mean_error(untrained)


def test_network_obeys_distance_map_without_initial_flow():
    panorama = make_texture(260, 192, blob_size=9)
    start, end = (to_tensor(panorama[:, left : left + 224]) / 255 for left in (0, 16))
    distance = torch.full((1, 1, 192, 224), 0.25)
    distance[:, :, 96:] = 0.75
    backbone = framer.load("flow", device="cpu").model.backbone
    with torch.no_grad():
        blend = backbone(start, end, distance, Reference(start, 0 * distance))[-1]
    frame = 255 * to_array(composite_frame([start, end], blend))
    assert compute_pixel_error(frame, panorama[:, 4:228])[16:72, 24:-24].mean() < 8  # 90 at the other distance
    assert compute_pixel_error(frame, panorama[:, 12:236])[120:176, 24:-24].mean() < 8


@pytest.mark.parametrize("seed", range(8))
def test_synthetic_scene_flows_are_photometrically_consistent(seed):
    scene = make_scene(seed)
    for scene_object in scene:
        scene_object.distance_offset = 0.1
        scene_object.trajectory_offset = np.array([3.0, -5])
        scene_object.shutter = 0
        scene_object.end_texture = None
    frame = render_scene(scene, 0.4)
    flows = cv2.resize(render_ground_truth_motion(scene, 0.4)[..., :4], (192, 192))
    start_error = compute_pixel_error(warp_array(render_scene(scene, 0), flows[..., :2]), frame)
    end_error = compute_pixel_error(warp_array(render_scene(scene, 1), flows[..., 2:]), frame)
    assert np.median(np.minimum(start_error, end_error)) <= 3


@pytest.mark.parametrize("channels", [3, 4])
def test_flow_model_preserves_16_bit_precision(channels):
    gradient = np.broadcast_to(np.arange(20_000, 20_200, dtype=np.uint16)[:, None], (120, 200, channels)).copy()
    gradient[..., 3:] = 65535
    gradient[:40, :, :3] = 257 * make_texture(200, 40).astype(np.uint16)
    frame = framer.load("flow").interpolate(gradient[:, :180], gradient[:, 8:188], 3, alpha=channels == 4)[1]
    assert np.abs(frame[70:, 20:-20].astype(int) - gradient[70:, 24:164]).max() < 32  # one 8-bit level is 257


def test_version_1_weights_load_as_draft_model(tmp_path):
    shutil.copy(WEIGHTS_DIRECTORY / "draft.safetensors", tmp_path / "flow.safetensors")
    start, end = (render_scene(make_scene(1), time) for time in (0, 1))
    expected = framer.load("draft").interpolate(start, end, 3)
    np.testing.assert_array_equal(framer.load(tmp_path).interpolate(start, end, 3), expected)


def test_newer_format_version_is_rejected(tmp_path):
    save_network(InterpolationNet(), tmp_path / "flow.safetensors", {"version": FORMAT_VERSION + 1})
    with pytest.raises(framer.FramerError, match=f"format version is {FORMAT_VERSION + 1}"):
        framer.load(tmp_path)


@pytest.mark.gpu
def test_gpu_frames_match_cpu():
    start, end = (render_scene(make_scene(2), time) for time in (0, 1))
    frames = [framer.load("flow", device=device).interpolate(start, end, 3)[1] for device in (None, "cpu")]
    assert compute_pixel_error(*frames).mean() < 1
