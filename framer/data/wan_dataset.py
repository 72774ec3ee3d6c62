"""Training samples for Wan VACE: the latents of a clip, those of its keyframes and heatmaps, and its caption."""

import threading
from dataclasses import replace
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from diffusers import WanVACEPipeline, WanVACETransformer3DModel
from safetensors import SafetensorError
from safetensors.numpy import load_file, save_file

from framer.data.clip_dataset import ClipDataset, Sample, SceneDataset
from framer.data.config import DatasetConfig
from framer.data.prepared_dataset import ClipId, PreparedClipDataset
from framer.diffusion.base_model import ClipRequest
from framer.diffusion.repository import PIPELINE_INDEX_FILE, ModelRepository
from framer.diffusion.video_checkpoint import load_components, read_model_metadata
from framer.diffusion.wan.vace import WanVace
from framer.utils.devices import resolve_training_dtype
from framer.utils.errors import FramerError
from framer.utils.files import read_json, write_atomically
from framer.utils.fingerprints import compute_file_digest, compute_fingerprint

VARIANTS_PER_CLIP = 4  # draws of the flip, the tracks and the keyframes, which are cached and then repeated
HEATMAP_PROBABILITY = 0.55  # the other samples keep the model usable without drags
MIDDLE_KEYFRAME_PROBABILITY = 0.3
SCRATCH_PROMPT_TOKENS = 8  # for random weights, whose cost the cross-attention to 512 tokens would dominate


class CaptionedClipDataset(PreparedClipDataset):
    """Decoded clips, each with the "caption" of its video."""

    def __init__(self, config: Any) -> None:
        super().__init__(replace(config, data=replace(config.data, cache=False)))  # `prepare --cache` is for SVD
        captions_file = self.directory.captions_file
        self.captions: dict[str, str] = read_json(captions_file) if captions_file.exists() else {}

    def _read_clip(self, clip: ClipId, flip: bool) -> tuple[Sample, np.ndarray]:
        sample, tracks = super()._read_clip(clip, flip)
        return sample | {"caption": np.array(self.captions.get(clip.video_name, ""))}, tracks


class WanClipDataset(ClipDataset):
    """Encodes prepared clips or disc scenes with the frozen encoders, and caches the latents and the text embeddings.

    A sample has "latents" [C, t, h, w], "context" [C', t, h, w], "prompt_embeds" [L, D] and "seed". A held-out sample
    also has "frames", "tracks" and "caption_bytes", from which a preview is sampled.

    Attributes:
        model: The model of `init`, or the encoders of `base` with a random transformer.
    """

    def __init__(self, config: Any, device: torch.device) -> None:
        self.config: DatasetConfig = config
        self.device = device
        self.clips = SceneDataset(config) if config.data.path == "scenes" else CaptionedClipDataset(config)
        self.repository = _resolve_repository(config)
        self.model = _initialize_model(config, self.repository, device)
        self.size = self.clips.size
        self.validation_clip_count = self.clips.validation_clip_count
        self.frame_count = self.clips.frame_count - (self.clips.frame_count - 1) % self.model.frame_stride
        if self.frame_count < 5 or any(side % self.model.size_multiple for side in self.size):
            raise FramerError(
                f"Wan needs clips of at least 5 frames, with sides that are multiples of {self.model.size_multiple}, "
                f"not {self.size[0]}x{self.size[1]}x{self.clips.frame_count}"
            )
        self.vae_lock = threading.Lock()  # the causal VAE has state
        self._vae_digest = [compute_file_digest(file) for file in self.repository.fetch_weights("vae")]
        self._get_prompt_embedding = lru_cache(maxsize=16)(self._get_prompt_embedding)  # type: ignore[method-assign]
        self._cache_directory: Path | None = None
        self.period: int | None = None  # the number of distinct samples, if they are cached
        if isinstance(self.clips, CaptionedClipDataset):
            self.model.prompt_encoder.fill_cache(["", *self.clips.captions.values()], device)
            if config.data.cache:
                self.period = VARIANTS_PER_CLIP * len(self.clips.training_clips)
                self._cache_directory = Path(config.output_dir, "cache")
        elif config.data.cache and config.data.scene_count:
            self.period = config.data.scene_count
            self._encode_sample = cache(self._encode_sample)  # type: ignore[method-assign]
        self.empty_prompt_embedding = self._get_prompt_embedding("")

    def get_sample(self, index: int, held_out: bool = False) -> Sample:
        sample = self._encode_sample(index % self.period if self.period else index, held_out)
        rng = np.random.default_rng([self.config.seed, 2 + held_out, index])
        return sample | {"seed": np.array(rng.integers(2**62))}

    def close(self) -> None:
        self.clips.close()

    def _encode_sample(self, index: int, held_out: bool) -> Sample:
        clip = self.clips.get_sample(index, held_out)
        frames, tracks = clip["frames"][: self.frame_count], clip["tracks"][: self.frame_count]
        caption = str(clip.get("caption", ""))
        rng = np.random.default_rng(int(clip["seed"]))
        keyframe_indices = [0, self.frame_count - 1]
        if rng.random() < MIDDLE_KEYFRAME_PROBABILITY:
            keyframe_indices.insert(1, int(rng.integers(1, self.frame_count - 1)))
        has_heatmaps = rng.random() < HEATMAP_PROBABILITY
        request = ClipRequest({index: frames[index] for index in keyframe_indices}, tracks if has_heatmaps else None)
        sample = self._get_latents(frames, request) | {"prompt_embeds": self._get_prompt_embedding(caption)}
        if held_out:
            sample |= {"frames": frames, "tracks": tracks, "caption_bytes": np.array([*caption.encode()], np.uint8)}
        return sample

    def _get_latents(self, frames: np.ndarray, request: ClipRequest) -> Sample:
        """Read or write the cache. Its key is the content, so an entry is never stale."""
        if self._cache_directory is None:
            return self._run_vae(frames, request)
        key = compute_fingerprint([self._vae_digest, frames, list(request.keyframes), request.tracks])
        cache_file = self._cache_directory / key[:2] / f"{key}.safetensors"
        try:
            return load_file(cache_file)
        except (OSError, SafetensorError):
            latents = self._run_vae(frames, request)
        with write_atomically(cache_file) as temp_file:
            save_file(latents, temp_file)
        return latents

    @torch.no_grad()
    def _run_vae(self, frames: np.ndarray, request: ClipRequest) -> Sample:
        with self.vae_lock:
            tensors = self.model.encode_training_clip(frames, request)
        arrays = (tensor.half().contiguous().cpu().numpy() for tensor in tensors)
        return dict(zip(("latents", "context"), arrays, strict=True))

    def _get_prompt_embedding(self, caption: str) -> np.ndarray:
        (embedding,) = self.model.prompt_encoder.encode_prompts([caption], self.device)
        return self.model.pad_embedding(embedding["prompt_embeds"])[0].float().numpy()


def _resolve_repository(config: DatasetConfig) -> ModelRepository:
    if (config.init is None) == (config.base is None):
        raise FramerError(
            "stage=wan-lora requires either init, or init=null (random weights) and base, for the encoders"
        )
    repository = ModelRepository(config.init or config.base or "", "init" if config.init else "base")
    class_name = repository.read_config(PIPELINE_INDEX_FILE).get("_class_name")
    if class_name != WanVACEPipeline.__name__:
        raise FramerError(f"{repository.option}={repository.name} must be a WanVACEPipeline, not {class_name}")
    return repository


def _initialize_model(config: Any, repository: ModelRepository, device: torch.device) -> WanVace:
    """Return the model with float32 weights, on `device`."""
    components = load_components(repository, torch.float32)
    metadata = read_model_metadata(repository)
    if config.init is None:
        vae_config = components["vae"].config
        channels = {
            "in_channels": vae_config.z_dim,
            "out_channels": vae_config.z_dim,
            "vace_in_channels": 2 * vae_config.z_dim + 4 ** len(vae_config.temperal_downsample),
            "text_dim": repository.read_config("text_encoder/config.json")["d_model"],
        }
        torch.manual_seed(config.seed)
        try:
            components["transformer"] = WanVACETransformer3DModel(
                **channels | config.architecture.get("transformer", {})
            )
        except (TypeError, ValueError) as error:
            raise FramerError(f"architecture.transformer is invalid: {error}") from error
        metadata = {"prompt_tokens": SCRATCH_PROMPT_TOKENS}
    elif "transformer" not in components or "transformer_2" in components:
        raise FramerError(f"init={config.init} must have exactly one transformer")
    dtype = resolve_training_dtype(device, config.precision)
    return WanVace(WanVACEPipeline(**components).to(device), repository, dtype, **metadata)
