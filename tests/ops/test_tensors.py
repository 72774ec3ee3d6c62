"""The OpenCV and torch implementations must agree, since training uses torch and CPU inference uses OpenCV."""

import numpy as np
import pytest
import torch
from torch.nn import functional

from framer.flow.distance import Reference
from framer.flow.network import InterpolationNet
from framer.ops.tensors import downsample_tensor, resize_row_range, resize_tensor, to_tensor, warp_tensor
from tests.scenes import make_texture


@pytest.mark.parametrize("seed", range(6))
def test_opencv_implementation_matches_torch(seed):
    rng = np.random.default_rng(seed)
    width, height = 4 * rng.integers(2, 20, 2)
    image = to_tensor(make_texture(width, height, seed)) / 255
    flow = to_tensor(rng.normal(0, 5, (height, width, 2)))
    for operation in (
        lambda tensor: warp_tensor(tensor, flow),
        lambda tensor: warp_tensor(tensor, flow, bicubic=True),
        lambda tensor: resize_tensor(tensor, (height + 13, width - 3)),
        lambda tensor: downsample_tensor(tensor, 4),
    ):
        expected = operation(image.clone().requires_grad_())  # A gradient selects the torch implementation.
        torch.testing.assert_close(operation(image), expected, atol=0.02, rtol=0)


@pytest.mark.parametrize("iterations", [1, 2])
def test_network_outputs_remain_on_input_device(iterations):
    network = InterpolationNet(iterations=iterations).to("meta")
    image = torch.empty(1, 3, 37, 50, device="meta")
    distance_map = torch.empty(1, 1, 37, 50, device="meta")
    hypotheses = torch.empty(2, 4, 37, 50, device="meta")
    encoding = network.encode_pair(image, image)
    blend = network.estimate_from_hypotheses(encoding, distance_map, Reference(image, distance_map), hypotheses)
    expected = [("meta", channel_count, 37, 50) for channel_count in (4, 2, 3)]
    assert [(tensor.device.type, *tensor.shape[1:]) for tensor in blend] == expected


def test_resize_row_range_matches_full_resize():
    torch.manual_seed(0)
    for source_height, height in [
        (1, 5),
        (7, 7),
        (9, 4),
        (30, 60),
        (11, 44),
        (20, 60),
        *torch.randint(2, 300, (20, 2)).tolist(),
    ]:
        tensor = torch.rand(1, 2, source_height, 3)
        split_row = height // 3
        upper = resize_row_range(tensor, height, 0, split_row)
        lower = resize_row_range(tensor, height, split_row, height)
        expected = functional.interpolate(tensor, (height, 3), mode="bilinear")
        torch.testing.assert_close(torch.cat([upper, lower], dim=2), expected, atol=1e-4, rtol=0)
