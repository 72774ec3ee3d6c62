"""The dataset and the objective of each training stage.

Modules that import diffusers or peft, which takes seconds, are imported only by the stages that need them.
"""

import torch
from accelerate import Accelerator

from framer.data.clip_dataset import ClipDataset, SceneDataset
from framer.data.draft_dataset import DraftDataset
from framer.data.motion_dataset import MotionDataset
from framer.data.prepared_dataset import PreparedClipDataset
from framer.data.triplet_dataset import TripletDataset
from framer.training.config import SYNTHETIC_SCENES, TrainConfig
from framer.training.objectives.base import Objective
from framer.training.objectives.draft import DraftObjective
from framer.training.objectives.flow import BackboneObjective
from framer.training.objectives.motion import MotionObjective


def make_dataset(config: TrainConfig, device: torch.device) -> ClipDataset:
    """Return the dataset for `config.stage` and `config.data`. The caller must close it."""
    if config.stage == "wan-lora":
        from framer.data.wan_dataset import WanClipDataset

        return WanClipDataset(config, device)
    if config.stage == "backbone":
        return TripletDataset(config)
    if config.stage == "motion":
        return MotionDataset(config)
    if config.stage == "draft":
        return DraftDataset(config)
    if config.data.path != SYNTHETIC_SCENES:
        return PreparedClipDataset(config)
    if not (config.data.scene_count and config.data.cache):
        return SceneDataset(config)
    from framer.data.encoded_scenes import EncodedSceneDataset

    return EncodedSceneDataset(config, device)


def make_objective(config: TrainConfig, dataset: ClipDataset, accelerator: Accelerator) -> Objective:
    """Return the objective for `config.stage`, with its network initialized."""
    if config.stage == "backbone":
        return BackboneObjective(config, accelerator.device)
    if config.stage == "motion":
        return MotionObjective(config)
    if config.stage == "draft":
        return DraftObjective(config)
    if config.stage == "wan-lora":
        from framer.training.objectives.wan import WanObjective

        return WanObjective(config, dataset, accelerator)
    if config.stage == "wan-autoencoder":
        from framer.training.objectives.wan_autoencoder import WanAutoencoderObjective

        return WanAutoencoderObjective(config, dataset)
    from framer.training.objectives.autoencoder import AutoencoderObjective
    from framer.training.objectives.diffusion import DiffusionObjective

    if config.stage == "autoencoder":
        return AutoencoderObjective(config, dataset)
    if config.stage in ("lora", "distill"):
        from framer.training.objectives.lora import DistillationObjective, LoraObjective

        objective_class = LoraObjective if config.stage == "lora" else DistillationObjective
        return objective_class(config, dataset, accelerator)
    return DiffusionObjective(config, dataset, accelerator)
