"""The check that a run uses every key of `architecture`, by comparison with the networks that it built or loaded."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import torch
from torch import nn

from framer.flow.loading import get_backbone_architecture
from framer.training.config import TrainConfig
from framer.utils.errors import FramerError
from framer.utils.fingerprints import compute_fingerprint


def check_architecture(config: TrainConfig, network: Any) -> None:
    """Raise `FramerError` unless each value in `config.architecture` is in effect in the objective's `network`."""
    if not config.architecture:
        return
    actual = get_flow_architecture(config, network) or _get_network_configs(config, network)
    _compare_sections(config, config.architecture, actual, "architecture")


def get_flow_architecture(config: TrainConfig, network: Any) -> dict[str, Any] | None:
    """Return the flat `architecture` section of the stages "backbone" and "motion", or None for another stage."""
    if config.stage == "motion":
        return asdict(network.config)
    return get_backbone_architecture(network) if config.stage == "backbone" else None


def _get_network_configs(config: TrainConfig, network: Any) -> dict[str, Mapping[str, Any]]:
    """Return the config of each network of the stage by name, including those that are only built for the export."""
    modules: dict[str, nn.Module] = {"transformer": network} if config.stage == "wan-lora" else {}
    if config.stage == "unet" and "controlnet" in config.architecture:
        from framer.training.networks import initialize_controlnet

        with torch.random.fork_rng([]):
            modules["controlnet"] = initialize_controlnet(config, network.unet)
    modules |= network.named_children()
    configs: dict[str, Any] = {name: module.config for name, module in modules.items() if hasattr(module, "config")}

    if config.stage == "autoencoder" and config.init is not None:
        from framer.data.encoding import resolve_training_base
        from framer.diffusion.svd.checkpoint import find_network_files

        files = find_network_files(resolve_training_base(config), "image_encoder", torch.float32)
        configs["image_encoder"] = files.read_config()
    elif config.stage in ("autoencoder", "wan-autoencoder"):
        from transformers import CLIPVisionConfig, UMT5Config

        is_svd = config.stage == "autoencoder"
        name, config_class = ("image_encoder", CLIPVisionConfig) if is_svd else ("text_encoder", UMT5Config)
        values = config_class(**config.architecture.get(name, {})).to_dict()
        configs[name] = {key: values[key] for key in config_class().to_dict()}  # transformers stores unknown keys too
    return configs


def _compare_sections(config: TrainConfig, requested: Mapping[str, Any], actual: Mapping[str, Any], path: str) -> None:
    known_keys = [key for key in actual if not key.startswith("_")]
    for key, value in requested.items():
        if key not in known_keys:
            expected = f"expected one of {', '.join(known_keys)}" if known_keys else "it takes none"
            raise FramerError(f"{path}.{key} is not a key of stage={config.stage}: {expected}")
        if isinstance(value, Mapping) and isinstance(actual[key], Mapping):
            _compare_sections(config, value, actual[key], f"{path}.{key}")
        elif value != actual[key] and compute_fingerprint(value) != compute_fingerprint(actual[key]):  # tuple or list
            section = ".".join(f"{path}.{key}".split(".")[:2])
            raise FramerError(
                f"{path}.{key}={value} cannot be applied: with init={config.init or 'null'} it is {actual[key]}. "
                f"Remove the key, or set {section}=null"
            )
