"""`PrewarpedBackbone` gives a baseline any image size, an initial flow, transparency and 16-bit depth."""

import cv2
import numpy as np
import pytest
import torch

import framer
from framer.control.controls import MotionControl, Region
from framer.control.timing import parse_curve
from framer.evaluation.methods import interpolate_with_ground_truth_distances
from framer.flow.baselines import BASELINE_NETWORKS
from framer.flow.baselines.base import BaselineNetwork, FlowPrediction
from framer.flow.baselines.layers import downscale_bilinear, warp_and_downscale
from framer.flow.baselines.prewarped import PrewarpedBackbone
from framer.flow.compositing import composite_frame
from framer.flow.distance import Reference, compute_ground_truth_distance
from framer.flow.loading import create_backbone
from framer.interpolators.flow import BackboneModel
from framer.interpolators.interface import KeyframeInterval
from framer.interpolators.unaligned import prepare_unaligned_interval
from framer.ops.tensors import to_tensor, warp_pair
from tests.scenes import compute_pixel_error, make_texture

PANORAMA = make_texture(240, 70)
INNER_COLUMNS = np.s_[..., 30:-30]


class FakePanNetwork(BaselineNetwork):
    """Estimates a pan of up to 8 pixels to the left, and no other motion. It records its distance inputs."""

    size_multiple = 16

    def build_layers(self):
        self.unused_weight = torch.nn.Parameter(torch.zeros(1))
        self.calls = []

    def encode_pair(self, start, end):
        return min(range(9), key=lambda shift: (start.roll(-shift, 3) - end)[INNER_COLUMNS].abs().mean())

    def decode_flow(self, pair, distance, reference):
        self.calls.append((distance.mean().item(), reference and reference.distance.mean().item()))
        if self.midpoints_only:
            distance = torch.full_like(distance, 0.5)
        zeros = torch.zeros_like(distance)
        return [FlowPrediction(pair * torch.cat([distance, zeros, distance - 1, zeros], dim=1), zeros)]


class FakeMidpointNetwork(FakePanNetwork):
    midpoints_only = True


def crop_panorama(left, panorama=PANORAMA):
    return np.ascontiguousarray(panorama[:, left : left + 150])


def make_unaligned_renderer(network, motion_control=None, iterations=None, panorama=PANORAMA):
    """Return a function from time to frame, for a pan of 8 pixels."""
    interval = KeyframeInterval(
        lambda: crop_panorama(0, panorama),
        lambda: crop_panorama(8, panorama),
        motion_control=motion_control or MotionControl(),
    )
    backbone = PrewarpedBackbone(network).eval()
    return prepare_unaligned_interval(backbone, interval, torch.float32, iterations).render_frame


@pytest.mark.parametrize("scale", [1, 2, 4, 8, 16])
def test_warp_and_downscale_matches_separate_steps(scale):
    generator = torch.Generator().manual_seed(scale)
    images = torch.rand(2, 2, 3, 32, 48, generator=generator)
    flows = 9 * torch.randn(2, 4, 32, 48, generator=generator)
    expected = [downscale_bilinear(image, scale) for image in warp_pair(images, flows)]
    torch.testing.assert_close(warp_and_downscale(images, flows, scale), expected)


@pytest.mark.parametrize("network_class", [FakePanNetwork, FakeMidpointNetwork])
def test_initial_flow_extends_motion_range(network_class):
    start, end, expected = (to_tensor(crop_panorama(left)) / 255 for left in (0, 40, 10))
    distance = torch.full_like(start[:, :1], 0.25)
    initial_flow = torch.tensor([9.0, 0, -27, 0])[None, :, None, None].expand(1, 4, 70, 150)  # 36 of the 40 pixels
    backbone = PrewarpedBackbone(network_class()).eval()
    blend = backbone(start, end, distance, Reference(start, 0 * distance), initial_flow)[-1]
    torch.testing.assert_close(composite_frame((start, end), blend), expected, atol=1e-3, rtol=0)  # borders included


@pytest.mark.parametrize("name", BASELINE_NETWORKS)
@pytest.mark.parametrize("size", [(1, 1), (45, 19)])
def test_baseline_supports_any_size_and_half_precision(name, size):
    torch.manual_seed(0)
    backbone = create_backbone(name, 2 if BASELINE_NETWORKS[name].supports_reference else 1, width=0.125).eval()
    interval = KeyframeInterval(lambda: make_texture(*size), lambda: make_texture(*size, seed=1))
    float32_frame = prepare_unaligned_interval(backbone, interval, torch.float32).render_frame(0.5)
    bfloat16_frame = prepare_unaligned_interval(backbone, interval, torch.bfloat16).render_frame(0.5)
    assert float32_frame.shape == (size[1], size[0], 3)
    assert float32_frame.any()
    assert compute_pixel_error(float32_frame, bfloat16_frame).mean() < 2


def test_unaligned_mode_preserves_alpha_and_bit_depth():
    rgb16 = PANORAMA.astype(np.uint16) * 256 + make_texture(240, 70, seed=1)
    rgba16 = np.dstack([rgb16, np.full((70, 240), 65535, np.uint16)])
    rgba16[20:40, 70:90] = 0
    frame = make_unaligned_renderer(FakePanNetwork(), panorama=rgba16)(0.25)
    np.testing.assert_array_equal(frame[:, 30:-30], crop_panorama(2, rgba16)[:, 30:-30])


def test_unaligned_mode_preserves_premultiplied_emission():
    emission = np.full((20, 70, 4), (9000, 5000, 300, 0), np.uint16)
    interval = KeyframeInterval(lambda: emission, lambda: emission, is_premultiplied=True)
    renderer = prepare_unaligned_interval(PrewarpedBackbone(FakePanNetwork()).eval(), interval, torch.float32)
    np.testing.assert_array_equal(renderer.render_frame(0.5), emission)


def test_unaligned_mode_applies_regions_and_rejects_unsupported_controls():
    upper_mask = np.zeros((70, 150), bool)
    upper_mask[:35] = True
    motion_control = MotionControl(regions=[Region(parse_curve([[0.5, 0.25]]), upper_mask, None, None)])
    frame = make_unaligned_renderer(FakePanNetwork(), motion_control)(0.5)
    expected = np.vstack([crop_panorama(2)[:35], crop_panorama(4)[35:]])
    np.testing.assert_array_equal(frame[:, 30:-30], expected[:, 30:-30])
    with pytest.raises(framer.FramerError, match="regions"):
        make_unaligned_renderer(FakeMidpointNetwork(), motion_control)
    with pytest.raises(framer.FramerError, match="drags"):
        make_unaligned_renderer(FakePanNetwork(), MotionControl([np.zeros((2, 2))]))


@pytest.mark.parametrize(
    ("uses_reference", "iterations", "expected_calls"),
    [
        (False, 3, [(0.75, None)]),
        (True, None, [(0.375, 0), (0.75, 0.375)]),
        (True, 3, [(0.25, 0), (0.5, 0.25), (0.75, 0.5)]),
    ],
)
def test_iterations_apply_only_to_reference_networks(uses_reference, iterations, expected_calls):
    network = FakePanNetwork(uses_reference)
    make_unaligned_renderer(network, iterations=iterations)(0.75)
    assert network.calls == expected_calls


def test_bisection_reuses_cached_midpoints():
    network = FakeMidpointNetwork()
    render_frame = make_unaligned_renderer(network)
    for step in range(1, 8):
        np.testing.assert_array_equal(render_frame(step / 8)[:, 30:-30], crop_panorama(step)[:, 30:-30])
    assert len(network.calls) == 7


def test_ground_truth_distances_reproduce_nonuniform_motion():
    panorama = make_texture(240, 70, blob_size=20)
    clip = np.stack([crop_panorama(left, panorama) for left in (0, 6, 8)])
    distance = compute_ground_truth_distance(clip[0], clip[2], clip[1], 0.5)
    assert np.abs(distance[INNER_COLUMNS] - 0.75).max() < 0.05  # 0.4 pixels

    model = BackboneModel(PrewarpedBackbone(FakePanNetwork()).eval(), torch.float32)
    frames = interpolate_with_ground_truth_distances(model, clip)
    assert cv2.PSNR(frames[1, :, 30:-30], clip[1, :, 30:-30]) > 35

    midpoint_model = BackboneModel(PrewarpedBackbone(FakeMidpointNetwork()), torch.float32)
    with pytest.raises(framer.FramerError, match="distance map"):
        interpolate_with_ground_truth_distances(midpoint_model, clip)
