"""On a GPU, each keyframe is uploaded once and each frame is downloaded once.

The tensors are fake: they have a shape and the device "cuda", but no values. Mixing devices raises an error.
"""

import warnings
from functools import partial

import numpy as np
import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.overrides import TorchFunctionMode

from framer.flow.baselines import BASELINE_NETWORKS
from framer.flow.baselines.prewarped import PrewarpedBackbone
from framer.flow.motion_estimator import MotionEstimator
from framer.flow.network import InterpolationNet
from framer.interpolators.flow import BackboneModel
from framer.interpolators.interface import ContextFrame, KeyframeInterval
from framer.ops import filters
from tests.scenes import make_texture

CUDA = torch.device("cuda", 0)
WIDTH, HEIGHT = 160, 96
MAX_SMALL_TRANSFER = 64  # values: filter kernels and scalars


class TransferCounter(TorchFunctionMode):
    """Records the shapes of large transfers, and answers for the missing values so that every branch runs."""

    def __init__(self):
        super().__init__()
        self.uploads, self.downloads = [], []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.Tensor.__bool__:
            return True  # the outputs are finite, the camera moves, and there is an overlay
        if function is torch.Tensor.numpy:
            return np.zeros(args[0].shape, np.uint8)
        result = function(*args, **(kwargs or {}))
        source = args[0] if args else None
        is_transfer = torch.is_tensor(source) and torch.is_tensor(result) and source.device != result.device
        if is_transfer and result.numel() > MAX_SMALL_TRANSFER:
            (self.uploads if result.is_cuda else self.downloads).append(tuple(result.shape))
        return result


@pytest.mark.parametrize(
    ("backbone_name", "downloads_frames"), [("flow", True), pytest.param("rife-4.26", False, marks=pytest.mark.slow)]
)
def test_video_interval_transfers_only_keyframes_and_frames(backbone_name, downloads_frames, monkeypatch):
    monkeypatch.setattr(FakeTensor, "tolist", lambda values: [1, 1, 0, 0, 1, 0.3, 0.7])  # a `MotionSummary`
    monkeypatch.setattr(filters, "_make_kernel", filters._make_kernel.__wrapped__)  # fake kernels must not be cached
    panorama = make_texture(WIDTH + 12, HEIGHT, blob_size=9)
    keyframes = [partial(np.asarray, panorama[:, x : x + WIDTH].copy()) for x in (0, 4, 8)]
    intervals = [
        KeyframeInterval(*keyframes[:2], in_video=True, after=ContextFrame(keyframes[2])),
        KeyframeInterval(*keyframes[1:], in_video=True, before=ContextFrame(keyframes[0])),
    ]
    is_own = backbone_name == "flow"
    backbone = InterpolationNet() if is_own else PrewarpedBackbone(BASELINE_NETWORKS[backbone_name](width=0.125))
    model = BackboneModel(backbone.eval(), torch.float32, MotionEstimator()).with_options(flow_scale=0.5)
    with FakeTensorMode(allow_non_fake_inputs=True), warnings.catch_warnings(action="ignore"):
        for module in (*backbone.modules(), *model.motion_estimator.modules()):
            for tensors in (module._parameters, module._buffers):  # `Module.to` cannot make fake tensors
                tensors.update(
                    {name: torch.empty(t.shape, device=CUDA) for name, t in tensors.items() if t is not None}
                )
        model.device = CUDA
        model = model if downloads_frames else model.with_device_output()
        with TransferCounter() as counter:
            frames = [model.prepare_interval(interval).render_frame(0.25) for interval in intervals]

    assert counter.uploads == [(HEIGHT, WIDTH, 3)] * len(keyframes)
    assert counter.downloads == [(HEIGHT, WIDTH, 3)] * (len(frames) if downloads_frames else 0)
    assert all(frame.shape == (HEIGHT, WIDTH, 3) for frame in frames)
