"""The tensor stages between the motion estimator and the backbone, on scenes with known motion."""

import cv2
import numpy as np
import pytest
import torch

import framer
from framer.flow.motion.camera import fit_camera_flow
from framer.flow.motion.field import Bounds, MotionField
from framer.flow.motion.refinement import refine_subpixel
from framer.flow.motion.splatting import splat_motion
from framer.interpolators import flow as flow_module
from framer.ops.arrays import homography_to_flow
from framer.ops.tensors import resize_flows, to_tensor
from tests.scenes import compute_pixel_error, load_photograph, make_texture

SIZE = (256, 160)
TEXTURE = cv2.GaussianBlur(make_texture(*SIZE, blob_size=6), (0, 0), 1).mean(2, dtype=np.float32) / 255


def make_affine_pair(rng, stride):
    """Return two stacked gray images, and their true flows at 1 / `stride` of their size."""
    affine = cv2.getRotationMatrix2D((128, 80), rng.uniform(-2, 2), rng.uniform(0.98, 1.02))
    affine[:, 2] += rng.uniform(-6, 6, 2)
    homography = np.vstack([affine, (0, 0, 1)])
    end = cv2.warpAffine(TEXTURE, affine, SIZE, flags=cv2.INTER_LANCZOS4, borderMode=cv2.BORDER_REFLECT)
    flows = torch.cat(
        [to_tensor(homography_to_flow(h, TEXTURE.shape)) for h in (homography, np.linalg.inv(homography))]
    )
    return torch.cat([to_tensor(TEXTURE), to_tensor(end)]), resize_flows(flows, (SIZE[1] // stride, SIZE[0] // stride))


@pytest.mark.parametrize("seed", range(5))
def test_camera_fit_removes_bias_and_ignores_outliers(seed):
    gray, expected = make_affine_pair(np.random.default_rng(seed), stride=4)
    flow = expected + 0.15
    flow[:, :, 10:30, 10:40] += 4  # a quarter of the frame
    camera_flow = fit_camera_flow(flow, torch.ones_like(flow[:, :1]), gray)
    assert 4 * (camera_flow - expected).abs().mean() < 0.05  # in pixels of the images; the bias is 0.6


@pytest.mark.parametrize("seed", range(3))
def test_subpixel_refinement_removes_bias(seed):
    gray, expected = make_affine_pair(np.random.default_rng(seed), stride=2)
    error = refine_subpixel(expected + 0.3, gray) - expected
    assert error[:, :, 10:-10, 10:-10].abs().mean() < 0.05


@pytest.mark.parametrize("seed", range(5))
def test_window_covers_bounds(seed):
    rng = np.random.default_rng(seed)
    height, width = rng.integers(20, 400, 2)
    (top, bottom), (left, right) = np.sort(rng.uniform(0, 1, (2, 2)))
    mask = torch.zeros(1, 1, height, width)
    mask[:, :, int(top * height) : int(bottom * height) + 1, int(left * width) : int(right * width) + 1] = 1
    assert Bounds(top, bottom, left, right).to_window((height, width)).crop(mask).sum() == mask.sum()


def test_backbone_runs_only_around_moving_object(monkeypatch):
    background = load_photograph(640, 360)
    frames = [background.copy() for _ in range(3)]
    for step, frame in enumerate(frames):
        frame[200:260, 400 + 6 * step : 460 + 6 * step] = make_texture(60, 60, blob_size=6)
    model = framer.load("flow", device="cpu", dtype="float32")
    encode_pair, input_sizes = model.model.backbone.encode_pair, []

    def record_input_size(start, end):
        input_sizes.append(start.shape[2:].numel())
        return encode_pair(start, end)

    monkeypatch.setattr(model.model.backbone, "encode_pair", record_input_size)
    error = compute_pixel_error(model.interpolate(frames[0], frames[2], 3)[1], frames[1])
    assert input_sizes[0] < 640 * 360 / 4
    assert error[204:256, 410:462].mean() < 3
    assert error[:, :320].max() <= 1


def test_splatting_moves_foreground_over_background_along_offset():
    flow, depth_logit, offset = torch.zeros(2, 2, 20, 40), torch.full((2, 1, 20, 40), -3.0), torch.zeros(2, 2, 20, 40)
    for index, (left, displacement) in enumerate([(4, 24), (28, -24)]):
        square = np.s_[4:8, left : left + 4]
        flow[index, 0][square], depth_logit[index, 0][square], offset[index, 1][square] = displacement, 6, 10
    ones = torch.ones_like(depth_logit)
    motion = splat_motion(MotionField(flow, 0 * flow, ones, depth_logit, ones, 0 * ones), 0.25 * ones, offset)
    torch.testing.assert_close(motion.hypotheses[0, :, 15, 11], torch.tensor([-6.0, -10, 18, -10]), atol=0.01, rtol=0)
    start_weight = motion.blend.weights[0, 0]
    assert start_weight[5, 5] < 0.01  # only the end shows the background behind the square's first position
    assert start_weight[5, 29] > 0.99
    assert start_weight[5, 18] == pytest.approx(0.75, abs=0.01)


def test_smooth_video_needs_no_classical_estimate(monkeypatch):
    monkeypatch.setattr(flow_module, "PairAnalysis", None)
    panorama = make_texture(300, 160, blob_size=9)
    expected = [panorama[:, x : x + 256] for x in range(0, 25, 4)]
    frames = list(framer.load("flow").stream(expected[::2], 2))
    assert max(compute_pixel_error(frames[index], expected[index]).mean() for index in (1, 3, 5)) < 1


@pytest.mark.parametrize("flow_scale", [0.3, 1])
def test_flow_scale_sets_processing_resolution(flow_scale, monkeypatch):
    model = framer.load("flow", flow_scale=flow_scale)
    make_renderer, shapes = flow_module.BackboneModel.make_renderer, []

    def record_shape(self, pair):
        shapes.append(pair.keyframes[0].resized.shape)
        return make_renderer(self, pair)

    monkeypatch.setattr(flow_module.BackboneModel, "make_renderer", record_shape)
    panorama = load_photograph(420, 200)
    frame = model.interpolate(panorama[:, :400], panorama[:, 8:408], 3)[1]
    assert shapes == [(1, 3, 200 * flow_scale, 400 * flow_scale)]
    assert compute_pixel_error(frame, panorama[:, 4:404]).mean() < 1
