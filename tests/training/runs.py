"""Helpers for small training runs."""

from fractions import Fraction
from pathlib import Path

import torch
from safetensors.torch import load_file

from framer.cli.main import main
from framer.data.clip_dataset import collate_samples
from framer.diffusion.settings import BUILT_IN_MODELS
from framer.media.video import write_frames
from framer.training.accelerator import make_accelerator
from framer.training.config import load_config
from framer.training.stages import make_dataset, make_objective
from framer.training.trainer import train
from tests.scenes import make_texture

ROOT = Path(__file__).parents[2]
CPU = torch.device("cpu")
TINY_DIRECTORY = BUILT_IN_MODELS["tiny"]
SMALL_RUN_OVERRIDES = [
    "init=tiny",
    "steps=2",
    "batch_size=2",
    "precision=fp32",
    "log_with=none",
    "validation.every=0",
    "validation.lpips=false",
    "optimizer.lr=1e-3",
    "data.path=scenes",
    "data.scene_size=32",
    "data.scene_frames=3",
    "data.workers=1",
]
COMMON_OVERRIDES = (
    "precision=fp32 log_with=none validation.every=0 validation.lpips=false data.workers=1 batch_size=2 "
    "micro_batch_size=2"
)
FLOW_OVERRIDES = "flow.window=2 flow.crops_per_pair=2 flow.generated=0 flow.sharpness=0 flow.crop=64"
PREPARE_OPTIONS = "--tracker opencv --size 64x64 --frames 3 --interval 3 --cache --base tiny".split()  # noqa: SIM905


def make_train_arguments(stage, output_directory, *overrides):
    """Return the arguments of `framer train` for a small run of the paper's stage 1 or 2."""
    config_path = ROOT / f"configs/stage{stage}.yaml"
    return [str(config_path), *SMALL_RUN_OVERRIDES, f"output_dir={output_directory}", *overrides]


def make_stage_config(stage, output_directory, *overrides):
    config_path, *all_overrides = make_train_arguments(stage, output_directory, *overrides)
    return load_config(Path(config_path), all_overrides)


def train_stage(stage, output_directory, *overrides):
    """Train in this process, and return the exported weights."""
    train(make_stage_config(stage, output_directory, *overrides))
    return load_model_weights(output_directory / "model")


def run_train_command(config_name, output_directory, overrides):
    """Run `framer train` in this process, and return the exit code."""
    return main(["train", config_name, *f"{COMMON_OVERRIDES} output_dir={output_directory} {overrides}".split()])


def make_batch(dataset, indices):
    return collate_samples([dataset.get_sample(index) for index in indices], CPU)


def make_objective_and_batch(config, sample_count=2):
    dataset = make_dataset(config, CPU)
    batch = make_batch(dataset, range(sample_count))
    return make_objective(config, dataset, make_accelerator(config)), batch


def list_saved_steps(output_directory):
    paths = output_directory.glob("checkpoints/step-*.safetensors")
    return sorted(int(path.stem.removeprefix("step-")) for path in paths)


def get_checkpoint_path(output_directory, step):
    return output_directory / f"checkpoints/step-{step:08d}.safetensors"


def load_model_weights(model_directory):
    """Return the float32 weights of a diffusion model, with the prefixes "unet." and "controlnet."."""
    return {
        f"{name}.{key}": tensor.float()
        for name in ("unet", "controlnet")
        for key, tensor in load_file(model_directory / name / "diffusion_pytorch_model.safetensors").items()
    }


def find_changed_keys(before, after):
    return {key for key in before if not torch.equal(before[key], after[key])}


def make_panning_clip(frame_count, seed):
    """Return 96x64 frames of a texture that moves left by one pixel per frame."""
    texture = make_texture(96 + frame_count, 64, seed)
    return [texture[:, offset : offset + 96].copy() for offset in range(frame_count)]


def save_video(path, frames):
    write_frames(path, frames, Fraction(25))
