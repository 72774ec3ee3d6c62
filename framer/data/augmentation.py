"""Data augmentation for batches of `TripletDataset`, on the training device."""

import numpy as np
import torch
from torch import Tensor

from framer.data.clip_dataset import Batch


def augment_batch(batch: Batch, rng: np.random.Generator, allow_time_reversal: bool) -> Batch:
    """Apply time reversal, flips and transposition to the whole batch, and photometric changes to each sample.

    Args:
        batch: Stacked samples of `TripletDataset`.
        rng: The random generator.
        allow_time_reversal: False if the distance maps are on the start keyframe's grid, which reversal invalidates.

    Returns:
        The same keys, in float32. "frames" has values from 0 to 255.
    """
    frames = batch["frames"].float()
    distances = batch["distances"].float()
    initial_flow = batch["initial_flow"].float()
    flows = batch["flows"].float()

    if allow_time_reversal and rng.integers(2):
        frames = torch.cat([frames[:, :2].flip(1), frames[:, 2:]], dim=1)
        distances = 1 - distances
        initial_flow = torch.cat([-initial_flow[:, :2], initial_flow[:, 2:]], dim=1)  # the offset is unchanged
        flows = flows.roll(2, dims=1)

    for component in (0, 1):  # a horizontal flip negates the x components, a vertical flip the y components
        if rng.integers(2):
            frames, distances, initial_flow, flows = (
                tensor.flip(-1 - component) for tensor in (frames, distances, initial_flow, flows)
            )
            initial_flow[:, component::2] *= -1
            flows[:, component::2] *= -1

    if rng.integers(2):
        frames, distances = frames.mT, distances.mT
        initial_flow, flows = _transpose_flows(initial_flow), _transpose_flows(flows)

    frames = _augment_photometric(frames, distances, rng)
    return {"frames": frames, "distances": distances, "initial_flow": initial_flow, "flows": flows}


def _transpose_flows(flows: Tensor) -> Tensor:
    """Transpose two stacked flows [B, 4, H, W], and swap the x and y components of each."""
    return flows.mT.unflatten(1, (2, 2)).flip(2).flatten(1, 2)


def _augment_photometric(frames: Tensor, distances: Tensor, rng: np.random.Generator) -> Tensor:
    """Permute the color channels of `frames` [B, F, 3, H, W], and apply random gains and luminance noise."""
    batch_size = len(frames)
    log_exposure_std = rng.choice([0, 0, 0, 0.03, 0.15], (batch_size, 1, 1))
    exposure = np.exp(rng.normal(0, log_exposure_std, (batch_size, 2, 1)))
    brightness = rng.uniform(0.6, 1.15, (batch_size, 1, 1))
    white_balance = rng.uniform(0.9, 1.1, (batch_size, 1, 3))
    keyframe_gains = frames.new_tensor(exposure * brightness * white_balance)
    mean_distances = distances.mean((2, 3))[..., None]
    intermediate_gains = torch.lerp(keyframe_gains[:, :1], keyframe_gains[:, 1:], mean_distances)
    gains = torch.cat([keyframe_gains, intermediate_gains], dim=1)
    frames = frames[:, :, rng.permutation(3).tolist()] * gains[..., None, None]

    generator = torch.Generator(frames.device).manual_seed(int(rng.integers(2**62)))
    noise = torch.randn(frames[:, :, :1].shape, generator=generator, device=frames.device)
    noise_std = frames.new_tensor(rng.choice([0, 0, 0, 1, 2.5], (batch_size, 1, 1, 1, 1)))
    frames += noise * noise_std
    return frames.clamp(0, 255).contiguous()
