"""Checkpoints in the released layouts, with pseudorandom weights that are seeded by the tensor names."""

import json
import math
import zlib
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from framer.api import Interpolator
from framer.diffusion.settings import DiffusionOptions
from framer.diffusion.svd.base_model import SvdModel
from framer.interpolators.clip_diffusion import DiffusionModel
from framer.interpolators.model_spec import ModelSpec

PARITY_DIRECTORY = Path(__file__).parent / "parity"
WEIGHT_FILES = {
    "unet": "framer/unet/diffusion_pytorch_model.safetensors",
    "controlnet": "framer/controlnet/diffusion_pytorch_model.safetensors",
    "vae": "svd/vae/diffusion_pytorch_model.safetensors",
    "image_encoder": "svd/image_encoder/model.safetensors",
}
SVD_SCHEDULER = {
    "beta_start": 0.00085,
    "beta_end": 0.012,
    "beta_schedule": "scaled_linear",
    "prediction_type": "v_prediction",
    "sigma_min": 0.002,
    "sigma_max": 700.0,
    "steps_offset": 1,
    "timestep_spacing": "leading",
    "timestep_type": "continuous",
    "use_karras_sigmas": True,
}


def read_manifest(size):
    return json.loads((PARITY_DIRECTORY / f"{size}.json").read_text())


def generate_weight(component, name, shape):
    # NumPy guarantees that the legacy generator's stream never changes.
    noise = np.random.RandomState(zlib.crc32(f"{component}.{name}".encode())).standard_normal(shape)
    if len(shape) == 1:
        return (noise / 10 + name.endswith("weight")).astype(np.float32)
    is_heatmap_input = name == "controlnet_cond_embedding.conv_in.weight"
    return (noise / math.sqrt(math.prod(shape[1:])) / (4 if is_heatmap_input else 1)).astype(np.float32)


def write_small_checkpoint(root):
    for component, entry in read_manifest("small").items():
        path = root / WEIGHT_FILES[component]
        path.parent.mkdir(parents=True)
        (path.parent / "config.json").write_text(json.dumps(entry["config"]))
        save_file({name: generate_weight(component, name, shape) for name, shape in entry["tensors"].items()}, path)
    (root / "svd/scheduler").mkdir()
    (root / "svd/scheduler/scheduler_config.json").write_text(json.dumps(SVD_SCHEDULER))


def make_diffusion_interpolator(pipeline):
    return Interpolator(DiffusionModel(SvdModel(pipeline), ModelSpec("flow").load(), DiffusionOptions()))
