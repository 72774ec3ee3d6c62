"""FILM predicts colors, which Framer expresses as a blend of the keyframes."""

import pytest
import torch

from framer.flow.baselines.film import Film, _decompose_frame
from framer.flow.baselines.prewarped import PrewarpedBackbone
from framer.flow.compositing import composite_frame
from framer.flow.distance import Reference


def test_decomposed_mask_follows_the_keyframe_that_the_decoder_chose():
    start, end = torch.rand(2, 1, 3, 16, 32, generator=torch.Generator().manual_seed(0))
    frame = torch.cat([start[..., :16], end[..., 16:]], dim=3)
    start_weight = _decompose_frame(frame, (start, end), torch.zeros(1, 4, 16, 32)).mask_logit.sigmoid()
    assert start_weight[..., :14].min() > 0.99
    assert start_weight[..., 18:].max() < 0.01


@pytest.mark.parametrize("time", [0.1, 0.5, 0.75])
def test_aligned_fade_follows_the_time(time):
    network = Film(width=0.125)
    for weight in network.parameters():
        weight.data.zero_()
    network.output_conv.bias.data.fill_(0.4)  # the ideal midpoint of the fade below
    start, end = torch.full((1, 3, 64, 64), 0.2), torch.full((1, 3, 64, 64), 0.6)
    distance = torch.full_like(start[:, :1], time)
    backbone = PrewarpedBackbone(network).eval()
    blend = backbone(start, end, distance, Reference(start, 0 * distance), torch.zeros(1, 4, 64, 64))[-1]
    torch.testing.assert_close(composite_frame((start, end), blend), torch.lerp(start, end, time), atol=1e-4, rtol=0)
