"""Creating, saving and loading backbones."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from framer.flow.backbone import Backbone
from framer.flow.baselines import BASELINE_NETWORKS
from framer.flow.baselines.convert_checkpoint import load_baseline_network, read_state_dict
from framer.flow.baselines.prewarped import PrewarpedBackbone
from framer.flow.checkpoint_paths import has_framer_metadata
from framer.flow.motion_estimator import MotionEstimator, MotionEstimatorConfig
from framer.flow.network import InterpolationNet, InterpolationNetConfig
from framer.flow.settings import MOTION_WEIGHTS_NAME, WEIGHTS_DIRECTORY
from framer.flow.storage import FORMAT_VERSION, handle_load_errors, load_weights, read_network_metadata, save_network
from framer.migrations.flow_weights import migrate_state_dict
from framer.utils.errors import FramerError, check_number

DEFAULT_BACKBONE = "flow"  # the name of `InterpolationNet`


def create_backbone(backbone: str = DEFAULT_BACKBONE, iterations: int = 1, **architecture: Any) -> Backbone:
    """Create a backbone with random weights.

    Args:
        backbone: "flow", or a key of `BASELINE_NETWORKS`.
        iterations: Above 1, the network takes a reference frame, and this is its default iteration count.
        architecture: Fields of `InterpolationNetConfig` for "flow", or for a baseline the multiplier `width` and the
            keys of its `default_channels`.
    """
    if backbone == DEFAULT_BACKBONE:
        _check_architecture_keys(backbone, architecture, list(asdict(InterpolationNetConfig())))
        for key, value in architecture.items():
            if (key, value) != ("searching", 0):  # 0 disables the coarse block
                check_number(key, value, 0 if key == "depth" else 8, 4096, integer=True)
        return InterpolationNet(InterpolationNetConfig(**architecture), iterations)

    if backbone not in BASELINE_NETWORKS:
        names = ", ".join([DEFAULT_BACKBONE, *BASELINE_NETWORKS])
        raise FramerError(f"architecture.backbone must be one of {names}, not {backbone!r}")
    network_class = BASELINE_NETWORKS[backbone]
    _check_architecture_keys(backbone, architecture, ["width", *network_class.default_channels])
    for key, value in architecture.items():
        if key == "width":
            check_number(key, value, 0.1, 8)
        else:
            check_number(key, value, 1, 4096, integer=True)
    if iterations > 1 and not network_class.supports_reference:
        raise FramerError(f"iterations must be 1, not {iterations}: {backbone} takes no reference frame")
    return PrewarpedBackbone(network_class(uses_reference=iterations > 1, **architecture), iterations)


def get_backbone_architecture(backbone: Backbone) -> dict[str, Any]:
    """Return the arguments of `create_backbone` that describe `backbone`, except `iterations`."""
    if isinstance(backbone, InterpolationNet):
        return {"backbone": DEFAULT_BACKBONE, **asdict(backbone.config)}
    assert isinstance(backbone, PrewarpedBackbone)
    names = {network_class: name for name, network_class in BASELINE_NETWORKS.items()}
    network = backbone.network
    return {"backbone": names[type(network)], "width": network.width, **network.channels}


def save_backbone(backbone: Backbone, file: Path) -> None:
    """Write the weights of `backbone`, with the arguments of `create_backbone` as metadata."""
    metadata = {"version": FORMAT_VERSION, "iterations": backbone.iterations, **get_backbone_architecture(backbone)}
    save_network(backbone, file, metadata, torch.float16 if isinstance(backbone, InterpolationNet) else torch.float32)


def load_backbone(file: Path) -> Backbone:
    """Load a file from `save_backbone`, or a baseline's released checkpoint, in evaluation mode."""
    with handle_load_errors(file):
        if not has_framer_metadata(file):
            return PrewarpedBackbone(load_baseline_network(read_state_dict(file))).eval()
        arguments = read_network_metadata(file)
        del arguments["version"]
        backbone = create_backbone(**arguments)
        load_weights(backbone, migrate_state_dict(load_file(file)))
    return backbone.eval()


def save_motion_estimator(estimator: MotionEstimator, file: Path) -> None:
    save_network(estimator, file, {"version": FORMAT_VERSION, **asdict(estimator.config)}, torch.float16)


def load_motion_estimator(file: Path = WEIGHTS_DIRECTORY / MOTION_WEIGHTS_NAME) -> MotionEstimator:
    """Load a file from `save_motion_estimator`, by default the built-in one, in evaluation mode."""
    with handle_load_errors(file):
        arguments = read_network_metadata(file)
        del arguments["version"]
        estimator = MotionEstimator(MotionEstimatorConfig(**arguments))
        load_weights(estimator, load_file(file))
    return estimator.eval()


def _check_architecture_keys(backbone: str, architecture: dict[str, Any], valid_keys: list[str]) -> None:
    for key in architecture:
        if key not in valid_keys:
            raise FramerError(f"unknown architecture key {key!r} for {backbone}; expected {', '.join(valid_keys)}")
