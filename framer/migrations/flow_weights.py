"""Tensor names of the flow networks before format version 3, in weights files and in training checkpoints."""

import re
from collections.abc import Mapping

_FLOW_BLOCK = r"(?:searching|matching|refining)\."
_AMT = r"network\.updates\.\d+\."
_EMA_STAGE = r"network\.stages\.\d+\."
_EMA_BLOCK = rf"{_EMA_STAGE}blocks\.\d+\."

# Pattern of the parent module's path -> {old attribute name: current name}. Children come before their parents.
_RENAMED_MODULES = {
    rf"{_FLOW_BLOCK}look\.": {"encode": "convolutions", "describe": "descriptor_head"},
    _FLOW_BLOCK: {"look": "encoder", "before": "input_layers", "after": "output_layers"},
    "": {
        "searching": "coarse_block",
        "matching": "flow_block",
        "refining": "refinement_block",
        "painting": "synthesis_head",
    },
    _AMT: {"likeness": "correlation_encoder", "motion": "flow_encoder", "mix": "fusion"},
    _EMA_BLOCK: {
        "place": "position_embedding",
        "motion": "motion_proj",
        "widen": "mlp_in",
        "smooth": "mlp_depthwise",
        "narrow": "mlp_out",
    },
    _EMA_STAGE: {"before": "input_norm", "after": "output_norm"},
    r"network\.": {"describer": "correlation_encoder", "halvings": "downsamplers", "gather": "cross_scale_convs"},
}


def migrate_tensor_name(name: str) -> str:
    """Return the current name of a tensor of a flow network.

    `name` may have a training checkpoint's prefix, such as "weight/" or "exp_avg/". Current names, and those of all
    other networks, are returned unchanged.
    """
    prefix, separator, name = name.rpartition("/")
    for parent_pattern, new_names in _RENAMED_MODULES.items():
        if match := re.fullmatch(rf"({parent_pattern})({'|'.join(new_names)})(\..+)", name):
            parent, old_name, suffix = match.groups()
            name = parent + new_names[old_name] + suffix
    return prefix + separator + name


def migrate_state_dict[T](tensors: Mapping[str, T]) -> dict[str, T]:
    """Apply `migrate_tensor_name` to each key of `tensors`."""
    return {migrate_tensor_name(name): tensor for name, tensor in tensors.items()}
