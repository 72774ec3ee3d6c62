"""Wan VACE, whose context branch takes a video of keyframes and control images, and a mask that tells them apart."""

from typing import Any

import numpy as np
import torch
from diffusers import WanVACEPipeline
from PIL import Image
from torch import Tensor
from torch.nn import functional

from framer.diffusion.base_model import ClipRequest
from framer.diffusion.flow_matching import to_video
from framer.diffusion.heatmap import draw_heatmap
from framer.diffusion.video_checkpoint import is_trajectory_lora
from framer.diffusion.video_settings import VideoOptions
from framer.diffusion.wan.common import WanModel

EMPTY_FRAME_VALUE = 128  # VACE's convention for a frame without a control image
MIN_HEATMAP_SIDE = 128  # smaller heatmaps are drawn at this size and shrunk, or one Gaussian would cover the frame


class WanVace(WanModel):
    pipeline_class = WanVACEPipeline
    supports_middle_keyframes = True
    supports_control_video = True

    def has_trajectory_control(self, options: VideoOptions) -> bool:
        if options.control is not None:  # it takes the heatmaps' place
            return False
        return self.follows_heatmaps or (options.lora is not None and is_trajectory_lora(options.lora))

    @staticmethod
    def make_conditioning(request: ClipRequest, options: VideoOptions) -> dict[str, Any]:
        video, mask = (list(map(Image.fromarray, frames)) for frames in _make_video_and_mask(request))
        return {"video": video, "mask": mask, "conditioning_scale": float(options.control_scale or 1)}

    def encode_training_clip(self, frames: np.ndarray, request: ClipRequest) -> tuple[Tensor, Tensor]:
        """Encode the ground truth `frames`, uint8 [T, H, W, 3], and the conditions of `request`, in one batch.

        Returns:
            The latents [C, t, h, w], and the input [C', t, h, w] of the context branch as the pipeline computes it.
        """
        condition_frames, mask_frames = _make_video_and_mask(request)
        video = to_video(condition_frames)
        mask = torch.from_numpy(mask_frames)[None, None] / 255
        videos = torch.cat([to_video(frames), video * (1 - mask), video * mask])
        latents, keyframe_latents, control_latents = self.encode_video(videos.to(self.device))
        (mask_latents,) = self.pipeline.prepare_masks(mask.to(self.device), [[]])
        return latents, torch.cat([keyframe_latents, control_latents, mask_latents])


def _make_video_and_mask(request: ClipRequest) -> tuple[np.ndarray, np.ndarray]:
    """Return uint8 [T, H, W, 3] and [T, H, W]. The mask is 0 on the keyframes, and 255 on the frames to generate."""
    width, height = request.size
    video = np.full((request.frame_count, height, width, 3), EMPTY_FRAME_VALUE, np.uint8)
    if request.control_frames is not None:
        video[:] = request.control_frames
    elif request.tracks is not None:
        video[:] = _draw_heatmaps(request.tracks, width, height)[..., None]
    mask = np.full(video.shape[:3], 255, np.uint8)
    for index, keyframe in request.keyframes.items():
        video[index] = keyframe
        mask[index] = 0
    return video, mask


def _draw_heatmaps(tracks: np.ndarray, width: int, height: int) -> np.ndarray:
    """Return uint8 [T, H, W] for `tracks` [T, N, 2]."""
    zoom = max(1, MIN_HEATMAP_SIDE // min(width, height))
    heatmaps = draw_heatmap((torch.from_numpy(tracks) + 0.5) * zoom - 0.5, height * zoom, width * zoom)
    return functional.avg_pool2d(heatmaps, zoom).round().byte().numpy()
