import math

import pytest
import torch

from framer.diffusion.heatmap import draw_heatmap


def draw_points(*points):
    return draw_heatmap(torch.tensor([points], dtype=torch.float32), 64, 96)[0]


def test_heatmap_is_gaussian_with_std_8_truncated_at_radius_20():
    heatmap = draw_points((40.4, 30.4))
    assert heatmap[30, 40] == 255
    assert heatmap[30, 48] == int(255 * math.exp(-0.5))
    assert heatmap[30, 59] > 0
    assert heatmap[30, 61] == heatmap[45, 55] == 0


def test_heatmap_is_clipped_at_border():
    assert torch.equal(draw_points((3, 2))[:24, :24], draw_points((43, 32))[30:54, 40:64])


def test_heatmap_keeps_both_peaks_of_overlapping_points():
    heatmap = draw_points((40.4, 30.4), (50.4, 30.4))
    assert heatmap[30, 40] == heatmap[30, 50] == heatmap.max() == 255


@pytest.mark.parametrize("point", [(-2, 30), (99, 30), (40, -2), (40, 66), (math.nan, math.nan)])
def test_heatmap_ignores_point_outside_frame(point):
    assert torch.equal(draw_points(point), torch.zeros(64, 96))
