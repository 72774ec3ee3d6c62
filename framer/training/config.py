"""The training config. Its fields are public, stored keys, which docs/training.md lists.

The defaults are those of the paper's stage 1 (sections 4.1 and A).
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from pathlib import Path
from typing import Any

from omegaconf import MISSING

from framer.data.config import DataConfig, FlowConfig, ValidationConfig
from framer.data.disc_scenes import SCENE_STYLES
from framer.diffusion.settings import BASE_MODEL_ID
from framer.migrations.training_runs import RENAMED_STAGES
from framer.utils.errors import FramerError, check_number
from framer.utils.files import read_config

SYNTHETIC_SCENES = "scenes"  # the value of data.path that selects synthetic scenes
MAX_SEED = 2**64 - 1  # the limit of torch.manual_seed


@dataclass
class OptimizerConfig:
    """The `optimizer` section, including the learning rate schedule."""

    kind: str = "adamw"  # or "muon"
    lr: float = 1e-5
    betas: list[float] = field(default_factory=lambda: [0.9, 0.999])
    weight_decay: float = 0.01
    max_grad_norm: float = 1.0
    warmup_steps: int = 0
    cosine_decay: bool = False


@dataclass
class NoiseConfig:
    """The `noise` section: the log-normal distribution of the noise level, and conditioning dropout."""

    log_sigma_mean: float = 0.7
    log_sigma_std: float = 1.6
    dropout: float = 0.1  # the probability of each of the three dropout cases for classifier-free guidance


@dataclass
class AdapterConfig:
    """The `adapter` section: the LoRA adapter of the stages "lora" and "distill"."""

    rank: int = 16
    convolutions: bool = False  # adapt the convolutions in addition to the linear layers
    teacher_steps: int = 4  # the number of teacher steps per student step
    guidance: float = 3.0  # the teacher's classifier-free guidance scale at the last frame


@dataclass
class TrainConfig:
    """All settings of a training run."""

    stage: str = "unet"  # "unet" is the paper's stage 1 and "controlnet" its stage 2; see ALLOWED_VALUES
    output_dir: str = MISSING
    steps: int = 100_000
    seed: int = 0
    init: str | None = BASE_MODEL_ID  # SVD or a Framer checkpoint; None starts from random weights
    base: str | None = None  # the model with the VAE and image encoder; None uses those of `init`
    architecture: dict[str, Any] = field(default_factory=dict)  # the configs of randomly initialized networks
    batch_size: int = 16  # over all processes
    micro_batch_size: int = 1  # at most this per forward pass; gradients are accumulated up to `batch_size`
    ema_decay: float = 0.0  # above 0, an exponential moving average of the weights is validated and exported
    precision: str = "auto"
    gradient_checkpointing: bool = True
    log_with: str = "tensorboard"
    log_every: int = 10
    checkpoint_every: int = 1000
    keep_checkpoints: int = 3
    keep_every: int = 0  # the interval of the checkpoints that are never deleted; 0 keeps none
    data: DataConfig = field(default_factory=DataConfig)
    optimizer: OptimizerConfig = field(default_factory=OptimizerConfig)
    noise: NoiseConfig = field(default_factory=NoiseConfig)
    adapter: AdapterConfig = field(default_factory=AdapterConfig)
    flow: FlowConfig = field(default_factory=FlowConfig)
    validation: ValidationConfig = field(default_factory=ValidationConfig)


ALLOWED_VALUES = {
    "stage": (
        "unet",
        "controlnet",
        "lora",
        "distill",
        "autoencoder",
        "backbone",
        "draft",
        "motion",
        "wan-lora",
        "wan-autoencoder",
    ),
    "optimizer.kind": ("adamw", "muon"),
    "data.scene_look": SCENE_STYLES,
    "flow.index": ("distance", "time"),
    "precision": ("auto", "bf16", "fp16", "fp32"),
    "log_with": ("tensorboard", "wandb", "none"),
}
MINIMUM_VALUES = {
    "steps": 1,
    "batch_size": 1,
    "micro_batch_size": 1,
    "log_every": 1,
    "checkpoint_every": 1,
    "keep_checkpoints": 1,
    "keep_every": 0,
    "data.max_tracks": 1,
    "data.workers": 1,
    "data.timeout": 1,
    "data.scene_size": 16,
    "data.scene_frames": 3,
    "data.scene_count": 0,
    "optimizer.lr": 0,
    "optimizer.weight_decay": 0,
    "optimizer.max_grad_norm": 1e-9,
    "optimizer.warmup_steps": 0,
    "noise.log_sigma_std": 0,
    "adapter.rank": 1,
    "adapter.teacher_steps": 1,
    "adapter.guidance": 1,
    "flow.iterations": 1,
    "flow.sharpness": 0,
    "flow.crops_per_pair": 1,
    "flow.window": 1,
    "validation.every": 0,
    "validation.clips": 1,
    "validation.steps": 1,
}


def load_config(path: Path, overrides: Sequence[str] = ()) -> TrainConfig:
    """Load and validate a training config.

    Args:
        path: A YAML file, whose values override the defaults.
        overrides: Assignments such as "optimizer.lr=3e-5", which override the file.

    Raises:
        FramerError: A key is unknown or missing, or a value is out of range.
    """
    config = read_config(path, TrainConfig, overrides)
    config.stage = RENAMED_STAGES.get(config.stage, config.stage)
    config.architecture = {key: value for key, value in config.architecture.items() if value is not None}
    _validate_config(config)
    return config


def _validate_config(config: TrainConfig) -> None:
    for key, allowed_values in ALLOWED_VALUES.items():
        value = attrgetter(key)(config)
        if value not in allowed_values:
            raise FramerError(f"{key} must be one of {', '.join(allowed_values)}, got {value!r}")
    for key, minimum in MINIMUM_VALUES.items():
        check_number(key, attrgetter(key)(config), minimum)
    check_number("noise.dropout", config.noise.dropout, 0, 1 / 3)
    check_number("noise.log_sigma_mean", config.noise.log_sigma_mean, -20, 20)
    check_number("flow.generated", config.flow.generated, 0, 1)
    check_number("seed", config.seed, 0, MAX_SEED)
    if not 0 <= config.ema_decay < 1:
        raise FramerError(f"ema_decay must be in [0, 1), got {config.ema_decay}")

    if config.flow.crop < 64 or config.flow.crop % 32:
        raise FramerError(f"flow.crop must be a multiple of 32 and at least 64, got {config.flow.crop}")
    betas = config.optimizer.betas
    if len(betas) != 2 or not all(0 <= beta < 1 for beta in betas):
        raise FramerError(f"optimizer.betas must be two numbers in [0, 1), got {betas}")
