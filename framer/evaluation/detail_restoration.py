"""Measures detail restoration (`framer.flow.detail`) without Framer's released weights.

Generated frames are simulated: ground-truth frames are downscaled, then encoded and decoded by an image VAE that has
SVD's latent shape.
"""

from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch
from diffusers import AutoencoderKL

from framer.diffusion.svd.conditioning import normalize_frames
from framer.evaluation.datasets import BenchmarkDataset, Clip
from framer.evaluation.markdown import format_table_header, format_table_row
from framer.evaluation.methods import MethodOutput
from framer.evaluation.metrics import METRICS, Scorer, load_scorer
from framer.evaluation.protocol import Protocol
from framer.flow.detail import DetailRestorer
from framer.media.resizing import Size, get_size, resize_image
from framer.perception.vgg import VGG
from framer.utils.devices import resolve_training_dtype

VAE_REPOSITORY = "stabilityai/sd-vae-ft-mse"
VAE_STRIDE = 8
COLUMNS = ("scale", "PSNR, Lanczos", "PSNR, restored", "minimum gain per clip", "LPIPS, Lanczos", "LPIPS, restored")


def measure_detail_restoration(root: Path, device: torch.device) -> Iterator[str]:
    """Yield the lines of a Markdown table, for the first 9 frames of each sequence of the DAVIS dataset in `root`."""
    dtype = resolve_training_dtype(device)
    vae = AutoencoderKL.from_pretrained(VAE_REPOSITORY, torch_dtype=dtype, use_safetensors=True).to(device)
    lpips_scorer = load_scorer(METRICS["lpips"], VGG.resolve_path(None), device)
    dataset = BenchmarkDataset(Protocol(layout="davis"), root)
    first_clips = [next(clips) for _, clips in groupby(dataset, lambda clip: clip.sequence)]
    yield format_table_header(COLUMNS)
    for scale in (2, 4):
        scores = np.array([_score_clip(clip, scale, vae, lpips_scorer) for clip in first_clips])
        (lanczos_psnr, lanczos_lpips), (restored_psnr, restored_lpips) = scores.mean(0)
        psnr_gains = scores[:, 1, 0] - scores[:, 0, 0]
        psnr_cells = f"{lanczos_psnr:.2f}", f"{restored_psnr:.2f}", f"{psnr_gains.min():+.2f}"
        yield format_table_row([f"{scale}x", *psnr_cells, f"{lanczos_lpips:.3f}", f"{restored_lpips:.3f}"])


def _score_clip(clip: Clip, scale: int, vae: Any, lpips_scorer: Scorer) -> list[tuple[float, float]]:
    """Return (mean PSNR, LPIPS of the middle frame) for Lanczos upscaling, then for detail restoration."""
    ground_truth = clip.load_frames()
    width, height = get_size(ground_truth[0])
    generated_size = width // scale, height // scale
    generated_frames = [_reconstruct_with_vae(vae, frame, generated_size) for frame in ground_truth[1:-1]]
    restorer = DetailRestorer(ground_truth[0], ground_truth[-1], generated_size)
    upscaled_frames = [resize_image(frame, (width, height)) for frame in generated_frames]
    restored_frames = list(map(restorer.restore_frame, generated_frames, np.arange(1, 8) / 8))

    scores = []
    for frames in (upscaled_frames, restored_frames):
        psnr = np.mean(list(map(cv2.PSNR, ground_truth[1:-1], frames)))
        # A scorer skips a clip's first and last frame, so it receives the middle frame with both neighbors.
        (lpips,) = lpips_scorer(clip, ground_truth[3:6], MethodOutput(np.stack(frames[2:5])))
        scores.append((float(psnr), float(lpips)))
    return scores


@torch.no_grad()
def _reconstruct_with_vae(vae: Any, frame: np.ndarray, size: Size) -> np.ndarray:
    """Downscale a uint8 frame to `size`, then encode and decode it."""
    width, height = size
    downscaled = resize_image(frame, size)
    padded = cv2.copyMakeBorder(downscaled, 0, -height % VAE_STRIDE, 0, -width % VAE_STRIDE, cv2.BORDER_REPLICATE)
    pixels = normalize_frames(torch.from_numpy(padded)[None]).to(vae.device, vae.dtype)
    decoded = vae(pixels).sample[0, :, :height, :width]
    image = ((decoded.float() + 1) * 127.5).round().clamp(0, 255).byte()
    return image.permute(1, 2, 0).contiguous().cpu().numpy()
