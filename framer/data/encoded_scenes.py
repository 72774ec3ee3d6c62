"""A fixed set of disc scenes whose latents are cached. Encoding a scene takes longer than a tiny UNet's step on it."""

import threading
from functools import cache

import numpy as np
import torch

from framer.data.clip_dataset import Sample, SceneDataset, add_tracks_and_seed
from framer.data.config import DatasetConfig
from framer.data.encoding import Encoders, compute_encoder_fingerprint, resolve_training_base
from framer.utils.devices import resolve_training_dtype


class EncodedSceneDataset(SceneDataset):
    """Cycles through `data.scene_count` scenes, each of which is encoded on first use."""

    def __init__(self, config: DatasetConfig, device: torch.device) -> None:
        super().__init__(config)
        base = resolve_training_base(config)
        self.device = device
        self._encoder_lock = threading.Lock()  # in float16, encoding upcasts the shared VAE in place
        self.encoders = Encoders.load(base, resolve_training_dtype(device, config.precision), device)
        self.encoder_fingerprint = compute_encoder_fingerprint(base)
        self._get_encoded_scene = cache(self._encode_scene)

    def get_sample(self, index: int, held_out: bool = False) -> Sample:
        """Each epoch draws new tracks and noise, and odd epochs reverse the scenes in time."""
        epoch, scene_index = divmod(index, self.config.data.scene_count)
        sample, tracks = self._get_encoded_scene(scene_index, held_out)
        if epoch % 2:
            sample = sample | {key: sample[key][::-1] for key in ("latents", "ends", "context", *self.extractors)}
            tracks = tracks[::-1]
        rng = np.random.default_rng([self.config.seed, 2 + held_out, index])
        return add_tracks_and_seed(sample, tracks, self.config.data.max_tracks, rng)

    def _encode_scene(self, scene_index: int, held_out: bool) -> tuple[Sample, np.ndarray]:
        scene, rng = self.generate_scene(scene_index, held_out)
        frames = scene.render_frames(self.frame_count)
        generator = torch.Generator().manual_seed(int(rng.integers(2**62)))
        with self._encoder_lock:
            encoded = self.encoders.encode_clips(torch.from_numpy(frames)[None].to(self.device), [generator])
        sample = {key: tensor[0].cpu().numpy() for key, tensor in encoded.items()}
        return sample | self.extract_conditions(frames), scene.compute_tracks(self.frame_count)
