"""The sections of a training config that the datasets read. Their fields are stored keys: see docs/training.md."""

from dataclasses import dataclass
from typing import Protocol

from omegaconf import MISSING


@dataclass
class DataConfig:
    """The `data` section: where the samples come from, and how they are loaded."""

    path: str = MISSING  # a directory written by `framer prepare`, or "scenes" for synthetic scenes
    videos: str | None = None  # the current directory of the videos, if they have moved since preprocessing
    cache: bool = True  # use cached latents and CLIP embeddings, if there are any
    flip: bool = True  # augment with random horizontal flips
    max_tracks: int = 10
    workers: int = 4
    timeout: float = 120  # for decoding one clip, in seconds
    scene_size: int = 64
    scene_frames: int = 9
    scene_look: str = "plain"
    scene_count: int = 0  # the number of scenes to encode once and reuse; 0 generates a new scene for each sample


@dataclass
class FlowConfig:
    """The `flow` section: the data and the losses of the stages "backbone", "motion" and "draft"."""

    photos: str | None = None  # a directory of photographs, used as textures of synthetic scenes
    generated: float = 0.4  # the fraction of samples that are synthetic; the rest come from the videos in data.path
    index: str = "distance"  # "distance" for distance indexing, "time" for time indexing
    guided: bool = True  # give the network an initial flow, as at inference; false gives only keyframes, as the paper
    iterations: int = 1  # above 1, train iterative reference-based estimation with this many steps per frame
    sharpness: float = 1.0  # the weight of the perceptual loss, for which a backbone needs VGG16
    weights: str | None = None  # a directory with vgg16.safetensors, to avoid the download
    crop: int = 256  # the side length of a backbone's samples, in pixels
    crops_per_pair: int = 12  # the mean number of times that each keyframe pair is trained on
    window: int = 300  # the shuffle buffer size, in pairs; a pair takes 1 MB for a backbone and 7 MB for the draft


@dataclass
class ValidationConfig:
    """The `validation` section."""

    every: int = 1000  # the interval in training steps; 0 disables validation
    clips: int = 4  # the maximum number of held-out samples
    steps: int = 30  # the number of denoising steps of a preview
    lpips: bool = True  # score the diffusion stages' previews with LPIPS, which needs VGG16
    weights: str | None = None  # a directory with vgg16.safetensors, to avoid the download


class DatasetConfig(Protocol):
    """The keys of a training config that the datasets read. `framer.training.config.TrainConfig` implements it."""

    output_dir: str
    seed: int
    init: str | None
    base: str | None
    precision: str
    data: DataConfig
    flow: FlowConfig
    validation: ValidationConfig
