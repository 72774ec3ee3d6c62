"""Checkpoints in the released layouts, with the random weights that the parity vectors were recorded with."""

import json
import re
import zlib
from pathlib import Path

import numpy as np
import torch

from framer.flow.baselines.convert_checkpoint import load_baseline_network
from framer.flow.baselines.prewarped import PrewarpedBackbone

PARITY_DIRECTORY = Path(__file__).parent / "parity"
CHECKPOINT_SHAPES = json.loads((PARITY_DIRECTORY / "tensors.json").read_text())
# Tensor name pattern -> the gain that keeps flows at a few pixels and masks unsaturated. The first match applies.
GAINS = {
    r"unet\.conv\.|comb_block\.2\.|flow_head\.2\.": 0.15,
    r"4\.2[56][-\w]*\.block0\.lastconv": 0.6,
    r"lastconv": 1.2,
    r"HDv3\.block\d\.conv1\.2\.": 2.5,
    r"HDv3\.block\d\.conv2\.2\.": 8.0,
    r"EMA-VFI\.block\.\d\.conv\.2\.0\.": 1.6,
    r"IFRNet\.decoder[34]\.convblock\.2\.": 0.8,
    r"AMT-S\.decoder[34]\.convblock\.2\.": 0.55,
    r"decoder\d\.convblock\.2\.": 0.9,
    r"feat_encoder\.conv2\.": 0.3,
    r"convblock\.\d\.conv\.|convblock\d\.\d\.0\.|conv5\.|feat_head\.2\.": 0.7,
    r"encoder\.pyramid1\.0\.0\.": 4.0,
    r"feature_bone\.block[45].*(cor_embed|motion_proj)": 3.0,
    r"feature_bone\.block[45]": 1.0,
    r"FILM\.predict_flow\._predictor\._convs\.4\.": 0.4,
    r"FILM\.predict_flow\..*_convs\.4\.": 3.0,
    r"FILM\.fuse\.output_conv\.weight": 0.25,
    r"": 1.3,
}


def make_checkpoint_tensors(checkpoint):
    network = checkpoint.split()[0]
    return {
        name: torch.from_numpy(_generate_weight(f"{network}.{name.removeprefix('module.')}", shape)).float()
        for name, shape in CHECKPOINT_SHAPES[checkpoint].items()
    }


def make_backbone(checkpoint):
    return PrewarpedBackbone(load_baseline_network(make_checkpoint_tensors(checkpoint))).eval()


def _generate_weight(name, shape):
    """Draw a tensor from a generator that is seeded by its `name`."""
    name = name.replace("blocks.", "block")
    values = np.random.RandomState(zlib.crc32(name.encode())).standard_normal(shape)
    gain = next(gain for pattern, gain in GAINS.items() if re.search(pattern, name))
    if name.endswith(("beta", "output_conv.bias")):  # the latter keeps FILM's colors inside [0, 1]
        return 0.5 + 0.1 * values
    if len(shape) == 1 and name.endswith("weight"):
        return 1 + 0.1 * values if "norm" in name else 0.25 + 0.05 * values
    if len(shape) == 1:
        return 0.05 * gain * values
    if name.endswith("decoder4.convblock.0.0.weight"):  # amplify the distance map, one channel among hundreds
        values[:, -2:] *= 12
    if name.endswith("decoder1.convblock.2.weight"):  # the color residual
        values[:, shape[1] * 5 // 8 :] *= 0.08
    is_transposed_conv = shape[2:] == [4, 4]
    fan_in = 4 * shape[0] if is_transposed_conv else np.prod(shape[1:])
    return gain * values / np.sqrt(fan_in)
